"""The user's say in where the work runs. None of it changes the answer."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from wsikit.errors import UsageError
from wsikit.pipeline.settings import Work
from wsikit.progress import Progress

if TYPE_CHECKING:
    from wsikit.pipeline.execution.scheduler import Scheduler

DEFAULT_TIMEOUT_S = 600


class DaskCluster(Protocol):
    """A Dask cluster object, which also brings its TLS keys."""

    @property
    def scheduler_address(self) -> str: ...


DaskScheduler = str | DaskCluster


@dataclass(frozen=True)
class Placement:
    workers: int | None = None
    """Local worker processes; 0 is this process."""
    scheduler: DaskScheduler | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise UsageError("--workers starts a cluster and --scheduler joins one. Give one.")
        if self.workers is not None and self.workers < 0:
            raise UsageError("--workers must be 0 or more.")
        if not self.timeout_s > 0:
            raise UsageError("--timeout must be above 0 seconds.")


@contextmanager
def open_scheduler(
    work: Work, placement: Placement, single: bool, progress: Progress
) -> Iterator["Scheduler"]:
    """A `single` input runs in this process, unless the user has chosen a place."""
    from wsikit.pipeline.execution.executor import Executor, InProcess
    from wsikit.pipeline.execution.scheduler import Scheduler

    workers, address, timeout_s = placement.workers, placement.scheduler, placement.timeout_s
    with ExitStack() as stack:
        executor: Executor
        if workers == 0 or (single and workers is None and address is None):
            executor = InProcess(work, timeout_s)
        else:
            from wsikit.pipeline.execution.local_cluster import open_cluster

            executor = stack.enter_context(
                open_cluster(work, workers, address, timeout_s, progress)
            )
        yield stack.enter_context(closing(Scheduler(executor, progress)))
