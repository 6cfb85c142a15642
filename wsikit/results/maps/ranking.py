"""Pick out the tiles of a result that are worth a look."""

import numpy as np

from wsikit.results.maps.cells import inside_px
from wsikit.results.table import TileTable


def leading_channel(result: TileTable) -> str:
    """The heatmap to show first: the positive class, else the slide's own, else the first."""
    verdict = result.header.verdict
    positive = result.card.positive_class if result.header.rule else None
    wanted = positive, verdict.top if verdict else None
    return next((name for name in wanted if name and name in result.channels), result.channels[0])


def highest_tiles(result: TileTable, channel: str) -> np.ndarray:
    """Indices of the readable tiles, from the highest probability or attention down."""
    return _ranked(result, -result.values[:, result.channels.index(channel)])


def least_certain_tiles(result: TileTable) -> np.ndarray:
    """Indices of the readable tiles, from the lowest top probability up."""
    return _ranked(result, result.probabilities.max(axis=1))


def tile_at(result: TileTable, x: float, y: float) -> int | None:
    """Of the tiles over a level-0 point, the one whose centre is nearest."""
    boxes = result.grid.boxes_level0
    away = np.abs(((x, y) - boxes[:, :2]) / boxes[:, 2:] - 0.5)
    over = np.flatnonzero((away <= 0.5).all(axis=1))
    return int(over[away[over].sum(axis=1).argmin()]) if len(over) else None


def _ranked(result: TileTable, keys: np.ndarray) -> np.ndarray:
    """Slivers at the image's edge come last: there is too little in them to judge."""
    inside = inside_px(result.grid.boxes_level0, result.header.source.region)
    order = np.lexsort((keys, inside < inside.max(initial=0) / 2))
    return order[result.readable[order]]
