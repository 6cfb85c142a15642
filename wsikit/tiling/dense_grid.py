"""The cells that a dense model answers for: a finer lattice, inside the tiles of a grid."""

import math
from functools import cached_property

import numpy as np
from scipy import ndimage

from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileGrid

_ROUNDING_PX = 0.5
_LEAST_WEIGHT = np.finfo(np.float32).tiny


class DenseGrid:
    """`side` × `side` cells in each tile. Tiles that overlap do so by whole cells.

    Values for the cells are arrays (tiles, side, side, ...). Only the cells that reach into
    `region` count, since the last tiles overhang it.
    """

    def __init__(self, tiles: TileGrid, side: int, region: Box) -> None:
        self.cell_level0 = tiles.tile_level0[0] / side, tiles.tile_level0[1] / side
        self._region = region
        step = round(tiles.stride_level0[0] / self.cell_level0[0])
        self._overlaps = step < side

        # The lattice spans only the tiles, so that a small biopsy on a large slide costs little.
        first_tile = tiles.cells.min(axis=0) if len(tiles) else np.zeros(2, np.int32)
        corners = (tiles.cells - first_tile) * step
        x, y = (tiles.origin_level0 + first_tile[::-1] * np.array(tiles.stride_level0)).tolist()
        self.origin_level0 = x, y
        rows, cols = (corners.max(axis=0, initial=0) + side).tolist()
        self.shape = rows, cols
        self._rows = corners[:, 0, None, None] + np.arange(side)[:, None]
        self._cols = corners[:, 1, None, None] + np.arange(side)
        self._weights: dict[float, np.ndarray] = {}

    @property
    def xs_level0(self) -> np.ndarray:
        """(tiles, 1, side): the centre of each column of cells."""
        return self.origin_level0[0] + (self._cols + 0.5) * self.cell_level0[0]

    @property
    def ys_level0(self) -> np.ndarray:
        """(tiles, side, 1): the centre of each row of cells."""
        return self.origin_level0[1] + (self._rows + 0.5) * self.cell_level0[1]

    @property
    def centres_level0(self) -> np.ndarray:
        """(tiles, side, side, 2): the x and y of each cell's centre."""
        return np.stack(np.broadcast_arrays(self.xs_level0, self.ys_level0), axis=-1)

    @cached_property
    def is_inside(self) -> np.ndarray:
        """bool (tiles, side, side): the cells that reach into the region."""
        region = self._region
        lefts = self.xs_level0 - self.cell_level0[0] / 2
        tops = self.ys_level0 - self.cell_level0[1] / 2
        is_across = lefts < region.x + region.width - _ROUNDING_PX
        is_down = tops < region.y + region.height - _ROUNDING_PX
        return is_across & is_down

    def sampled(self, picture: np.ndarray, box: Box) -> np.ndarray:
        """Return the pixel under each cell's centre, or the nearest, of a picture over `box`."""
        height, width = picture.shape[:2]
        rows = np.floor((self.ys_level0 - box.y) * height / box.height).astype(int)
        cols = np.floor((self.xs_level0 - box.x) * width / box.width).astype(int)
        return picture[rows.clip(0, height - 1), cols.clip(0, width - 1)]

    def blurred(self, values: np.ndarray, sigma_cells: float) -> np.ndarray:
        """Return each cell's Gaussian mean of the values around it, across tiles, as float32.

        With a sigma of 0, only the values that overlapping tiles give one cell are averaged.
        """
        if sigma_cells not in self._weights:
            counts = _gaussian(self._summed(self.is_inside), sigma_cells)
            self._weights[sigma_cells] = np.maximum(counts, _LEAST_WEIGHT, out=counts)
        weights = self._weights[sigma_cells]
        means = _gaussian(self._summed(values), sigma_cells)
        means /= weights.reshape(*self.shape, *[1] * (values.ndim - 3))
        return means[self._rows, self._cols]

    def as_tiles(self, values: np.ndarray, most_cells: int) -> tuple[np.ndarray, TileGrid]:
        """Return a float32 row for each cell, of values with one more axis, and the cells' grid.

        Where the lattice has over `most_cells`, squares of neighbours are averaged into one.
        """
        factor = math.ceil(math.sqrt(math.prod(self.shape) / most_cells))
        counts = _binned(self._summed(self.is_inside), factor)
        is_present = counts > 0
        means = np.empty((int(is_present.sum()), values.shape[-1]), np.float32)
        for column in range(values.shape[-1]):
            sums = _binned(self._summed(values[..., column]), factor)
            means[:, column] = sums[is_present] / counts[is_present]
        size = self.cell_level0[0] * factor, self.cell_level0[1] * factor
        cells = np.argwhere(is_present).astype(np.int32)
        return means, TileGrid(self.origin_level0, size, size, counts.shape, cells)

    def _summed(self, values: np.ndarray) -> np.ndarray:
        """Return the whole lattice, with the sum of what the tiles give each cell in the region."""
        lattice = np.zeros((*self.shape, *values.shape[3:]), np.float32)
        counted = values.copy()
        counted[~self.is_inside] = 0
        if self._overlaps:
            np.add.at(lattice, (self._rows, self._cols), counted)
        else:
            lattice[self._rows, self._cols] = counted
        return lattice


def _gaussian(lattice: np.ndarray, sigma: float) -> np.ndarray:
    """Blur a lattice in place, and return it."""
    return ndimage.gaussian_filter(lattice, sigma, output=lattice, mode="constant", axes=(0, 1))


def _binned(plane: np.ndarray, factor: int) -> np.ndarray:
    """Return the sum of each square of `factor` × `factor` cells."""
    if factor == 1:
        return plane
    down = np.add.reduceat(plane, np.arange(0, plane.shape[0], factor), axis=0)
    return np.add.reduceat(down, np.arange(0, plane.shape[1], factor), axis=1)
