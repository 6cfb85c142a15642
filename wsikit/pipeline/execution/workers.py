"""The user's say in where the work runs. None of it changes the answer."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.pipeline.settings import RunSettings
from wsikit.slides.remote.paths import RemotePath

if TYPE_CHECKING:
    from wsikit.pipeline.execution.scheduler import Scheduler

DEFAULT_TIMEOUT_S = 600


class DaskCluster(Protocol):
    """A Dask cluster object, which also brings its TLS keys."""

    @property
    def scheduler_address(self) -> str: ...


DaskScheduler = str | DaskCluster


@dataclass(frozen=True)
class WorkerOptions:
    workers: int | None = None
    """Local worker processes; 0 is this process."""
    scheduler: DaskScheduler | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise UsageError(
                f"{Option('workers')} starts a cluster and {Option('scheduler')} joins one. Give "
                "one."
            )
        if self.workers is not None and self.workers < 0:
            raise UsageError(f"{Option('workers')} must be 0 or more.")
        if not self.timeout_s > 0:
            raise UsageError(f"{Option('timeout_s')} must be above 0 seconds.")

    def for_one_slide(self) -> "WorkerOptions":
        """It runs in this process, unless the user has chosen a place."""
        is_chosen = self.workers is not None or self.scheduler is not None
        return self if is_chosen else replace(self, workers=0)


@contextmanager
def open_scheduler(
    settings: RunSettings, where: WorkerOptions, progress: Progress, files: Iterable[Path] = ()
) -> Iterator["Scheduler"]:
    """If any of the `files` to be read is a URL, each process runs more tasks at once."""
    from wsikit.pipeline.execution.executor import Executor, InProcess
    from wsikit.pipeline.execution.scheduler import Scheduler

    workers, address, timeout_s = where.workers, where.scheduler, where.timeout_s
    remote = any(isinstance(file, RemotePath) for file in files)
    with ExitStack() as stack:
        executor: Executor
        if workers == 0:
            executor = InProcess(settings, timeout_s, remote)
        else:
            from wsikit.pipeline.execution.local_cluster import open_cluster

            executor = stack.enter_context(
                open_cluster(settings, workers, address, timeout_s, progress, remote)
            )
        yield stack.enter_context(closing(Scheduler(executor, progress)))
