"""Try a tissue check on labs that it has not seen, and decide whether to keep it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wsikit.models.card import TissueCheck

MOST_OWN_WITHHELD = 0.1
"""The share of the images of any one lab of the model's own organ that may lose their label."""
LEAST_OTHER_WITHHELD = 0.5
"""The share of other tissue's images that must lose theirs, as a mean over the labs."""
MARGIN = 0.1
_LEAST_BAR = 0.5
# How much stranger than any lab so far the next one may look.
_NEXT_LAB = 0.05


@dataclass(frozen=True, eq=False)
class HeldOutLab:
    """A lab's tiles, as scored by a check that learnt from the other labs. Arrays are (tiles,)."""

    scores: np.ndarray
    windows: np.ndarray
    """How many windows each tile counts as: see `check_weights`."""
    images: np.ndarray
    cases: np.ndarray

    @property
    def mean_score(self) -> float:
        return float(self.scores @ self.windows / max(self.windows.sum(), 1e-12))

    def least_bars(self, keys: np.ndarray) -> np.ndarray:
        """Return for each image or case the lowest bar at which it keeps its label."""
        windows = np.bincount(keys, self.windows).clip(1e-12)
        means = np.bincount(keys, self.scores * self.windows) / windows
        return means - MARGIN / np.sqrt(windows)

    def withheld(self, check: TissueCheck) -> float:
        """Return the share of the images that get no label."""
        return float(np.mean(self.least_bars(self.images) > check.above))


def lowest_bar(own_labs: Sequence[HeldOutLab]) -> float:
    """Return the lowest bar that withholds at most a tenth of each lab's images and cases."""
    bars = [_LEAST_BAR]
    for lab in own_labs:
        bars.append(lab.mean_score + _NEXT_LAB)
        for keys in (lab.images, lab.cases):
            highest_first = np.sort(lab.least_bars(keys))[::-1]
            bars.append(highest_first[math.floor(MOST_OWN_WITHHELD * len(highest_first))])
    return min(math.ceil(1000 * max(bars)) / 1000, 1)


def passes(own_withheld: Sequence[float], other_withheld: Sequence[float]) -> bool:
    """Return whether a check that withheld these shares of the held-out labs may be kept."""
    spares_own = max(own_withheld) <= MOST_OWN_WITHHELD
    return spares_own and float(np.mean(other_withheld)) >= LEAST_OTHER_WITHHELD
