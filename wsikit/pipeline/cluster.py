"""Run tasks on Dask workers, so that a crash or a hang costs only the slide that caused it."""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from distributed import Client, KilledWorker, get_worker

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.pipeline.predicting import reading_threads
from wsikit.pipeline.tasks import load_models
from wsikit.pipeline.watchdog import exit_after
from wsikit.pipeline.work import Work
from wsikit.pipeline.workers import POLL_S, StoppedError, T, Task

# One among others and two alone, because a worker may also be killed from outside.
_ATTEMPTS = 3
_COUNT_EVERY_S = 2
_NOTE_EMPTY_AFTER_S = 30
_MAX_TASKS_PER_WORKER = 12


class LostClusterError(Exception):
    """Not a `WsikitError`, because no input is to blame and the run must end."""


class Cluster:
    """Dask charges a dead worker to every task that it held. Each is then tried with the cluster
    to itself, and only one that then hangs, or kills its worker twice, has failed.
    """

    def __init__(self, client: Client, work: Work, timeout_s: float, *, local: bool) -> None:
        self.stop = threading.Event()
        self._client, self._work, self._timeout_s, self._local = client, work, timeout_s, local
        self._turns = _Turns(self.stop)
        self._killers: dict[tuple[Path, ...], WsikitError] = {}
        self._worker_count = 1
        self._counted_at = 0.0
        self._manned_at = time.monotonic()
        self._said_empty = False

    def call(self, task: Task[T]) -> T:
        files = tuple(task.files)
        limit_s = task.patience and task.patience * self._timeout_s
        for attempt in range(_ATTEMPTS):
            alone = attempt > 0
            with self._turns.take(alone):
                if files in self._killers:
                    break
                started = time.monotonic()
                try:
                    if alone:  # A worker's restart must not make a crash look like a hang.
                        self._submit(Task(_warm_up, infers=task.infers), None)
                        started = time.monotonic()
                    return self._submit(task, limit_s)
                except KilledWorker:
                    error = task.failure(
                        "its worker crashed or ran out of memory. Copy it again, or convert it."
                        if files
                        else "its worker crashed or ran out of memory."
                    )
                    if len(files) > 1:
                        raise error from None
                    if alone and limit_s and time.monotonic() - started > limit_s:
                        self._killers[files] = task.hang(limit_s)
                    elif attempt == _ATTEMPTS - 1:
                        self._killers[files] = error
        raise WsikitError(str(self._killers[files]))

    def slides_at_once(self) -> int:
        return self._worker_count + 2

    def blocks_at_once(self, compute: Compute) -> int:
        return self._turns.capacity

    def check(self) -> str | None:
        """Follow workers as they come and go."""
        now = time.monotonic()
        if now - self._counted_at < _COUNT_EVERY_S:
            return None
        self._counted_at = now
        try:
            threads = self._client.nthreads().values()
        except Exception as error:
            raise LostClusterError("The connection to the Dask scheduler was lost.") from error
        if threads:
            self._manned_at, self._said_empty, self._worker_count = now, False, len(threads)
            # One task more than a worker can run hides the round trip to the scheduler.
            self._turns.capacity = sum(min(each, _MAX_TASKS_PER_WORKER) + 1 for each in threads)
        elif self._local and now - self._manned_at > max(self._timeout_s, 300):
            raise LostClusterError("The worker processes did not start again.")
        elif now - self._manned_at > _NOTE_EMPTY_AFTER_S and not self._said_empty:
            self._said_empty = True
            return "Waiting for a Dask worker."
        return None

    def _submit(self, task: Task[T], limit_s: float | None) -> T:
        key = task.function.__name__, uuid.uuid4().hex
        future = self._client.submit(_run_on_worker, task, self._work, limit_s, key=key)
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            while not done.wait(POLL_S):
                if self.stop.is_set():
                    raise StoppedError
            return future.result()
        except CancelledError as error:
            raise LostClusterError("The connection to the Dask scheduler was lost.") from error
        except (WsikitError, KilledWorker, StoppedError):
            raise
        except Exception as error:
            raise LostClusterError(
                f"A worker could not run a task ({error!r}). Each needs this version of wsikit."
            ) from error
        finally:
            future.release()


def worker_threads(device: str, cores: int) -> int:
    """How many tasks a local worker with this share of the cores runs at once."""
    return reading_threads(Compute(device=device, threads=cores))


def _warm_up(*_: object) -> None:
    """A task that ends as soon as a worker is ready for it."""


def _run_on_worker(task: Task[T], work: Work, limit_s: float | None) -> T:
    if work.compute.threads is None:  # On the user's cluster, a thread stands for a core.
        work = replace(work, compute=replace(work.compute, threads=get_worker().state.nthreads))
    if task.infers:
        Task(load_models).run(work)
    try:
        return task.run(work, lambda: exit_after(limit_s))
    except WsikitError as error:
        # A CUDA fault lasts as long as its process, which would fail every later slide.
        if task.infers and "CUDA error" in str(error.__cause__):
            os._exit(1)
        raise


class _Turns:
    """First come, first served, `capacity` at a time. One who asks to be alone waits for all."""

    def __init__(self, stop: threading.Event) -> None:
        self.capacity = 2
        self._stop = stop
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._running = 0
        self._alone = False

    @contextmanager
    def take(self, alone: bool) -> Iterator[None]:
        with self._changed:
            self._waiting.append(ticket := object())
            while not self._stop.is_set() and (
                self._waiting[0] is not ticket
                or self._alone
                or self._running >= (1 if alone else self.capacity)
            ):
                self._changed.wait(POLL_S * 5)
            if self._stop.is_set():
                raise StoppedError
            self._waiting.popleft()
            self._running, self._alone = self._running + 1, alone
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running, self._alone = self._running - 1, False
                self._changed.notify_all()
