"""Pick out the tiles of a result that are worth a look."""

import numpy as np

from wsikit.results.maps.cells import inside_px
from wsikit.results.table import TileTable


def leading_channel(result: TileTable) -> str:
    """Return the map to show first: the positive class, else the slide's own, else the first."""
    header = result.header
    if header.rule and result.card.positive_class in result.channels:
        return str(result.card.positive_class)
    if header.verdict and header.verdict.top in result.channels:
        return header.verdict.top
    return result.channels[0]


def highest_tiles(result: TileTable, channel: str) -> np.ndarray:
    """Return the indices of the readable tiles, from the highest value in a channel down."""
    return _ranked(result, -result.values[:, result.channels.index(channel)])


def least_certain_tiles(result: TileTable) -> np.ndarray:
    """Return the indices of the readable tiles, from the lowest top probability up."""
    return _ranked(result, result.probabilities.max(axis=1))


def tile_at(result: TileTable, x: float, y: float) -> int | None:
    """Return the tile over a level-0 point whose centre is nearest, if there is one."""
    boxes = result.grid.boxes_level0
    from_centres = np.abs(((x, y) - boxes[:, :2]) / boxes[:, 2:] - 0.5)  # in tiles, each way
    over = np.flatnonzero((from_centres <= 0.5).all(axis=1))
    if not len(over):
        return None
    return int(over[from_centres[over].sum(axis=1).argmin()])


def _ranked(result: TileTable, keys: np.ndarray) -> np.ndarray:
    """Return the readable tiles by rising key. Slivers, too small to judge, come last."""
    inside = inside_px(result.grid.boxes_level0, result.header.source.region)
    is_sliver = inside < inside.max(initial=0) / 2
    order = np.lexsort((keys, is_sliver))
    return order[result.readable[order]]
