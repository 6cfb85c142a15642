"""How many nuclei there are of each grade, and the scores that follow from that."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Counts(NamedTuple):
    """The nuclei that are negative, 1+, 2+ and 3+. In H&E all are `negative`."""

    negative: int = 0
    weak: int = 0
    moderate: int = 0
    strong: int = 0

    @classmethod
    def of(cls, grades: np.ndarray) -> "Counts":
        return cls(*(int(np.count_nonzero(grades == grade)) for grade in range(len(cls._fields))))

    @classmethod
    def joined(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def nuclei(self) -> int:
        return sum(self)

    @property
    def positive(self) -> int:
        return self.nuclei - self.negative

    @property
    def positive_share(self) -> float | None:
        """From 0 to 1. For Ki67, it is the index."""
        return self.positive / self.nuclei if self.nuclei else None

    @property
    def h_score(self) -> float | None:
        """From 0 to 300: the percentages of 1+, 2+ and 3+, weighted by 1, 2 and 3."""
        if not self.nuclei:
            return None
        return 100 * (self.weak + 2 * self.moderate + 3 * self.strong) / self.nuclei

    def per_mm2(self, area_mm2: float) -> float | None:
        return self.nuclei / area_mm2 if area_mm2 else None
