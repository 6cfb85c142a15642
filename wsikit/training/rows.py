"""Which rows of a long array, of windows or of features, belong to which sample."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wsikit.cohorts.splits import Indices


@dataclass(frozen=True, eq=False)
class Rows:
    """Sample `i` has `counts[i]` rows, at least one, and they follow those of sample `i - 1`."""

    counts: Indices

    def __len__(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.counts) - self.counts

    def of(self, samples: Indices) -> Indices:
        """The rows of these samples, in their order."""
        chosen = self.select(samples)
        return np.arange(len(chosen)) + chosen.spread(self.starts[samples] - chosen.starts)

    def select(self, samples: Indices) -> "Rows":
        return Rows(self.counts[samples])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each sample's value, once for each of its rows."""
        return np.repeat(values, self.counts, axis=0)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Each sample's mean over its rows."""
        return (np.add.reduceat(values, self.starts).T / self.counts).T
