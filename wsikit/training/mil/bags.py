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
"""What the samples of a larger cohort's bags may take together, within the next two limits."""
_MIN_SAMPLED_TILES = 16
_MAX_SAMPLED_TILES = 512
_FLOAT32_BYTES = 4
# The share of the features' median variance that is added to each one's. It keeps a feature that
# is nearly always 0 from outweighing the rest.
_VARIANCE_FLOOR = 0.5


class Tiles(Protocol):
    """One slide's features."""

    @property
    def tiles(self) -> int: ...

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield float32 arrays (some tiles, width)."""


class Bags:
    """A cohort's bags. A bag is all the tiles that share one label: a slide's, or a patient's.

    Attributes
    ----------
    sizes : numpy.ndarray
        How many tiles each bag has.
    means : Tensor
        (bags, width), on the CPU: each bag's mean features.
    sampled : tuple of Tensor
        For each bag, some of its tiles (n, width), drawn at random. They are on the CPU.
    """

    def __init__(
        self,
        slides_by_bag: Sequence[Sequence[Tiles]],
        device: str,
        seed: int,
        progress: Progress,
    ) -> None:
        self._slides_by_bag = slides_by_bag
        self.device = torch.device(device)
        self.sizes = np.array([sum(slide.tiles for slide in slides) for slides in slides_by_bag])
        first_block = next(slides_by_bag[0][0].blocks())
        self.width = first_block.shape[1]
        sample_sizes = self._sample_sizes()
        self.sampled = torch.empty(sum(sample_sizes), self.width).split(sample_sizes)
        self.means = torch.empty(len(self), self.width)
        self._variances = torch.empty(len(self), self.width)
        for bag, size in enumerate(self.sizes):
            rng = np.random.default_rng([seed, bag])
            drawn = rng.choice(size, sample_sizes[bag], replace=False)
            self._survey(bag, np.sort(drawn))
            progress.advance("Reading", bag + 1, len(self))

    def __len__(self) -> int:
        return len(self._slides_by_bag)

    def blocks(self, bag: int) -> Iterator[Tensor]:
        """Yield every tile of the bag, some at a time, on the device."""
        is_held_whole = len(self.sampled[bag]) == self.sizes[bag]
        blocks = [self.sampled[bag]] if is_held_whole else self._read(bag)
        for block in blocks:
            yield block.to(self.device)

    def scaling(self, train: Indices) -> tuple[Tensor, Tensor]:
        """Return the centre and spread (width,) of these bags' tiles. Each bag counts once."""
        between_bags, centre = torch.var_mean(self.means[train], dim=0, correction=0)
        within_bags = self._variances[train].mean(0)
        variance = between_bags + within_bags
        typical = variance[variance > 0].median().nan_to_num(1)
        return centre, (variance + _VARIANCE_FLOOR * typical).sqrt()

    def _sample_sizes(self) -> list[int]:
        """Return how many tiles of each bag to hold in memory."""
        tile_bytes = _FLOAT32_BYTES * self.width
        if tile_bytes * self.sizes.sum() <= WHOLE_BYTES:
            return self.sizes.tolist()
        affordable = SAMPLE_BYTES // (tile_bytes * len(self))
        limit = np.clip(affordable, _MIN_SAMPLED_TILES, _MAX_SAMPLED_TILES)
        return np.minimum(self.sizes, limit).tolist()

    def _read(self, bag: int) -> Iterator[Tensor]:
        for slide in self._slides_by_bag[bag]:
            for block in slide.blocks():
                yield torch.from_numpy(block)

    def _survey(self, bag: int, drawn: Indices) -> None:
        """Read the bag once, to keep its mean, its variance and its tiles at the sorted `drawn`."""
        tiles_read = 0
        total = torch.zeros(self.width, dtype=torch.float64)
        total_squares = torch.zeros(self.width, dtype=torch.float64)
        for block in self._read(bag):
            first, last = np.searchsorted(drawn, [tiles_read, tiles_read + len(block)])
            self.sampled[bag][first:last] = block[drawn[first:last] - tiles_read]
            # Squares are summed about the block's own mean, which float32 does precisely.
            block_mean = block.mean(0)
            squared_deviations = (block - block_mean).square_().sum(0)
            total += len(block) * block_mean.double()
            total_squares += squared_deviations + len(block) * block_mean.double().square()
            tiles_read += len(block)
        mean = total / tiles_read
        self.means[bag] = mean
        self._variances[bag] = (total_squares / tiles_read - mean.square()).clamp(0)
