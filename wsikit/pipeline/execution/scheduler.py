"""Run jobs, a few at a time, with a bounded number of tasks under way.

A *job* is a generator that takes some inputs from start to end. It yields a *stage*, which is steps
that may run side by side, and goes on once all are done. If a step fails, its error is raised in
the job. Jobs and their callbacks run on the caller's thread, so they need no lock.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from dask.system import cpu_count

from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.pipeline.execution.executor import Executor, WorkerDiedError
from wsikit.pipeline.execution.runtime import FatalError, Runtime, T, Task

_POLL_S = 0.1
_MAX_LOCAL_THREADS = 8
# Beyond one for each worker, so that the next slides are planned while these are scored.
_SPARE_JOBS = 2
# A worker may also be killed from outside, so one death proves nothing.
_TRIES_ALONE = 2


class Step(NamedTuple):
    """Something to run, and what takes its answer."""

    action: Task | Callable[[], Any]
    """A task goes to the executor. A plain callable runs on a thread of this process."""
    take: Callable[[Any], object]


Job = Generator[Iterable[Step], None, T]


def call(action: Task[T] | Callable[[], T]) -> Job[T]:
    """Run a stage of one step, as in `answer = yield from call(action)`."""
    answers: list[T] = []
    yield [Step(action, answers.append)]
    return answers[0]


@dataclass(eq=False)
class _OpenJob:
    job: Job
    steps: Iterator[Step] = field(default_factory=lambda: iter(()))
    """What is left of its stage."""
    next_step: Step | None = None
    steps_under_way: int = 0
    error: WsikitError | None = None
    result: Any = None
    is_done: bool = False


class Scheduler:
    """The one loop that hands out work. Close it, however `run` ended.

    Dask charges a worker's death to every task that it held. Each of those is then a *suspect*,
    and is run again with the cluster to itself. Only a task that hangs alone, or kills its worker
    twice alone, has failed.
    """

    def __init__(self, executor: Executor, progress: Progress) -> None:
        self.executor = executor
        self._progress = progress
        self._open_jobs: list[_OpenJob] = []
        self._suspects: deque[_OpenJob] = deque()
        self._killers: dict[tuple[Path, ...], WsikitError] = {}
        """Files that are not to be read again, and why."""
        self._under_way: dict[Future, tuple[_OpenJob, Step]] = {}
        self._tasks_under_way = 0
        self._finished: SimpleQueue[Future] = SimpleQueue()
        self._local = ThreadPoolExecutor(min(cpu_count(), _MAX_LOCAL_THREADS), "wsikit-local")

    def run(self, jobs: Iterable[Job[T]], report: Callable[[], None] = lambda: None) -> Iterator[T]:
        """Yield what the jobs return, in order. `report` is called between steps, and may raise."""
        waiting = iter(jobs)
        started: deque[_OpenJob] = deque()
        try:
            while True:
                note = self.executor.poll()
                if note:
                    self._progress.note(note)
                started.extend(self._open_more(waiting))
                self._submit_ready_steps()
                report()
                while started and started[0].is_done:
                    yield started.popleft().result
                if not (started or self._open_jobs):
                    return
                self._collect()
        except FatalError as fault:
            raise fault.args[0] from fault.__cause__

    def close(self) -> None:
        """Stop what is under way. When it returns, every job has cleaned up after itself."""
        for future in self._under_way:
            future.cancel()
        self._local.shutdown()
        self.executor.close()
        for open_job in self._open_jobs:
            open_job.job.close()

    def _open_more(self, waiting: Iterator[Job]) -> Iterator[_OpenJob]:
        """Start as many of the waiting jobs as there is room for, and yield them."""
        while len(self._open_jobs) < self.executor.workers + _SPARE_JOBS:
            job = next(waiting, None)
            if job is None:
                return
            open_job = _OpenJob(job)
            self._open_jobs.append(open_job)
            self._advance(open_job)
            yield open_job

    def _advance(self, open_job: _OpenJob) -> None:
        """Find the job's next step, going on to its next stage if this one is done."""
        while True:
            open_job.next_step = None if open_job.error else next(open_job.steps, None)
            if open_job.next_step or open_job.steps_under_way:
                return
            error = open_job.error
            open_job.error = None
            try:
                stage = open_job.job.throw(error) if error else next(open_job.job)
            except StopIteration as end:
                self._end(open_job, end.value)
                return
            open_job.steps = iter(stage)

    def _end(self, open_job: _OpenJob, result: object) -> None:
        open_job.result = result
        open_job.is_done = True
        if open_job in self._open_jobs:
            self._open_jobs.remove(open_job)
        else:
            self._suspects.remove(open_job)

    def _submit_ready_steps(self) -> None:
        while ready := self._next_ready():
            open_job, step = ready
            if isinstance(step.action, Task):
                future = self._submit(step.action)
                self._tasks_under_way += 1
            else:
                future = self._local.submit(step.action)
            self._under_way[future] = open_job, step
            future.add_done_callback(self._finished.put)
            open_job.steps_under_way += 1
            self._advance(open_job)

    def _next_ready(self) -> tuple[_OpenJob, Step] | None:
        """Return the step to submit now, with its job.

        The oldest job goes first, but planning goes before inference, to stay ahead of it.
        """
        if self._suspects:
            suspect = self._suspects[0]
            if suspect.next_step and not self._tasks_under_way:
                return suspect, suspect.next_step
            return None
        has_room = self._tasks_under_way < self.executor.capacity
        oldest_inference = None
        for open_job in self._open_jobs:
            step = open_job.next_step
            if step is None:
                continue
            if not isinstance(step.action, Task):
                return open_job, step
            if has_room and not step.action.infers:
                return open_job, step
            if has_room and oldest_inference is None:
                oldest_inference = open_job, step
        return oldest_inference

    def _submit(self, task: Task[T]) -> Future[T]:
        error = self._killers.get(tuple(task.files))
        if error is None:
            return self.executor.submit(task)
        refused: Future[T] = Future()
        refused.set_exception(WsikitError(str(error)))
        return refused

    def _collect(self) -> None:
        """Wait a moment for a step to finish, and hand its answer or its error to its job."""
        try:
            future = self._finished.get(timeout=_POLL_S)
        except Empty:
            return
        open_job, step = self._under_way.pop(future)
        if isinstance(step.action, Task):
            self._tasks_under_way -= 1
            has_died = isinstance(future.exception(), WorkerDiedError)
            if has_died and len(step.action.files) <= 1 and open_job not in self._suspects:
                suspect = _OpenJob(self._retry(open_job, step.action, step.take))
                self._suspects.append(suspect)
                self._advance(suspect)
                return
        try:
            step.take(future.result())
        except WsikitError as error:
            open_job.error = open_job.error or error
        self._end_step(open_job)

    def _end_step(self, open_job: _OpenJob) -> None:
        open_job.steps_under_way -= 1
        if open_job.error or not open_job.next_step:
            self._advance(open_job)

    def _retry(self, owner: _OpenJob, task: Task[T], take: Callable[[T], object]) -> Job[None]:
        """Run a suspect again, and end the step of the job that it belongs to."""
        try:
            answer = yield from self._run_alone(task)
            take(answer)
        except WsikitError as error:
            owner.error = owner.error or error
        self._end_step(owner)

    def _run_alone(self, task: Task[T]) -> Job[T]:
        timeout_s = self.executor.timeout_s
        for _ in range(_TRIES_ALONE):
            started_at = None
            try:
                # A worker's restart must not make a crash look like a hang.
                yield from call(Task(_be_ready, (task.infers,), infers=True))
                started_at = time.monotonic()
                return (yield from call(task))
            except WorkerDiedError as death:
                error: WsikitError = death
            has_hung = started_at and time.monotonic() - started_at > task.patience * timeout_s
            if task.files and has_hung:
                error = task.hang(timeout_s)
                break
        self._killers[tuple(task.files)] = error
        raise error


def _be_ready(runtime: Runtime, with_model: bool) -> None:
    if with_model:
        runtime.engines()
