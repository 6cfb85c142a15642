"""The options that say where the work runs, and how fast."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.interface.messages import Option

DEFAULT_TIMEOUT_S = 600


class DaskCluster(Protocol):
    """A Dask cluster object, which also brings its TLS keys."""

    @property
    def scheduler_address(self) -> str: ...


DaskScheduler = str | DaskCluster


@dataclass(frozen=True)
class RunOptions:
    """The keywords that decide how fast a run is. None changes an answer beyond rounding."""

    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    workers: int | None = None
    """The number of local worker processes. With 0, the work runs in this process."""
    scheduler: DaskScheduler | None = None
    """A Dask cluster to join instead."""
    timeout_s: float = DEFAULT_TIMEOUT_S
    """The seconds after which reading a block has hung."""

    def __post_init__(self) -> None:
        _ = self.compute  # Making it checks the device, the precision and the batch size.
        if self.workers is not None and self.scheduler is not None:
            raise UsageError(
                f"{Option('workers')} starts a cluster and {Option('scheduler')} joins one. Give "
                "one."
            )
        if self.workers is not None and self.workers < 0:
            raise UsageError(f"{Option('workers')} must be 0 or more.")
        if not self.timeout_s > 0:
            raise UsageError(f"{Option('timeout_s')} must be above 0 seconds.")

    @classmethod
    def in_process(cls, compute: Compute | None = None) -> Self:
        """Return the options for work that never leaves this process."""
        compute = compute or Compute()
        return cls(compute.device, compute.precision, compute.batch_size, workers=0)

    @property
    def compute(self) -> Compute:
        """The part that an engine needs."""
        return Compute(self.device, self.precision, self.batch_size)

    def in_process_by_default(self) -> Self:
        """Return options that start no worker, unless the user has chosen where to run."""
        if self.workers is None and self.scheduler is None:
            return replace(self, workers=0)
        return self
