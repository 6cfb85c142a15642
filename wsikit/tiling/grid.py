"""Where the tiles lie. Cells are `(row, col)`; every other pair is `(x, y)`."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option
from wsikit.slides.geometry import Box

MAX_TILES = 20_000_000
MAX_TILE_PX = 16_384
# The work grows with the square of this, and a finer map only repeats its neighbours.
MAX_STEPS_PER_TILE = 16
_BAND_TILES = 48
_ROUNDING_PX = 1.5


@dataclass(frozen=True)
class TileSpec:
    """How tissue is cut: the same on every scanner. With no `mpp`, in the file's own pixels."""

    tile_px: tuple[int, int]
    overlap_px: int = 0
    mpp: float | None = None

    def __post_init__(self) -> None:
        if min(self.tile_px) < 1 or max(self.tile_px) > MAX_TILE_PX:
            raise UsageError(f"{Option('tile_px')} must be from 1 to {MAX_TILE_PX:,} px.")
        side = min(self.tile_px)
        most = most_overlap_px(self.tile_px)
        if not 0 <= self.overlap_px <= most:
            raise UsageError(
                f"{Option('overlap_px')} ({self.overlap_px} px) must be from 0 to {most} px. The "
                f"limit is {MAX_STEPS_PER_TILE - 1}/{MAX_STEPS_PER_TILE} of the tile size ({side} "
                "px)."
            )
        if self.mpp is not None and not 0 < self.mpp < math.inf:
            raise UsageError(f"A resolution must be a positive number of µm/px, not {self.mpp}.")


@dataclass(frozen=True, eq=False)
class TileGrid:
    """A lattice of `shape` (rows, cols), and the int32 (N, 2) `cells` of it that are kept."""

    origin_level0: tuple[float, float]
    tile_level0: tuple[float, float]
    stride_level0: tuple[float, float]
    shape: tuple[int, int]
    cells: np.ndarray

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def boxes_level0(self) -> np.ndarray:
        """The tiles' x, y, width and height, as float64 (N, 4). Unrounded, so that strides hold."""
        boxes = np.empty((len(self), 4))
        boxes[:, :2] = self.cells[:, ::-1] * np.array(self.stride_level0) + self.origin_level0
        boxes[:, 2:] = self.tile_level0
        return boxes

    def select(self, indices: ArrayLike | slice) -> "TileGrid":
        """Return the same lattice with only these tiles: indices, a bool mask or a slice."""
        return replace(self, cells=self.cells[_as_index(indices)])


@dataclass(frozen=True, eq=False)
class ScatteredGrid(TileGrid):
    """Tiles that another tool laid, as CLAM does with a lattice for each piece of tissue.

    Their boxes are exact. Each tile's cell is the nearest one, and is only for maps.
    """

    corners_level0: np.ndarray

    @property
    def boxes_level0(self) -> np.ndarray:
        return np.column_stack([self.corners_level0, np.tile(self.tile_level0, (len(self), 1))])

    def select(self, indices: ArrayLike | slice) -> "ScatteredGrid":
        index = _as_index(indices)
        return replace(self, cells=self.cells[index], corners_level0=self.corners_level0[index])


def most_overlap_px(tile_px: tuple[int, int]) -> int:
    """Return the most that tiles of this size may overlap."""
    side = min(tile_px)
    return side - math.ceil(side / MAX_STEPS_PER_TILE)


def lay_grid(bounds: Box, slide_mpp: tuple[float, float] | None, spec: TileSpec) -> TileGrid:
    """Cover `bounds` from its corner. The last tiles overhang it; they are never shifted."""
    if spec.mpp is None:
        scale = np.ones(2)
    elif slide_mpp is None:
        raise WsikitError(f"The slide states no resolution. Give its µm/px with {Option('mpp')}.")
    else:
        scale = spec.mpp / np.array(slide_mpp)
    tile = np.array(spec.tile_px) * scale
    stride = tile - spec.overlap_px * scale
    cols, rows = map(int, tiles_to_cover(np.array(bounds[2:]), tile, stride))
    if rows * cols > MAX_TILES:
        raise WsikitError(
            f"These settings cut the slide into {rows * cols:,} tiles, and the limit is "
            f"{MAX_TILES:,}. Use larger tiles or less overlap, and check the slide's µm/px."
        )
    cells = np.indices((rows, cols), np.int32).reshape(2, -1).T
    origin = float(bounds.x), float(bounds.y)
    return TileGrid(origin, _pair(tile), _pair(stride), (rows, cols), np.ascontiguousarray(cells))


def tiles_to_cover(length: np.ndarray, tile: np.ndarray, stride: np.ndarray) -> np.ndarray:
    """Return how many tiles span each length. Under half a level-0 pixel left over needs none."""
    return np.ceil(np.maximum(length - tile - 0.5, 0) / stride) + 1


def single_tile(box: Box) -> TileGrid:
    """Return a grid whose only tile is `box`."""
    size = float(box.width), float(box.height)
    return TileGrid((float(box.x), float(box.y)), size, size, (1, 1), np.zeros((1, 2), np.int32))


def grid_from_corners(corners: np.ndarray, side: float | None) -> ScatteredGrid | None:
    """Return the grid of square tiles with these (N, 2) corners, or None if they make no map.

    With no `side`, the tiles are taken to touch.
    """
    step = usual_step(corners)
    side = side or step
    all_coincide = step is None and len(corners) > 1
    if not side or not len(corners) or all_coincide:
        return None
    # Only tiles that overlap need cells that are smaller than themselves.
    if step is None or not side / MAX_STEPS_PER_TILE <= step < side - _ROUNDING_PX:
        step = side
    origin = corners.min(axis=0)
    cells = ((corners - origin) / step).round()[:, ::-1]
    rows, cols = map(int, cells.max(axis=0) + 1)
    if rows * cols > MAX_TILES:
        return None
    return ScatteredGrid(
        _pair(origin), (side, side), (step, step), (rows, cols), cells.astype(np.int32), corners
    )


def usual_step(corners: np.ndarray) -> float | None:
    """Return the commonest distance from one of (N, 2) corners to its nearest neighbour."""
    from scipy.spatial import KDTree  # It is slow to import.

    distinct = np.unique(corners, axis=0)
    if len(distinct) < 2:
        return None
    # The nearest point to each is itself, so the second is asked for.
    distances, _ = KDTree(distinct).query(distinct, [2], p=np.inf)
    steps = distances[:, 0]
    values, counts = np.unique(steps.round(), return_counts=True)
    commonest = values[counts.argmax()]
    return float(steps[abs(steps - commonest) < _ROUNDING_PX].mean())


def blocks(grid: TileGrid, max_tiles: int = 256) -> list[np.ndarray]:
    """Split the tiles into index arrays of at most `max_tiles` neighbours.

    Tiles are taken column by column along bands of rows, so that a block is near square, shares
    few stored tiles with others, and is full however ragged the tissue (but for the last).
    Bands are short, so that the stored tiles between two are still decoded when the second is read.
    """
    rows, cols = grid.cells.astype(np.int64).T
    band_rows = math.isqrt(max_tiles)
    wanted_cols = _BAND_TILES * grid.tile_level0[0] / grid.stride_level0[0]
    band_cols = band_rows * math.ceil(wanted_cols / band_rows)
    bands = cols // band_cols * grid.shape[0] + rows // band_rows
    # One number that sorts by the band, then by the column, and then by the row.
    ranks = (bands * grid.shape[1] + cols) * band_rows + rows % band_rows
    order = np.argsort(ranks, kind="stable")
    return [np.sort(order[start : start + max_tiles]) for start in range(0, len(grid), max_tiles)]


def _pair(values: np.ndarray) -> tuple[float, float]:
    return float(values[0]), float(values[1])


def _as_index(indices: ArrayLike | slice) -> np.ndarray | slice:
    if isinstance(indices, slice):
        return indices
    array = np.asarray(indices)
    # An empty list becomes an array of floats, which cannot index.
    return array if array.size else slice(0)
