"""What a file's outlines, mask or label say of each cell of its tiles."""

from dataclasses import dataclass

import numpy as np

from wsikit.cohorts.labels import LabelMap
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.planning.plan import TilePlan
from wsikit.slides.slide import Slide
from wsikit.tiling.annotation_files import is_mask_image
from wsikit.tiling.annotations import label_tiles, read_annotations, require_on_tissue
from wsikit.tiling.dense_grid import DenseGrid
from wsikit.tiling.grid import ScatteredGrid, TileGrid
from wsikit.tiling.mask_images import MaskImage, read_mask
from wsikit.tiling.tissue import find_tissue

POINTS_PER_SIDE = 3
"""A cell's classes are read at this many points each way, so that it can be partly of each."""
POINTS_PER_CELL = POINTS_PER_SIDE**2
_TILES_AT_ONCE = 1000

_Marked = dict[str, np.ndarray]
"""For each class, bool (tiles, points down, points across): which points have it."""


@dataclass(frozen=True, eq=False)
class CellTruth:
    """The classes of a plan's cells. Glass has none."""

    plan: TilePlan
    points: dict[str, np.ndarray]
    """For each class that occurs, uint8 (tiles, side, side): how many points of a cell have it."""

    def select(self, tiles: np.ndarray) -> "CellTruth":
        points = {name: counts[tiles] for name, counts in self.points.items()}
        return CellTruth(self.plan.select(tiles), points)

    def stacked(self, classes: tuple[str, ...]) -> np.ndarray:
        """Return uint8 (tiles, side, side, classes): the points of each of these classes."""
        none = np.zeros_like(next(iter(self.points.values())))
        return np.stack([self.points.get(name, none) for name in classes], axis=-1)


def read_truth(
    slide: Slide,
    sample: Sample,
    plan: TilePlan,
    side: int,
    outside: str | None,
    label_map: LabelMap,
) -> CellTruth:
    """Return the truth of `side` × `side` cells in each of the plan's tiles.

    `outside` is the class of the tissue beyond the outlines, or where the mask is 0. A sample with
    no annotation gives its own label to all its tissue.
    """
    region = plan.source.region
    tissue = find_tissue(slide, region)
    mask = annotations = None
    if sample.annotation is not None and is_mask_image(sample.annotation):
        mask = read_mask(sample.annotation, slide)
    elif sample.annotation is not None:
        annotations = read_annotations(sample.annotation, slide)
        require_on_tissue(plan.grid, annotations, slide.mpp)
        plan = plan.with_notes(*annotations.notes, *annotations.class_notes)

    counts: dict[str, np.ndarray] = {}
    for start in range(0, len(plan), _TILES_AT_ONCE):
        tiles = slice(start, start + _TILES_AT_ONCE)
        points = DenseGrid(plan.grid.select(tiles), side * POINTS_PER_SIDE, region)
        on_tissue = points.is_inside & points.sampled(tissue.mask, tissue.box)
        if mask is not None:
            marked = _from_mask(mask, points, _mask_classes(mask, sample, outside, label_map))
        elif annotations is not None:
            grid = _as_tiles(points, on_tissue)
            labels = label_tiles(grid, annotations, outside=outside, unnamed=sample.label)
            marked = _from_labels(labels, on_tissue, sample, label_map)
        else:
            marked = {str(sample.label): on_tissue}
        for name, is_marked in marked.items():
            by_cell = (is_marked & on_tissue).reshape(
                -1, side, POINTS_PER_SIDE, side, POINTS_PER_SIDE
            )
            if by_cell.any():
                counts.setdefault(name, np.zeros((len(plan), side, side), np.uint8))
                counts[name][tiles] = by_cell.sum(axis=(2, 4))
    return CellTruth(plan, counts)


def _mask_classes(
    mask: MaskImage, sample: Sample, outside: str | None, label_map: LabelMap
) -> dict[int, str | None]:
    """Return the class of each of a mask's values, or `None` for one that is left out."""
    classes = {value: label_map.apply(str(value)) for value in mask.values}
    unnamed = [value for value in mask.values if not label_map.names(str(value))]
    if 0 in unnamed:
        classes[0] = outside and label_map.apply(outside)
        unnamed.remove(0)
    if len(unnamed) == 1 and sample.label is not None:
        classes[unnamed[0]] = sample.label
    elif unnamed:
        raise WsikitError(
            f"The mask {mask.path} has the value {unnamed[0]}, which names no class. Name it with "
            f"{Option('map', f'{unnamed[0]}=NAME')}, or pass {Option('ignore', unnamed[0])}."
        )
    return classes


def _from_mask(mask: MaskImage, points: DenseGrid, classes: dict[int, str | None]) -> _Marked:
    values = points.sampled(mask.pixels, mask.box)
    marked: _Marked = {}
    for value, name in classes.items():
        if name is not None:
            marked[name] = marked.get(name, False) | (values == value)
    return marked


def _as_tiles(points: DenseGrid, wanted: np.ndarray) -> TileGrid:
    """Return a grid with a small tile around each of the wanted points."""
    size = points.cell_level0
    corners = points.centres_level0[wanted] - np.divide(size, 2)
    cells = np.zeros((len(corners), 2), np.int32)
    return ScatteredGrid(points.origin_level0, size, size, points.shape, cells, corners)


def _from_labels(
    labels: list[str | None], labelled: np.ndarray, sample: Sample, label_map: LabelMap
) -> _Marked:
    """Return the points of each mapped class, from a label for each point that is `labelled`."""
    by_point = np.array(labels, object)
    marked: _Marked = {}
    for label in filter(None, dict.fromkeys(labels)):
        # The row's own label has been through the map already.
        name = label if label == sample.label else label_map.apply(label)
        if name is not None:
            marked.setdefault(name, np.zeros_like(labelled))[labelled] |= by_point == label
    return marked
