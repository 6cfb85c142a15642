"""From overlapping tiles to a map of cells, each one stride wide from the grid's origin.

A tile starts on a cell's corner and spans `tile / stride` cells, the last of them only in part.
So each axis has two runs of cells: those whose near part a tile covers, and those whose far part.
"""

import math
from typing import NamedTuple

import numpy as np

from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileGrid

_ROUNDING = 1e-6


class _Axis(NamedTuple):
    """The cells along x or y, and how a tile lies over them."""

    cells: int
    whole: int
    """How many cells a tile covers fully."""
    part: float
    """The share that a tile covers of one more cell."""
    near_level0: np.ndarray
    """Each cell's length up to that share, as far as it is inside the region."""
    far_level0: np.ndarray
    """Each cell's length after that share, as far as it is inside the region."""


class CellMap:
    """The cells under a grid's tiles, as far as they reach into `region`."""

    def __init__(self, grid: TileGrid, region: Box) -> None:
        self._grid = grid
        self._x = _axis(grid, region, 0)
        self._y = _axis(grid, region, 1)
        self.shape = self._y.cells, self._x.cells
        self._weight = self._spread(np.ones(len(grid), np.float32))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return each cell's area-weighted mean of the tiles' `values` (N,), or NaN off them."""
        with np.errstate(invalid="ignore"):
            return self._spread(values) / self._weight

    def top_class(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each cell's most probable class from the tiles' (N, classes), or -1 off them."""
        top = np.full(self.shape, -1, np.int16)
        best = np.full(self.shape, -np.inf, np.float32)
        for index, column in enumerate(probabilities.T):
            channel = self.mean(column)
            wins = channel > best
            top[wins] = index
            best[wins] = channel[wins]
        return top

    def covered_px(self) -> np.ndarray:
        """Return each cell's level-0 pixels that are inside the region and under a tile."""
        present = self._scatter(np.ones(len(self._grid), np.float32))
        covered = np.zeros(self.shape)
        for rows, heights in _runs(self._y):
            down = _smear(present, [1.0] * rows)
            for cols, widths in _runs(self._x):
                is_under_a_tile = _smear(down.T, [1.0] * cols).T > 0
                covered += is_under_a_tile * np.outer(heights, widths)
        return covered

    def _scatter(self, values: np.ndarray) -> np.ndarray:
        """Return a plane with each tile's value in the cell at its corner."""
        size = np.maximum(self.shape, self._grid.shape)
        plane = np.zeros(size, np.float32)
        plane[self._grid.cells[:, 0], self._grid.cells[:, 1]] = values
        return plane[: self.shape[0], : self.shape[1]]

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """Return each cell's sum of the tiles' values, weighted by how much of it they cover."""
        down = _smear(self._scatter(values), [1.0] * self._y.whole + [self._y.part])
        return _smear(down.T, [1.0] * self._x.whole + [self._x.part]).T


def inside_px(boxes_level0: np.ndarray, region: Box) -> np.ndarray:
    """Return the level-0 pixels of each box (N, 4) that lie in the region."""
    start = np.maximum(boxes_level0[:, :2], region[:2])
    end = np.minimum(boxes_level0[:, :2] + boxes_level0[:, 2:], np.add(region[:2], region[2:]))
    return np.clip(end - start, 0, None).prod(axis=1)


def _axis(grid: TileGrid, region: Box, axis: int) -> _Axis:
    """Return the cells along x, which is axis 0, or along y."""
    origin = grid.origin_level0[axis]
    stride = grid.stride_level0[axis]
    tiles = grid.shape[1 - axis]
    low = region[axis]
    high = low + region[axis + 2]

    cells_per_tile = grid.tile_level0[axis] / stride
    whole = math.floor(cells_per_tile + _ROUNDING)
    part = cells_per_tile - whole
    if part <= _ROUNDING:
        part = 0.0
    reached = tiles - 1 + whole + math.ceil(part)
    in_region = math.ceil((high - origin) / stride - _ROUNDING)
    cells = max(1, min(reached, in_region))

    def edges(share: float) -> np.ndarray:
        return np.clip(origin + (np.arange(cells) + share) * stride, low, high)

    split = edges(part)
    return _Axis(cells, whole, part, near_level0=split - edges(0), far_level0=edges(1) - split)


def _runs(axis: _Axis) -> list[tuple[int, np.ndarray]]:
    """Return for each part of a cell how many cells of a tile have it, and its lengths."""
    far = [(axis.whole, axis.far_level0)]
    return [*far, (axis.whole + 1, axis.near_level0)] if axis.part else far


def _smear(plane: np.ndarray, weights: list[float]) -> np.ndarray:
    """Add each row, times each weight in turn, to itself and to the rows after it."""
    total = np.zeros_like(plane)
    for shift, weight in enumerate(weights[: len(plane)]):
        if weight:
            total[shift:] += weight * plane[: len(plane) - shift]
    return total
