"""Learn from slide labels alone, by pooling the features of each slide's tiles.

`Embedding` is defined here because `wsikit.training.mil.Embedding` is a documented name.
"""

from dataclasses import dataclass
from pathlib import Path

from wsikit.pipeline.execution.workers import DaskScheduler


@dataclass(frozen=True)
class Embedding:
    """Where tile features are kept, by default in the cache, and who computes the missing ones."""

    folder: Path | None = None
    workers: int | None = None
    scheduler: DaskScheduler | None = None
