"""Trace the pieces of a mask as smooth, valid polygons that keep their areas.

Marching squares puts a point between each pixel of a piece and each neighbour outside it. A point
is then only slid along the line between those two centres, and never onto one. So no outline can
cross itself or another, and each still encloses just the centres of its own pixels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import contourpy
import numpy as np
import shapely

from wsikit.results.maps.raster import Raster
from wsikit.slides.geometry import Box

# Lengths are in the mask's pixels.
_LONGEST_SLIDE = 0.35
_TOLERANCE = 0.1
"""How far a thinned outline may stray. The slides leave more than twice this between any two."""
_THINNED_FROM_POINTS = 200
"""Thinning takes a little area, which only a long outline can spare."""
_SMOOTHING_ROUNDS = 8
_AREA_ROUNDS = 4


class Pieces(NamedTuple):
    """The pieces of a mask. Pixels that touch only at a corner are in different pieces."""

    shapes: np.ndarray
    """(pieces,) polygons with their holes, in level-0 pixels."""
    pixel_counts: np.ndarray
    """(pieces,): exactly how many of the mask's pixels each has."""


@dataclass(frozen=True)
class _Rings:
    """Closed rings whose points lie one after another in an array, with none repeated."""

    sizes: np.ndarray
    starts: np.ndarray
    before: np.ndarray
    """The index of each point's predecessor on its ring."""
    after: np.ndarray

    @classmethod
    def of(cls, sizes: np.ndarray) -> "_Rings":
        ends = np.cumsum(sizes)
        starts = ends - sizes
        before = np.arange(ends[-1]) - 1
        after = np.arange(ends[-1]) + 1
        before[starts] = ends - 1
        after[ends - 1] = starts
        return cls(sizes, starts, before, after)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def area_slopes(self, points: np.ndarray) -> np.ndarray:
        """Return (points, 2): how fast a ring's signed area grows as each point moves."""
        chords = points[self.after] - points[self.before]
        return chords[:, ::-1] * (0.5, -0.5)

    def signed_areas(self, points: np.ndarray) -> np.ndarray:
        """Return each ring's area, which is negative for a hole."""
        return self.sums(points[:, 0] * self.area_slopes(points)[:, 0])


def trace_pieces(mask: np.ndarray, box: Box) -> Pieces:
    """Return the pieces of a bool (rows, cols) mask that spans `box`.

    The time grows in step with the number of pixels.
    """
    if not mask.any():
        return Pieces(np.empty(0, object), np.empty(0, int))
    midpoints, rings, first_rings = _march(mask)
    # A ring of midpoints cuts an eighth of a pixel off each corner, and turns through four.
    cut_areas = rings.signed_areas(midpoints)
    pixel_counts = np.round(cut_areas + np.sign(cut_areas) / 2)
    points = _slid(midpoints, rings, pixel_counts, mask.shape)

    ring_of_point = np.repeat(np.arange(len(rings.sizes)), rings.sizes)
    outlines = shapely.linearrings(points, indices=ring_of_point)
    is_long = rings.sizes >= _THINNED_FROM_POINTS
    outlines[is_long] = shapely.simplify(outlines[is_long], _TOLERANCE, preserve_topology=False)
    piece_of_ring = np.repeat(np.arange(len(first_rings) - 1), np.diff(first_rings))
    pixel_level0 = Raster(box, mask.shape).pixel_level0
    shapes = shapely.transform(
        shapely.polygons(outlines, indices=piece_of_ring), lambda xy: box[:2] + xy * pixel_level0
    )
    return Pieces(shapes, np.add.reduceat(pixel_counts, first_rings[:-1]).astype(int))


def _march(mask: np.ndarray) -> tuple[np.ndarray, _Rings, np.ndarray]:
    """Return the midpoints (x, y) of a mask's pixel edges, their rings, and each piece's first.

    A piece's outer ring is followed by its holes, and the last index is the number of rings.
    """
    rows = np.flatnonzero(mask.any(axis=1))
    cols = np.flatnonzero(mask.any(axis=0))
    framed = np.pad(mask[rows[0] : rows[-1] + 1, cols[0] : cols[-1] + 1], 1)
    generator = contourpy.contour_generator(z=framed, fill_type="ChunkCombinedOffsetOffset")
    [closed], [ring_offsets], [first_rings] = generator.filled(0.5, 2)  # type: ignore[misc]
    ring_offsets = np.asarray(ring_offsets, int)
    points = np.delete(np.asarray(closed), ring_offsets[1:] - 1, axis=0)
    points += cols[0] - 0.5, rows[0] - 0.5
    return points, _Rings.of(np.diff(ring_offsets) - 1), np.asarray(first_rings, int)


def _slid(
    midpoints: np.ndarray, rings: _Rings, areas: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the points slid so that the rings are smooth, and have these signed areas."""
    # A point is on a whole coordinate along the axis that it may slide on. The mask's edge holds.
    is_free = (midpoints % 1 == 0) & (midpoints > 0) & (midpoints < shape[::-1])
    lowest = midpoints - _LONGEST_SLIDE * is_free
    highest = midpoints + _LONGEST_SLIDE * is_free
    points = midpoints
    for _ in range(_SMOOTHING_ROUNDS):
        mean = (points[rings.before] + points + points[rings.after]) / 3
        points = mean.clip(lowest, highest)
    for _ in range(_AREA_ROUNDS):
        missing = areas - rings.signed_areas(points)
        slopes = rings.area_slopes(points)
        directions = np.sign(slopes) * np.repeat(np.sign(missing), rings.sizes)[:, None]
        directions *= np.where(directions > 0, points < highest, points > lowest)
        gains = rings.sums(np.abs(slopes * directions).sum(axis=1))
        steps = np.divide(np.abs(missing), gains, out=np.zeros_like(gains), where=gains > 0)
        points = (points + directions * np.repeat(steps, rings.sizes)[:, None]).clip(
            lowest, highest
        )
    return points
