"""The windows that a network sees of each tile, and their pixels."""

import numpy as np

from wsikit.slides import resampling
from wsikit.slides.geometry import Box
from wsikit.slides.mosaic import ChunkCache
from wsikit.slides.slide import Slide
from wsikit.tiling.grid import tiles_to_cover


def window_boxes(tile_boxes: np.ndarray, window_level0: tuple[float, float]) -> np.ndarray:
    """Return the K windows of each of N tiles of one size, as float64 (N, K, 4).

    Along an axis where the tile is larger, the fewest windows that cover it are spread evenly from
    edge to edge. Where it is not, one window is centred on it.
    """
    tiles = np.asarray(tile_boxes, float).reshape(-1, 4)
    window = np.array(window_level0, float)
    tile = tiles[0, 2:] if len(tiles) else window
    spare = tile - window
    counts = tiles_to_cover(tile, window, window)
    offsets_x = _offsets(spare[0], int(counts[0]))
    offsets_y = _offsets(spare[1], int(counts[1]))
    offsets = np.stack(np.meshgrid(offsets_x, offsets_y), axis=-1).reshape(-1, 2)
    windows = np.empty((len(tiles), len(offsets), 4))
    windows[..., :2] = tiles[:, None, :2] + offsets
    windows[..., 2:] = window
    return windows


def moved_inside(windows: np.ndarray, bounds: Box) -> np.ndarray:
    """Move (..., 4) windows that overhang `bounds` inward, so that they hold only real pixels.

    Along an axis where `bounds` is narrower than a window, the window is centred on it.
    """
    corner = np.array(bounds[:2], float)
    moved = np.array(windows, float)
    spare = np.array(bounds[2:]) - moved[..., 2:]
    inside = moved[..., :2].clip(corner, corner + spare)
    moved[..., :2] = np.where(spare < 0, corner + spare / 2, inside)
    return moved


def read_boxes(
    slide: Slide, boxes: np.ndarray, size_px: tuple[int, int], cache: ChunkCache | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Read (M, 4) level-0 boxes as uint8 (M, H, W, 3), with a bool (M,) of which were readable.

    Each stored tile is decoded once a call, so pass neighbours together. A box's pixels never
    depend on the other boxes. Decoding and resizing release the GIL.
    """
    rows = np.asarray(boxes, float).reshape(-1, 4).tolist()
    return resampling.resample_boxes(
        slide.reader, [Box(*row) for row in rows], size_px, cache=cache
    )


def _offsets(spare: float, count: int) -> np.ndarray:
    """Return where the windows start along one side of a tile that is longer by `spare`."""
    return np.linspace(0, spare, count) if count > 1 else np.array([spare / 2])
