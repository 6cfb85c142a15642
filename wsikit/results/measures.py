"""Sizes and distances on a map of classes: areas, foci, and what lies near what.

Each cell of the map has its most probable class, as in the overlay and in summary.csv.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage, signal
from scipy.spatial.distance import pdist

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.results.maps.cells import CellMap
from wsikit.results.table import TileTable

_CORNERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


@dataclass(frozen=True)
class Measures:
    """The sizes on the map of a slide, or of several. Arrays have an entry for each class."""

    areas: np.ndarray
    """Each class's area in mm², or in level-0 pixels where there is no resolution."""
    foci: np.ndarray
    largest_mm: np.ndarray
    """The longest straight line across any one focus. NaN where there is no resolution."""
    near: np.ndarray
    """(classes, classes): the area of the second that lies within the distance of the first."""

    @classmethod
    def joined(cls, slides: Sequence["Measures"]) -> "Measures":
        """Return several slides' measures as one, so that a share is that of all their tissue."""
        return cls(
            areas=np.sum([slide.areas for slide in slides], axis=0),
            foci=np.sum([slide.foci for slide in slides], axis=0),
            largest_mm=np.max([slide.largest_mm for slide in slides], axis=0),
            near=np.sum([slide.near for slide in slides], axis=0),
        )

    @classmethod
    def unknown(cls, classes: int) -> "Measures":
        """Return measures that are all NaN."""
        by_class = np.full(classes, np.nan)
        return cls(by_class, by_class, by_class, np.full((classes, classes), np.nan))


def measure_map(
    table: TileTable, centres: Collection[int], distance_mm: float, min_focus_mm: float
) -> Measures:
    """Return a table's measures.

    Distances are measured from the classes `centres` only. A focus that is shorter than
    `min_focus_mm` is not counted.
    """
    source = table.header.source
    classes = len(table.classes)
    cells = CellMap(table.grid, source.region)
    mm_per_px = np.divide(source.mpp or (np.nan, np.nan), 1000)
    cell_areas = cells.covered_px() * (mm_per_px.prod() if source.mpp else 1)
    top = np.where(cell_areas > 0, cells.top_class(table.values), -1)
    is_mapped = top >= 0

    def class_areas(within: np.ndarray) -> np.ndarray:
        return np.bincount(top[within], cell_areas[within], classes)

    foci = np.full(classes, np.nan)
    largest_mm = np.full(classes, np.nan)
    for index in range(classes):
        # Cells that meet at a corner are one focus, or a slanting strand would be many.
        numbers, count = ndimage.label(top == index, np.ones((3, 3)))
        if source.mpp:
            extents = _extents_mm(numbers, table, mm_per_px)
            extents = extents[extents >= min_focus_mm]
            foci[index] = len(extents)
            largest_mm[index] = extents.max(initial=0)
        elif not min_focus_mm:
            foci[index] = count
    near = np.full((classes, classes), np.nan)
    if source.mpp:
        cell_mm = mm_per_px * table.grid.stride_level0
        for index in centres:
            near[index] = class_areas(_within(top == index, cell_mm, distance_mm) & is_mapped)
    return Measures(class_areas(is_mapped), foci, largest_mm, near)


def _extents_mm(numbers: np.ndarray, table: TileTable, mm_per_px: np.ndarray) -> np.ndarray:
    """Return each numbered focus's largest diameter, between the outer corners of its cells."""
    is_edge = (numbers > 0) & ~ndimage.binary_erosion(numbers > 0)
    rows, cols = np.nonzero(is_edge)
    if not len(rows):
        return np.zeros(0)
    grid = table.grid
    region = table.header.source.region
    by_focus = np.argsort(numbers[rows, cols])
    rows = rows[by_focus]
    cols = cols[by_focus]
    corners = (np.column_stack([cols, rows])[:, None] + _CORNERS) * grid.stride_level0
    points = (corners + grid.origin_level0).clip(region[:2], np.add(region[:2], region[2:]))
    focus_of_point = np.repeat(numbers[rows, cols] - 1, len(_CORNERS))
    lines = shapely.linestrings(points.reshape(-1, 2) * mm_per_px, indices=focus_of_point)
    hulls = shapely.convex_hull(lines)
    return np.array([pdist(shapely.get_coordinates(hull)).max() for hull in hulls])


def _within(mask: np.ndarray, cell_mm: np.ndarray, distance_mm: float) -> np.ndarray:
    """Return the cells whose centre is within the distance of the mask's edge, and its own."""
    if distance_mm < cell_mm.max() / 2:
        raise UsageError(
            f"The map's cells are {cell_mm.max():.3g} mm wide, which is too coarse for a distance "
            f"of {distance_mm:g} mm. Raise {Option('distance_mm')}, or classify with "
            f"{Option('overlap_px')}."
        )
    down = _gaps_mm(cell_mm[1], distance_mm, mask.shape[0])
    across = _gaps_mm(cell_mm[0], distance_mm, mask.shape[1])
    disc = np.hypot(down[:, None], across) <= distance_mm * (1 + 1e-9)
    return signal.fftconvolve(mask.astype(float), disc.astype(float), "same") > 0.5


def _gaps_mm(step_mm: float, distance_mm: float, cells: int) -> np.ndarray:
    """Return the gap from a cell's edge to each centre within reach along one axis, either way."""
    reach = int(min(distance_mm / step_mm + 1, cells))
    steps = np.abs(np.arange(-reach, reach + 1))
    return (steps - 0.5).clip(0) * step_mm
