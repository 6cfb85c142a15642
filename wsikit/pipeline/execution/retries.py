"""Find the input that killed a worker. Dask charges the death to every task that it held."""

import time
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.pipeline.execution.executor import WorkerDiedError
from wsikit.pipeline.execution.runtime import Runtime, T, Task
from wsikit.pipeline.execution.steps import Job, call

# A worker may also be killed from outside, so one death proves nothing.
_TRIES_ALONE = 2


class Retries:
    """Only a task that hangs alone, or kills its worker twice alone, has failed."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self.killers: dict[tuple[Path, ...], WsikitError] = {}
        """Files that are not to be read again, and why."""

    def alone(self, task: Task[T]) -> Job[T]:
        """The scheduler runs this job with the cluster to itself."""
        for _ in range(_TRIES_ALONE):
            started = None
            try:
                # A worker's restart must not make a crash look like a hang.
                yield from call(Task(_be_ready, (task.infers,), infers=True))
                started = time.monotonic()
                return (yield from call(task))
            except WorkerDiedError as death:
                error: WsikitError = death
            limit_s = task.patience * self._timeout_s
            if task.files and started and time.monotonic() - started > limit_s:
                error = task.hang(self._timeout_s)
                break
        self.killers[tuple(task.files)] = error
        raise error


def _be_ready(runtime: Runtime, with_model: bool) -> None:
    if with_model:
        runtime.engines()
