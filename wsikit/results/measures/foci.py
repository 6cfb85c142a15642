"""Number the foci of a map, and measure their lengths.

A focus is a patch of one class. The map is cut to the tissue and has gaps, which would split a
focus at every crack and leave crumbs round its edge, so both are undone before foci are counted.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from wsikit.results.maps.field import SURE
from wsikit.results.maps.tissue_map import NO_CLASS, Gap, TissueMap

_CRACK_MM = 0.1
"""A focus goes on across open glass of this width. Pieces of tissue lie further apart."""
_LUMEN_MM = 0.5
"""The same for glass that tissue encloses, and for tissue that was not examined."""
_SPECK_MM2 = 0.01
_ASSUMED_MPP = 0.5
# With this many directions, a length is at most 0.04% short.
_DIRECTIONS = 60
# Pixels that meet at a corner touch, or a slanting strand would be many foci.
_TOUCHING = np.ones((3, 3), bool)


class NumberedFoci(NamedTuple):
    """The foci of all the classes of tissue."""

    numbers: np.ndarray
    """int32 like the map: the focus that each pixel belongs to, counted from 1, or 0."""
    labels: np.ndarray
    """The index of the class of each number."""


def on_tissue_classes(tissue_map: TissueMap) -> np.ndarray:
    """Return bool (rows, cols): where the map has a class, other than one of glass."""
    is_tissue = [name not in tissue_map.non_tissue_classes for name in tissue_map.classes]
    return np.array([*is_tissue, False])[tissue_map.labels]


def number_foci(tissue_map: TissueMap) -> NumberedFoci:
    """Return the foci of a map. One with no resolution is taken to be of a scan at 0.5 µm/px."""
    labels = tissue_map.labels
    mpp = tissue_map.mpp or _ASSUMED_MPP
    pixel_mm = np.multiply(tissue_map.raster.pixel_level0, mpp) / 1000
    has_class = on_tissue_classes(tissue_map)
    numbers = np.zeros(labels.shape, np.int32)
    focus_labels = [NO_CLASS]
    if not has_class.any():
        return NumberedFoci(numbers, np.array(focus_labels))

    bridged = _bridged(tissue_map, has_class, pixel_mm)
    is_on_cut = has_class & ndimage.binary_dilation(~has_class)
    for label in np.flatnonzero(np.bincount(labels[has_class])).tolist():
        patches, count = ndimage.label(bridged == label, _TOUCHING)
        pixels = np.nonzero(labels == label)
        patch_of_pixel = patches[pixels]
        areas_mm2 = np.bincount(patch_of_pixel, minlength=count + 1) * pixel_mm.prod()
        is_crumb = _patches_with(is_on_cut[pixels], patch_of_pixel, count)
        is_crumb &= areas_mm2 < _SPECK_MM2
        is_focus = (areas_mm2 > 0) & ~is_crumb
        if is_crumb.any():
            stands = _stands_alone(tissue_map, label, pixels, is_focus[patch_of_pixel])
            is_focus |= _patches_with(stands, patch_of_pixel, count)
        new_numbers = np.where(is_focus, len(focus_labels) - 1 + is_focus.cumsum(), 0)
        numbers[pixels] = new_numbers[patch_of_pixel]
        focus_labels += [label] * int(is_focus.sum())
    return NumberedFoci(numbers, np.array(focus_labels))


def focus_lengths(numbers: np.ndarray, pixel_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers that occur, and the longest straight line across each one's pixels.

    `pixel_size` is a pixel's width and height, in the unit of the lengths.
    """
    # The two ends of each run of pixels in a row are all that can lie outermost.
    is_end = np.ones(numbers.shape, bool)
    inner = numbers[:, 1:-1]
    is_end[:, 1:-1] = (inner != numbers[:, :-2]) | (inner != numbers[:, 2:])
    rows, cols = np.nonzero(is_end & (numbers > 0))
    by_focus = np.argsort(numbers[rows, cols])
    rows = rows[by_focus]
    cols = cols[by_focus]
    present, starts = np.unique(numbers[rows, cols], return_index=True)
    lengths = np.zeros(len(present))
    if not len(present):
        return present, lengths
    for angle in np.linspace(0, np.pi, _DIRECTIONS, endpoint=False):
        across, down = pixel_size * (np.cos(angle), np.sin(angle))
        along = cols * across + rows * down
        between_centres = np.maximum.reduceat(along, starts) - np.minimum.reduceat(along, starts)
        lengths = np.maximum(lengths, between_centres + abs(across) + abs(down))
    return present, lengths


def _bridged(tissue_map: TissueMap, has_class: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """Return the labels, with each class grown halfway over the gaps that a focus may cross."""
    labels = np.where(has_class, tissue_map.labels, NO_CLASS)
    if has_class.all():
        return labels
    is_tissue = has_class | (tissue_map.gaps != Gap.NONE)
    spaces, count = ndimage.label(~is_tissue)
    is_open = np.zeros(count + 1, bool)
    is_open[spaces[[0, -1]]] = True
    is_open[spaces[:, [0, -1]]] = True
    is_open[0] = False
    reach_mm = np.where(is_open, _CRACK_MM / 2, _LUMEN_MM / 2).astype(np.float32)[spaces]

    width_mm, height_mm = pixel_mm
    distance_mm, nearest = ndimage.distance_transform_edt(
        ~has_class, (height_mm, width_mm), return_indices=True
    )
    # A distance runs to a pixel's centre, which is half a pixel beyond its edge.
    is_bridge = ~has_class & (distance_mm <= reach_mm + pixel_mm.max() / 2)
    labels[is_bridge] = labels[nearest[0][is_bridge], nearest[1][is_bridge]]
    return labels


def _patches_with(is_marked: np.ndarray, patch_of_pixel: np.ndarray, count: int) -> np.ndarray:
    """Return bool (count + 1,): the patches that hold any marked pixel."""
    return np.bincount(patch_of_pixel[is_marked], minlength=count + 1) > 0


def _stands_alone(
    tissue_map: TissueMap, label: int, pixels: tuple[np.ndarray, ...], is_in_focus: np.ndarray
) -> np.ndarray:
    """Mark those of a class's pixels that would make a focus of even a crumb of tissue.

    The user marked them, or else the model is sure of them, and before the cut to the tissue they
    were no part of a larger focus.
    """
    rows, cols = pixels
    stands = np.zeros(len(rows), bool)
    field = tissue_map.field
    if label < len(field.planes):
        raster = tissue_map.raster
        plane = field.planes[label]
        cell_cols = _cells(raster.xs_level0, field.origin_level0[0], field.cell_level0[0])
        cell_rows = _cells(raster.ys_level0, field.origin_level0[1], field.cell_level0[1])
        cells = (
            cell_rows.clip(0, plane.shape[0] - 1)[rows],
            cell_cols.clip(0, plane.shape[1] - 1)[cols],
        )
        uncut, count = ndimage.label((plane > 0) & (plane == field.planes.max(axis=0)), _TOUCHING)
        holds_focus = _patches_with(is_in_focus, uncut[cells], count)
        stands = (plane[cells] >= SURE - 1e-6) & ~holds_focus[uncut[cells]]
    if tissue_map.edited is not None:
        stands |= tissue_map.edited[pixels]
    return stands


def _cells(places_level0: np.ndarray, origin_level0: float, cell_level0: float) -> np.ndarray:
    return ((places_level0 - origin_level0) // cell_level0).astype(np.int32)
