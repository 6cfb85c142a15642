"""Where tasks run: in this process here, and on Dask workers in `cluster`."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute
from wsikit.pipeline.predicting import reading_threads
from wsikit.pipeline.watchdog import Watch
from wsikit.pipeline.work import Work

DEFAULT_TIMEOUT_S = 600
POLL_S = 0.1
T = TypeVar("T")


class HasScheduler(Protocol):
    """A Dask cluster object, which also brings its TLS keys."""

    @property
    def scheduler_address(self) -> str: ...


Scheduler = str | HasScheduler


@dataclass(frozen=True)
class Placement:
    """The user's say in where the work runs. None of it changes the answer."""

    workers: int | None = None
    """Local worker processes; 0 is this process."""
    scheduler: Scheduler | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise UsageError("--workers starts a cluster and --scheduler joins one. Give one.")
        if self.workers is not None and self.workers < 0:
            raise UsageError("--workers must be 0 or more.")
        if not self.timeout_s > 0:
            raise UsageError("--timeout must be above 0 seconds.")


@dataclass(frozen=True)
class Task(Generic[T]):
    """`function(work, *arguments)`."""

    function: Callable[..., T]
    arguments: tuple[Any, ...] = ()
    files: Sequence[Path] = ()
    """What it decodes. A task on several files is not tried again; its caller splits it."""
    infers: bool = False
    """A slow network is no hang, so `function(work, watch, ...)` watches only its own decoding."""
    patience: float | None = 1
    """How many timeouts it may take; `None` is no limit."""

    def run(self, work: Work, watch: Watch = nullcontext) -> T:
        """Any fault is the input's own, so it is worded and does not end the run."""
        try:
            if self.infers:
                return self.function(work, watch, *self.arguments)
            with watch():
                return self.function(work, *self.arguments)
        except WsikitError:
            raise
        except Exception as error:
            raise self.failure(f"{type(error).__name__}: {error}") from error

    def failure(self, cause: str) -> WsikitError:
        subject = self.files[0] if self.files else "The model could not be loaded"
        return WsikitError(f"{subject}: {cause}")

    def hang(self, limit_s: float) -> WsikitError:
        return self.failure(
            f"reading it hung for {limit_s:.0f} s. Copy it again, or raise --timeout."
        )


class StoppedError(Exception):
    """The run is ending, and the task's answer is no longer wanted."""


class Workers(Protocol):
    stop: threading.Event

    def call(self, task: Task[T]) -> T:
        """Run a task and wait for it. Many threads call this at once."""

    def slides_at_once(self) -> int: ...

    def blocks_at_once(self, compute: Compute) -> int: ...

    def check(self) -> str | None:
        """Called often by the run's own thread. May return a note for the user, or raise."""


class InProcess:
    """No socket and no second process, so a decoder's crash is the caller's crash."""

    def __init__(self, work: Work, timeout_s: float) -> None:
        self.stop = threading.Event()
        self._work, self._timeout_s = work, timeout_s

    def call(self, task: Task[T]) -> T:
        future: Future[T] = Future()
        limit_s, deadline = (task.patience or math.inf) * self._timeout_s, math.inf

        @contextmanager
        def watch() -> Iterator[None]:
            nonlocal deadline
            deadline = time.monotonic() + limit_s
            yield
            deadline = math.inf

        def run() -> None:
            try:
                future.set_result(task.run(self._work, watch))
            except BaseException as error:
                future.set_exception(error)

        # A thread cannot be killed, but this one can be left behind on a hang or a cancel.
        if not self.stop.is_set():
            threading.Thread(target=run, name="wsikit-task", daemon=True).start()
        while not wait([future], POLL_S).done:
            if self.stop.is_set():
                raise StoppedError
            if time.monotonic() > deadline:
                raise task.hang(limit_s)
        return future.result()

    def slides_at_once(self) -> int:
        return 2

    def blocks_at_once(self, compute: Compute) -> int:
        return reading_threads(compute)

    def check(self) -> None:
        pass
