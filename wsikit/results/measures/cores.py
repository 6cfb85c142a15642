"""Find and name the cores of a tissue microarray on its map, missing ones included."""

import math
import string
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage, signal
from skimage.feature import peak_local_max

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.results.maps.raster import Raster
from wsikit.results.maps.tissue_map import NO_CLASS, Gap, TissueMap
from wsikit.results.measures.lattice import Lattice, fit_lattice
from wsikit.slides.geometry import Box

_PIXEL_MM = 0.02
"""Cores are looked for on pixels of about this size."""
_DIAMETERS_MM = 0.3, 6.0
_LEAST_CORES = 6
_MOST_CORES = 3000
_ROUND = 0.7
"""The least overlap of a round piece with a disc of its area, over their union."""
_RIM_RADII = 1.1, 1.3
"""The ring round a core that should be glass."""
_LEAST_DISC_SCORE = 0.5
_LEAST_SPACING_RADII = 1.6
_REACH_RADII = 1.25, 1.5
"""A core's tissue lies within half the pitch of its centre, but within these limits."""
# Shares of a whole core's area.
_LEAST_PRESENT = 0.05
_LEAST_TO_WIDEN_GRID = 0.2
_LEAST_WHOLE = 0.5
# Of an array's round pieces, and of its tissue, these shares lie on its grid.
_LEAST_ON_GRID = 0.75
_LEAST_IN_CORES = 0.6
# Orientation cores fill at most so much of an outer line, or more if an empty line sets it apart.
_MOST_MARKS = 2
_MARKS_SHARE = 1 / 4
_MARKS_SHARE_SET_APART = 1 / 3


class CoreState(StrEnum):
    WHOLE = "whole"
    BROKEN = "broken"
    MISSING = "missing"
    OFF_GRID = "off grid"


class Core(NamedTuple):
    """A place of an array, or a core outside its grid. Coordinates are level-0 pixels."""

    name: str
    state: CoreState
    centre: tuple[float, float]
    shape: shapely.Geometry
    """Holds the core's tissue, and none of its neighbours'."""


class _Tissue(NamedTuple):
    """A coarse mask, whose points are in mm from its corner."""

    mask: np.ndarray
    pixel_mm: float

    def area_in(self, shape: shapely.Geometry) -> float:
        rows, cols = self.mask.shape
        raster = Raster(Box(0, 0, cols * self.pixel_mm, rows * self.pixel_mm), (rows, cols))
        place, inside = raster.cover(shape)
        return np.count_nonzero(self.mask[place] & inside) * self.pixel_mm**2


def find_cores(tissue_map: TissueMap, slide: str) -> list[Core]:
    """Return the places of an array row by row, and then any cores that lie outside its grid.

    Rows have letters and columns numbers, from the top left of the scan. `slide` is for errors.
    """
    if tissue_map.mpp is None:
        raise WsikitError(
            f"{slide} has no resolution, so its cores cannot be told from specks. Classify it "
            f"with {Option('mpp')}."
        )
    tissue, radius_mm = _solid_tissue(tissue_map)
    centres = _whole_cores(tissue, radius_mm) if radius_mm else np.empty((0, 2))
    if not _LEAST_CORES <= len(centres) <= _MOST_CORES:
        raise _no_array(slide, f"it has fewer than {_LEAST_CORES} round pieces of one size")
    lattice = fit_lattice(centres)
    if lattice is None or len(lattice.points) < _LEAST_ON_GRID * len(centres):
        raise _no_array(slide, "its round pieces form no rows and columns")

    places, outside = _places(lattice, tissue, radius_mm)
    points = np.array([*map(lattice.point_at, places), *outside, *lattice.strays])
    shapes = _territories(points, radius_mm, lattice.pitch)
    areas = np.array([tissue.area_in(shape) for shape in shapes])
    if areas.sum() < _LEAST_IN_CORES * tissue.mask.sum() * tissue.pixel_mm**2:
        raise _no_array(slide, "much of its tissue lies outside the round pieces")

    names = [f"{_letters(row)}{col + 1}" for col, row in (places - places.min(axis=0)).tolist()]
    states = [_state(area / (math.pi * radius_mm**2)) for area in areas[: len(places)]]
    for number in range(1, len(points) - len(places) + 1):
        names.append(f"extra {number}")
        states.append(CoreState.OFF_GRID)

    def to_level0(points_mm: np.ndarray) -> np.ndarray:
        return points_mm * 1000 / tissue_map.mpp + tissue_map.box[:2]

    centres_level0 = map(tuple, to_level0(points).tolist())
    return list(map(Core, names, states, centres_level0, shapely.transform(shapes, to_level0)))


def _no_array(slide: str, reason: str) -> WsikitError:
    return WsikitError(
        f"{slide} does not look like a tissue microarray: {reason}. Outline what you want to "
        f"measure, and give the outlines as {Option('region')}."
    )


def _solid_tissue(tissue_map: TissueMap) -> tuple[_Tissue, float]:
    """Return the tissue with the holes in its cores filled, and a core's radius in mm, or 0."""
    assert tissue_map.mpp is not None
    is_hidden = (tissue_map.gaps != Gap.NONE) & (tissue_map.gaps != Gap.INK)
    fine = (tissue_map.labels != NO_CLASS) | is_hidden
    width_mm, height_mm = np.multiply(tissue_map.raster.pixel_level0, tissue_map.mpp) / 1000
    pixel_mm = max(_PIXEL_MM, width_mm, height_mm)
    rows = np.arange(pixel_mm / 2, fine.shape[0] * height_mm, pixel_mm) // height_mm
    cols = np.arange(pixel_mm / 2, fine.shape[1] * width_mm, pixel_mm) // width_mm
    mask = fine[rows.astype(int)][:, cols.astype(int)]
    if not mask.any():
        return _Tissue(mask, pixel_mm), 0
    mask |= ndimage.binary_closing(mask)

    # Holes are filled piece by piece, since a ring of cores that touch encloses glass.
    pieces, _ = ndimage.label(mask)
    round_pieces = []
    for number, place in enumerate(ndimage.find_objects(pieces), start=1):
        diameter_mm = max(span.stop - span.start for span in place) * pixel_mm
        if not _DIAMETERS_MM[0] <= diameter_mm <= _DIAMETERS_MM[1]:
            continue
        filled = ndimage.binary_fill_holes(pieces[place] == number)
        if _is_round(filled):
            round_pieces.append((math.sqrt(filled.sum() / math.pi) * pixel_mm, place, filled))
    if not round_pieces:
        return _Tissue(mask, pixel_mm), 0
    radii = np.array([radius for radius, _, _ in round_pieces])
    # Weighting by size keeps much small debris from setting the radius.
    usual_mm = float(np.quantile(radii, 0.5, weights=radii, method="inverted_cdf"))
    for radius, place, filled in round_pieces:
        if radius <= _REACH_RADII[1] * usual_mm:
            mask[place] |= filled
    return _Tissue(mask, pixel_mm), usual_mm


def _is_round(piece: np.ndarray) -> bool:
    pixels = np.argwhere(piece)
    off_centre = np.linalg.norm(pixels - pixels.mean(axis=0), axis=1)
    shared = np.count_nonzero(off_centre <= math.sqrt(len(pixels) / math.pi))
    return bool(shared / (2 * len(pixels) - shared) >= _ROUND)


def _whole_cores(tissue: _Tissue, radius_mm: float) -> np.ndarray:
    """Return the (N, 2) centres in mm of discs of tissue that glass surrounds, or nearly so."""
    radius_px = radius_mm / tissue.pixel_mm
    reach = math.ceil(_RIM_RADII[1] * radius_px)
    offsets = np.arange(-reach, reach + 1) / radius_px
    off_centre = np.hypot(offsets, offsets[:, None])
    # A dome peaks in the middle of a core of any size, where a flat disc would have a plateau.
    dome = np.where(off_centre <= 1, 1 - off_centre**2 / 2, 0)
    rim = (off_centre > _RIM_RADII[0]) & (off_centre <= _RIM_RADII[1])
    kernel = dome / dome.sum() - rim / rim.sum()
    scores = signal.oaconvolve(tissue.mask.astype(float), kernel, "same")
    peaks = peak_local_max(scores, threshold_abs=_LEAST_DISC_SCORE, exclude_border=False)
    # Peaks come best first, and each rules out the weaker ones on its core.
    centres = []
    while len(peaks):
        centres.append(peaks[0])
        is_apart = np.linalg.norm(peaks - peaks[0], axis=1) >= _LEAST_SPACING_RADII * radius_px
        peaks = peaks[is_apart]
    return (np.reshape(centres, (-1, 2))[:, ::-1] + 0.5) * tissue.pixel_mm


def _places(
    lattice: Lattice, tissue: _Tissue, radius_mm: float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the grid's (column, row) pairs row by row, and the points of orientation cores."""
    whole = set(map(tuple, lattice.places.tolist()))
    held = []
    for place in _box_of(lattice.places, margin=1):
        disc = shapely.Point(lattice.point_at(place)).buffer(radius_mm)
        for stray in lattice.strays:
            disc -= shapely.Point(stray).buffer(_REACH_RADII[0] * radius_mm)
        fill = tissue.area_in(disc) / (math.pi * radius_mm**2)
        if tuple(place) in whole or fill >= _LEAST_TO_WIDEN_GRID:
            held.append(place)
    kept = np.array(held)
    outside = []
    is_apart = _apart_from_grid(kept)
    while is_apart.any():
        outside += [lattice.point_at(place) for place in kept[is_apart] if tuple(place) in whole]
        kept = kept[~is_apart]
        is_apart = _apart_from_grid(kept)
    return _box_of(kept, margin=0), outside


def _apart_from_grid(places: np.ndarray) -> np.ndarray:
    """Mark the places of one outer line, if it holds only cores that mark the orientation.

    Such a line has one core or two side by side, and is otherwise too empty to be the grid's own.
    """
    for along, across in (places.T, places.T[::-1]):
        lines = np.unique(along)
        if len(lines) < 3:
            continue
        for outer, inner in ((0, 1), (-1, -2)):
            is_set_apart = abs(lines[outer] - lines[inner]) > 1
            most_share = _MARKS_SHARE_SET_APART if is_set_apart else _MARKS_SHARE
            is_outer = along == lines[outer]
            filled = np.ptp(across[is_outer]) + 1
            if filled <= min(_MOST_MARKS, most_share * (np.ptp(across) + 1)):
                return is_outer
    return np.zeros(len(places), bool)


def _box_of(places: np.ndarray, margin: int) -> np.ndarray:
    """Return every (column, row) in the rectangle round some places, row by row."""
    left, top = places.min(axis=0) - margin
    right, bottom = places.max(axis=0) + margin
    rows, cols = np.mgrid[top : bottom + 1, left : right + 1]
    return np.column_stack([cols.ravel(), rows.ravel()])


def _territories(points: np.ndarray, radius_mm: float, pitch_mm: float) -> np.ndarray:
    """Return a disc round each point, cut where another point is nearer."""
    reach_mm = np.clip(pitch_mm / 2, *np.multiply(_REACH_RADII, radius_mm))
    discs = shapely.buffer(shapely.points(points), reach_mm, quad_segs=16)
    cells = shapely.voronoi_polygons(shapely.multipoints(points), ordered=True)
    return shapely.intersection(discs, shapely.get_parts(cells))


def _state(fill: float) -> CoreState:
    if fill < _LEAST_PRESENT:
        return CoreState.MISSING
    return CoreState.BROKEN if fill < _LEAST_WHOLE else CoreState.WHOLE


def _letters(row: int) -> str:
    """Return A for row 0, and after Z go on with AA, as a spreadsheet does."""
    rounds, letter = divmod(row, len(string.ascii_uppercase))
    return (_letters(rounds - 1) if rounds else "") + string.ascii_uppercase[letter]
