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
    """Of a slide, or of several. Arrays have an entry for each class."""

    areas: np.ndarray
    """In mm², or in level-0 pixels where there is no resolution."""
    foci: np.ndarray
    largest_mm: np.ndarray
    """The longest straight line across any one focus. NaN where there is no resolution."""
    near: np.ndarray
    """(classes, classes): the area of the second that lies within the distance of the first."""

    @classmethod
    def joined(cls, slides: Sequence["Measures"]) -> "Measures":
        """Areas and counts add up, so that a patient's share is that of all their tissue."""
        areas, foci, largest, near = (
            np.array(it) for it in zip(*(vars(each).values() for each in slides), strict=True)
        )
        return cls(areas.sum(0), foci.sum(0), largest.max(0), near.sum(0))


def measure_map(
    table: TileTable, centres: Collection[int], distance_mm: float, min_focus_mm: float
) -> Measures:
    """Distances are measured from the classes `centres` only. A shorter focus is not counted."""
    source, grid, size = table.header.source, table.grid, len(table.classes)
    cells = CellMap(grid, source.region)
    mm_per_px = np.divide(source.mpp or (np.nan, np.nan), 1000)
    covered = cells.covered_px() * (mm_per_px.prod() if source.mpp else 1)
    top = np.where(covered > 0, cells.top_class(table.values), -1)

    def areas(within: np.ndarray) -> np.ndarray:
        return np.bincount(top[within], covered[within], size)

    foci, largest = np.zeros((2, size))
    for index in range(size):
        # Cells that meet at a corner are one focus, or a slanting strand would be many.
        numbers, foci[index] = ndimage.label(top == index, np.ones((3, 3)))
        if source.mpp:
            extents = _extents_mm(numbers, table, mm_per_px)
            extents = extents[extents >= min_focus_mm]
            foci[index], largest[index] = len(extents), extents.max(initial=0)
        else:
            foci[index], largest[index] = np.nan if min_focus_mm else foci[index], np.nan
    near, cell_mm = np.full((size, size), np.nan), mm_per_px * grid.stride_level0
    for index in centres if source.mpp else ():
        near[index] = areas(_within(top == index, cell_mm, distance_mm) & (top >= 0))
    return Measures(areas(top >= 0), foci, largest, near)


def _extents_mm(numbers: np.ndarray, table: TileTable, mm_per_px: np.ndarray) -> np.ndarray:
    """Each numbered focus's largest diameter, between the outer corners of its cells."""
    rows, cols = np.nonzero((numbers > 0) & ~ndimage.binary_erosion(numbers > 0))
    if not len(rows):
        return np.zeros(0)
    order, grid, region = np.argsort(numbers[rows, cols]), table.grid, table.header.source.region
    rows, cols = rows[order], cols[order]
    corners = (np.column_stack([cols, rows])[:, None] + _CORNERS) * grid.stride_level0
    points = (corners + grid.origin_level0).clip(region[:2], np.add(region[:2], region[2:]))
    owners = np.repeat(numbers[rows, cols] - 1, len(_CORNERS))
    hulls = shapely.convex_hull(
        shapely.linestrings(points.reshape(-1, 2) * mm_per_px, indices=owners)
    )
    return np.array([pdist(shapely.get_coordinates(hull)).max() for hull in hulls])


def _within(mask: np.ndarray, cell_mm: np.ndarray, distance_mm: float) -> np.ndarray:
    """The cells whose centre is within the distance of the mask's edge, and the mask's own."""
    if distance_mm < cell_mm.max() / 2:
        raise UsageError(
            f"The map's cells are {cell_mm.max():.3g} mm wide, which is too coarse for a distance "
            f"of {distance_mm:g} mm. Raise {Option('distance_mm')}, or classify with "
            f"{Option('overlap_px')}."
        )
    down, across = (
        (np.abs(np.arange(-reach, reach + 1)) - 0.5).clip(0) * step
        for step, side in zip(cell_mm[::-1], mask.shape, strict=True)
        for reach in [int(min(distance_mm / step + 1, side))]
    )
    disc = np.hypot(down[:, None], across) <= distance_mm * (1 + 1e-9)
    return signal.fftconvolve(mask * 1.0, disc * 1.0, "same") > 0.5
