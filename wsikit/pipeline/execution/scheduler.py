"""Keep a bounded window of futures in flight, for a few jobs at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from dask.system import cpu_count

from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.pipeline.execution.executor import Executor, WorkerDiedError
from wsikit.pipeline.execution.retries import Retries
from wsikit.pipeline.execution.runtime import FatalError, T, Task
from wsikit.pipeline.execution.steps import Job, Step

_POLL_S = 0.1
_MAX_LOCAL_THREADS = 8


@dataclass(eq=False)
class _Running:
    job: Job
    steps: Iterator[Step] = field(default_factory=lambda: iter(()))
    next_step: Step | None = None
    pending: int = 0
    error: WsikitError | None = None
    result: Any = None
    is_done: bool = False


class Scheduler:
    """The one loop that hands out work. Close it, however `run` ended."""

    def __init__(self, executor: Executor, progress: Progress) -> None:
        self.executor, self._progress = executor, progress
        self._active: list[_Running] = []
        self._suspects: deque[_Running] = deque()
        self._retries = Retries(executor.timeout_s)
        self._flying: dict[Future, tuple[_Running, Step]] = {}
        self._tasks_flying = 0
        self._landed: SimpleQueue[Future] = SimpleQueue()
        self._local = ThreadPoolExecutor(min(cpu_count(), _MAX_LOCAL_THREADS), "wsikit-local")

    def run(self, jobs: Iterable[Job[T]], report: Callable[[], None] = lambda: None) -> Iterator[T]:
        """What the jobs return, in order. `report` is called between steps, and may raise."""
        waiting, started = iter(jobs), deque[_Running]()
        try:
            while True:
                if note := self.executor.poll():
                    self._progress.note(note)
                while len(self._active) < self.executor.workers + 2 and (
                    job := next(waiting, None)
                ):
                    started.append(running := _Running(job))
                    self._active.append(running)
                    self._advance(running)
                self._fill()
                report()
                while started and started[0].is_done:
                    yield started.popleft().result
                if not (started or self._active):
                    return
                self._collect()
        except FatalError as fault:
            raise fault.args[0] from fault.__cause__

    def close(self) -> None:
        """Stop what is under way. When it returns, every job has cleaned up after itself."""
        for future in self._flying:
            future.cancel()
        self._local.shutdown()
        self.executor.close()
        for running in self._active:
            running.job.close()

    def _advance(self, running: _Running) -> None:
        """Find the job's next step, going on to its next stage if this one is done."""
        while True:
            running.next_step = None if running.error else next(running.steps, None)
            if running.next_step or running.pending:
                return
            error, running.error = running.error, None
            try:
                running.steps = iter(running.job.throw(error) if error else next(running.job))
            except StopIteration as end:
                running.result, running.is_done = end.value, True
                (self._active if running in self._active else self._suspects).remove(running)
                return

    def _fill(self) -> None:
        while ready := self._ready():
            running, step = ready
            action, _ = step
            if isinstance(action, Task):
                future = self._submit(action)
                self._tasks_flying += 1
            else:
                future = self._local.submit(action)
            self._flying[future] = running, step
            future.add_done_callback(self._landed.put)
            running.pending += 1
            self._advance(running)

    def _ready(self) -> tuple[_Running, Step] | None:
        """The oldest job goes first, but planning goes before inference, to stay ahead of it."""
        if self._suspects:
            alone = self._suspects[0]
            return (alone, alone.next_step) if alone.next_step and not self._tasks_flying else None
        has_room = self._tasks_flying < self.executor.capacity
        steps = [(each, each.next_step) for each in self._active if each.next_step]
        steps = [it for it in steps if has_room or not isinstance(it[1][0], Task)]
        return min(steps, key=lambda it: getattr(it[1][0], "infers", False), default=None)

    def _submit(self, task: Task[T]) -> Future[T]:
        if error := self._retries.killers.get(tuple(task.files)):
            refused: Future[T] = Future()
            refused.set_exception(WsikitError(str(error)))
            return refused
        return self.executor.submit(task)

    def _collect(self) -> None:
        try:
            future = self._landed.get(timeout=_POLL_S)
        except Empty:
            return
        running, step = self._flying.pop(future)
        if isinstance(task := step[0], Task):
            self._tasks_flying -= 1
            died = isinstance(future.exception(), WorkerDiedError)
            if died and len(task.files) <= 1 and running not in self._suspects:
                self._suspects.append(suspect := _Running(self._retry(running, task, step[1])))
                self._advance(suspect)
                return
        try:
            step[1](future.result())
        except WsikitError as error:
            running.error = running.error or error
        self._settle(running)

    def _retry(self, owner: _Running, task: Task[T], take: Callable[[T], object]) -> Job[None]:
        try:
            take((yield from self._retries.alone(task)))
        except WsikitError as error:
            owner.error = owner.error or error
        self._settle(owner)

    def _settle(self, running: _Running) -> None:
        """One of the job's steps is over."""
        running.pending -= 1
        if running.error or not running.next_step:
            self._advance(running)
