"""Compare the nuclei that were found with those that someone outlined."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Matches(NamedTuple):
    """Counts of nuclei in one image, or in several together."""

    outlined: int
    found: int
    by_centre: int
    """Outlined nuclei that hold the centre of a found one."""
    by_overlap: int
    """Pairs whose intersection is over half of their union."""

    @property
    def f1_centre(self) -> float:
        return 2 * self.by_centre / max(self.outlined + self.found, 1)

    @property
    def f1_overlap(self) -> float:
        return 2 * self.by_overlap / max(self.outlined + self.found, 1)

    @property
    def count_ratio(self) -> float:
        """How many were found for each one that was outlined."""
        return self.found / max(self.outlined, 1)


def pooled(matches: Iterable[Matches]) -> Matches:
    """Return the counts of several images together."""
    return Matches(*map(sum, zip(*matches, strict=True)))


def match_nuclei(outlined: np.ndarray, found: np.ndarray) -> Matches:
    """Match two label images of one shape. A nucleus matches at most one other.

    Where `outlined` is negative nothing is known, and a nucleus centred there does not count.
    """
    rows, cols = np.nonzero(found)
    _, nuclei, found_areas = np.unique(found[rows, cols], return_inverse=True, return_counts=True)
    centre_rows = np.rint(np.bincount(nuclei, rows) / found_areas).astype(int)
    centre_cols = np.rint(np.bincount(nuclei, cols) / found_areas).astype(int)
    under_centres = outlined[centre_rows, centre_cols]
    is_counted = under_centres >= 0

    outlined_areas = np.bincount(outlined[outlined > 0], minlength=1)
    under_pixels = outlined[rows, cols].astype(np.int64)
    is_shared = (under_pixels > 0) & is_counted[nuclei]
    pair_codes = under_pixels[is_shared] * len(found_areas) + nuclei[is_shared]
    pairs, shared_areas = np.unique(pair_codes, return_counts=True)
    of_outlined, of_found = np.divmod(pairs, max(len(found_areas), 1))
    union_areas = outlined_areas[of_outlined] + found_areas[of_found] - shared_areas
    return Matches(
        outlined=int(np.count_nonzero(outlined_areas)),
        found=int(is_counted.sum()),
        by_centre=len(np.unique(under_centres[under_centres > 0])),
        by_overlap=int((2 * shared_areas > union_areas).sum()),
    )
