"""Tiles that another tool laid. CLAM starts a lattice of its own in each piece of tissue."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from wsikit.tiling.grid import MAX_STEPS_PER_TILE, MAX_TILES, TileGrid

_ROUNDING_PX = 1.5


@dataclass(frozen=True, eq=False)
class ScatteredGrid(TileGrid):
    """Boxes are exact, and each tile's cell is the nearest one, for maps."""

    corners_level0: np.ndarray

    @property
    def boxes_level0(self) -> np.ndarray:
        return np.column_stack([self.corners_level0, np.tile(self.tile_level0, (len(self), 1))])

    def select(self, indices: ArrayLike | slice) -> "ScatteredGrid":
        if not isinstance(indices, slice):
            indices = np.asarray(indices)
            indices = indices if indices.size else slice(0)
        return replace(self, cells=self.cells[indices], corners_level0=self.corners_level0[indices])


def usual_step(corners: np.ndarray) -> float | None:
    """The commonest distance from a corner (N, 2) to its nearest neighbour."""
    from scipy.spatial import KDTree

    if len(distinct := np.unique(corners, axis=0)) < 2:
        return None
    steps = KDTree(distinct).query(distinct, [2], p=np.inf)[0][:, 0]
    values, counts = np.unique(steps.round(), return_counts=True)
    return float(steps[abs(steps - values[counts.argmax()]) < _ROUNDING_PX].mean())


def scatter(corners: np.ndarray, side: float | None) -> ScatteredGrid | None:
    """With no `side`, tiles are taken to touch. `None` if the corners make no map."""
    step = usual_step(corners)
    if not (side := side or step) or not len(corners) or (step is None and len(corners) > 1):
        return None
    if step is None or not side / MAX_STEPS_PER_TILE <= step < side - _ROUNDING_PX:
        step = side
    origin = corners.min(axis=0)
    cells = ((corners - origin) / step).round()[:, ::-1]
    rows, cols = map(int, cells.max(axis=0) + 1)
    if rows * cols > MAX_TILES:
        return None
    start = float(origin[0]), float(origin[1])
    return ScatteredGrid(
        start, (side, side), (step, step), (rows, cols), cells.astype(np.int32), corners
    )
