"""Bags of tile features that stay on disk. Only their moments and a sample of tiles are held."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from wsikit.cohorts.splits import Indices
from wsikit.interface.progress import Progress

WHOLE_BYTES = 2**27
"""A cohort up to this size is held whole."""
SAMPLE_BYTES = 2**30
_MOST_SAMPLED, _LEAST_SAMPLED = 512, 16
# Of the median variance. It keeps a feature that is nearly always 0 from outweighing the rest.
_VARIANCE_FLOOR = 0.5


class Tiles(Protocol):
    """One slide's features."""

    @property
    def tiles(self) -> int: ...

    def blocks(self) -> Iterator[np.ndarray]:
        """float32 (some tiles, width)."""


class Bags:
    """A bag is all the tiles that share one label: a slide's, or a patient's."""

    def __init__(
        self, members: Sequence[Sequence[Tiles]], device: str, seed: int, progress: Progress
    ) -> None:
        self._members, self.device = members, torch.device(device)
        self.sizes = np.array([sum(each.tiles for each in bag) for bag in members])
        self.width = next(members[0][0].blocks()).shape[1]
        most = SAMPLE_BYTES // (4 * self.width * len(members))
        most = int(np.clip(most, _LEAST_SAMPLED, _MOST_SAMPLED))
        if 4 * self.width * self.sizes.sum() <= WHOLE_BYTES:
            most = self.sizes.max()
        counts = np.minimum(self.sizes, most).tolist()
        self.sampled = torch.empty(sum(counts), self.width).split(counts)
        """For each bag, some of its tiles, drawn at random. They are on the CPU."""
        self.means, self._variances = torch.empty(2, len(members), self.width)
        for bag, size in enumerate(self.sizes):
            drawn = np.random.default_rng([seed, bag]).choice(size, counts[bag], replace=False)
            self._survey(bag, np.sort(drawn))
            progress.advance("Reading", bag + 1, len(members))

    def __len__(self) -> int:
        return len(self._members)

    def blocks(self, bag: int) -> Iterator[Tensor]:
        """Every tile of the bag, on the device."""
        is_held = len(self.sampled[bag]) == self.sizes[bag]
        for block in [self.sampled[bag]] if is_held else self._read(bag):
            yield block.to(self.device)

    def scaling(self, train: Indices) -> tuple[Tensor, Tensor]:
        """The centre and spread (width,) of these bags' tiles, with each bag counting once."""
        between, centre = torch.var_mean(self.means[train], dim=0, correction=0)
        variance = between + self._variances[train].mean(0)
        typical = variance[variance > 0].median().nan_to_num(1)
        return centre, (variance + _VARIANCE_FLOOR * typical).sqrt()

    def _read(self, bag: int) -> Iterator[Tensor]:
        return (torch.from_numpy(each) for slide in self._members[bag] for each in slide.blocks())

    def _survey(self, bag: int, drawn: Indices) -> None:
        start, sums = 0, torch.zeros(2, self.width, dtype=torch.float64)
        for block in self._read(bag):
            first, last = np.searchsorted(drawn, [start, start + len(block)])
            self.sampled[bag][first:last] = block[drawn[first:last] - start]
            mean = block.mean(0)
            sums[0] += len(block) * mean.double()
            sums[1] += (block - mean).square_().sum(0) + len(block) * mean.double().square()
            start += len(block)
        self.means[bag] = sums[0] / start
        self._variances[bag] = (sums[1] / start - (sums[0] / start).square()).clamp(0)
