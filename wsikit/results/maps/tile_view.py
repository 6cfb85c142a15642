"""A slide's tiles as its map shows them, for the rules and the exports that go by tiles."""

from typing import NamedTuple

import numpy as np

from wsikit.results.maps.raster import Placed, Raster
from wsikit.results.maps.tissue_map import NO_CLASS, Gap, TissueMap, spoilt_tiles
from wsikit.tiling.grid import TileGrid

EXCLUDED = "excluded"
"""What an exported table has for the class of a tile that is mostly excluded."""

# A tile whose whole answer was marked away is left with this much of the slide's own classes.
_FLOOR = 1e-9
_ARTEFACTS = Gap.INK, Gap.FOLD, Gap.BLUR


class TileClasses(NamedTuple):
    """Each tile's class, for a table."""

    names: list[str | None]
    """A class of the map, or `excluded`. An unreadable tile has `None`."""
    is_edited: np.ndarray
    """bool (tiles,): whether any of the user's marks lies on the tile."""


def tiles_to_judge(grid: TileGrid, tissue_map: TissueMap) -> np.ndarray:
    """Return bool (tiles,): those that are mostly examined, and whose answers the map uses.

    If there are none, those with any examined tissue serve, or else all of them.
    """
    every_tile = np.ones(len(grid), bool)
    if not tissue_map.unexamined.keys() - {Gap.NO_TILE}:
        return every_tile
    raster = tissue_map.raster
    has_class = tissue_map.labels != NO_CLASS
    examined = raster.shares(has_class, grid)
    unexamined = raster.shares(tissue_map.gaps != Gap.NONE, grid)
    is_hidden = np.isin(tissue_map.gaps, _ARTEFACTS)
    is_spoilt = spoilt_tiles(grid, Placed(has_class, raster.box), Placed(is_hidden, raster.box))
    is_usable = (examined >= unexamined) & ~is_spoilt
    if (is_usable & (examined > 0)).any():
        return is_usable
    return examined > 0 if examined.any() else every_tile


def marked_probabilities(
    probabilities: np.ndarray, grid: TileGrid, tissue_map: TissueMap
) -> np.ndarray:
    """Return the tiles' probabilities (tiles, the map's classes) as the user's marks leave them.

    In each tile a class keeps as much of its probability as it keeps of its area, and what it
    loses goes to the classes painted there. So painting over all the tumour that the map shows in a
    tile takes away all of that tile's tumour, however little of the tile it filled.
    """
    if tissue_map.unmarked is None:
        return probabilities
    marked = np.zeros((len(grid), len(tissue_map.classes)), np.float32)
    marked[:, : probabilities.shape[1]] = probabilities
    touched = np.flatnonzero(_are_edited(grid, tissue_map))
    places = _places(tissue_map.raster, grid.boxes_level0[touched])
    for tile, place in zip(touched.tolist(), places, strict=True):
        marked[tile] = _marked_tile(marked[tile], place, tissue_map)

    # The map smooths away stray answers, which a user therefore can neither see nor paint over.
    counts = tissue_map.pixel_counts
    counts_before = tissue_map.unmarked.pixel_counts
    is_wiped_out = (counts_before > 0) & (counts[: len(counts_before)] == 0)
    marked[:, np.flatnonzero(is_wiped_out)] = 0
    marked += _FLOOR * (counts / counts.sum() if counts.any() else 1)
    return marked / marked.sum(axis=1, keepdims=True)


def classes_of_tiles(
    probabilities: np.ndarray, readable: np.ndarray, grid: TileGrid, tissue_map: TissueMap
) -> TileClasses:
    """Return each tile's most probable class under the marks of an edited map."""
    is_edited = _are_edited(grid, tissue_map) & readable
    marked = marked_probabilities(np.nan_to_num(probabilities), grid, tissue_map)
    top = np.where(is_edited, marked.argmax(axis=1), probabilities.argmax(axis=1))
    names = np.array(tissue_map.classes, object)[top]
    excluded = tissue_map.raster.shares(tissue_map.gaps == Gap.EXCLUDED, grid)
    examined = tissue_map.raster.shares(tissue_map.labels != NO_CLASS, grid)
    names[is_edited & (excluded > examined)] = EXCLUDED
    names[~readable] = None
    return TileClasses(names.tolist(), is_edited)


def _are_edited(grid: TileGrid, tissue_map: TissueMap) -> np.ndarray:
    """Mark the tiles that hold the centre of an edited pixel."""
    assert tissue_map.edited is not None
    raster = tissue_map.raster
    near = np.flatnonzero(raster.shares(tissue_map.edited, grid) > 0)
    are_edited = np.zeros(len(grid), bool)
    places = _places(raster, grid.boxes_level0[near])
    are_edited[near] = [tissue_map.edited[place].any() for place in places]
    return are_edited


def _places(raster: Raster, boxes_level0: np.ndarray) -> list[tuple[slice, slice]]:
    """Return the rows and columns of each box (N, 4). One smaller than a pixel gets that pixel."""
    starts = (boxes_level0[:, :2] - raster.box[:2]) / raster.pixel_level0
    ends = starts + boxes_level0[:, 2:] / raster.pixel_level0
    firsts = np.ceil(starts - 0.5).clip(0).astype(int)
    stops = np.maximum(np.ceil(ends - 0.5).astype(int), firsts + 1)
    return [
        (slice(top, bottom), slice(left, right))
        for (left, top), (right, bottom) in zip(firsts.tolist(), stops.tolist(), strict=True)
    ]


def _marked_tile(
    probabilities: np.ndarray, place: tuple[slice, slice], tissue_map: TissueMap
) -> np.ndarray:
    """Return one tile's probabilities under the marks. Where some exclude, they sum to under 1."""
    assert tissue_map.unmarked is not None
    assert tissue_map.edited is not None
    edited = tissue_map.edited[place]
    model_labels = tissue_map.unmarked.labels[place]

    def count(labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels[labels != NO_CLASS], minlength=len(probabilities))

    before = count(model_labels)
    kept = count(model_labels[~edited])
    painted = count(tissue_map.labels[place][edited])
    # A mark may lie on tissue that the model had no class for, such as tissue under ink.
    tissue_pixels = kept.sum() + edited.sum()
    kept_of_all = kept.sum() / max(before.sum(), 1)
    kept_shares = np.where(before > 0, kept / np.maximum(before, 1), kept_of_all)
    left = probabilities * kept_shares * before.sum() / tissue_pixels
    return left + (1 - left.sum()) * painted / edited.sum()
