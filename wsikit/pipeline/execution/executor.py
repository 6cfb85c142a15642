"""What runs tasks: threads of this process here, and Dask workers in `cluster`."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Protocol

from dask.system import cpu_count

from wsikit.errors import WsikitError
from wsikit.pipeline.execution.runtime import Runtime, T, Task
from wsikit.pipeline.settings import RunSettings

_MAX_THREADS = 12


class WorkerDiedError(WsikitError):
    """The task's process ended. The cause may have been another of its tasks."""


class Executor(Protocol):
    timeout_s: float
    workers: int
    capacity: int
    """How many tasks keep it busy."""

    def submit(self, task: Task[T]) -> Future[T]: ...

    def poll(self) -> str | None:
        """Called often by the scheduler. May return a note for the user, or raise."""

    def close(self) -> None: ...


def task_threads(cores: int, remote: bool = False) -> int:
    """How many tasks a process runs at once. With two, one reads while the other is inferred.

    A task on a remote slide also waits for its bytes, so more of them keep the cores busy.
    """
    return min(max(cores, 2) * (2 if remote else 1), _MAX_THREADS)


class InProcess:
    """No socket and no second process, so a decoder's crash is the caller's crash."""

    def __init__(self, settings: RunSettings, timeout_s: float, remote: bool) -> None:
        self.timeout_s, self.workers = timeout_s, 1
        self._threads = task_threads(settings.compute.threads or cpu_count(), remote)
        self.capacity = self._threads + 1
        self._runtime = Runtime(settings, self._watch)
        self._queue: SimpleQueue[tuple[Task, Future] | None] = SimpleQueue()
        self._current = threading.local()
        self._deadlines: dict[Future, tuple[Task, float]] = {}
        self._started = 0

    def submit(self, task: Task[T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((task, future))
        self.poll()
        return future

    def poll(self) -> None:
        """A thread cannot be killed, so one that hangs is left behind and replaced."""
        for future, (task, deadline) in self._deadlines.copy().items():
            if time.monotonic() > deadline and not future.done():
                with suppress(InvalidStateError):
                    future.set_exception(task.hang(self.timeout_s))
                    self._threads += 1
        for _ in range(self._started, self._threads):
            # Unlike a ThreadPoolExecutor's, a daemon thread does not keep Python from ending.
            threading.Thread(target=self._serve, name="wsikit-task", daemon=True).start()
            self._started += 1

    def close(self) -> None:
        for _ in range(self._started):
            self._queue.put(None)
        self._runtime.close()

    def _serve(self) -> None:
        for task, future in iter(self._queue.get, None):
            self._current.task, self._current.future = task, future
            if future.set_running_or_notify_cancel():
                with suppress(InvalidStateError):  # It was given up as hung.
                    try:
                        future.set_result(task.run(self._runtime))
                    except BaseException as error:
                        future.set_exception(error)

    @contextmanager
    def _watch(self, patience: float) -> Iterator[None]:
        deadline = time.monotonic() + patience * self.timeout_s
        self._deadlines[self._current.future] = self._current.task, deadline
        try:
            yield
        finally:
            del self._deadlines[self._current.future]
