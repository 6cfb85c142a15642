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
        most = side - math.ceil(side / MAX_STEPS_PER_TILE)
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
        """float64 (N, 4): x, y, width and height. Never rounded, so strides do not drift."""
        boxes = np.empty((len(self), 4))
        boxes[:, :2] = self.cells[:, ::-1] * np.array(self.stride_level0) + self.origin_level0
        boxes[:, 2:] = self.tile_level0
        return boxes

    def select(self, indices: ArrayLike | slice) -> "TileGrid":
        """The same lattice with only these tiles: indices, a bool mask or a slice."""
        if not isinstance(indices, slice):
            indices = np.asarray(indices)
            indices = indices if indices.size else slice(0)
        return replace(self, cells=self.cells[indices])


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
    """How many tiles span each length. Under half a level-0 pixel left over needs no more."""
    return np.ceil(np.maximum(length - tile - 0.5, 0) / stride) + 1


def single_tile(box: Box) -> TileGrid:
    """A grid whose only tile is `box`."""
    size = float(box.width), float(box.height)
    return TileGrid((float(box.x), float(box.y)), size, size, (1, 1), np.zeros((1, 2), np.int32))


def blocks(grid: TileGrid, max_tiles: int = 256) -> list[np.ndarray]:
    """Split the tiles into index arrays of at most `max_tiles` neighbours.

    Tiles are taken column by column along bands of rows, so that a block is near square, shares
    few stored tiles with others, and is full however ragged the tissue (but for the last).
    Bands are short, so that the stored tiles between two are still decoded when the second is read.
    """
    (rows, cols), side = grid.cells.astype(np.int64).T, math.isqrt(max_tiles)
    length = side * math.ceil(_BAND_TILES * grid.tile_level0[0] / grid.stride_level0[0] / side)
    band = cols // length * grid.shape[0] + rows // side
    order = np.argsort((band * grid.shape[1] + cols) * side + rows % side, kind="stable")
    return [np.sort(order[start : start + max_tiles]) for start in range(0, len(grid), max_tiles)]


def _pair(values: np.ndarray) -> tuple[float, float]:
    return float(values[0]), float(values[1])
