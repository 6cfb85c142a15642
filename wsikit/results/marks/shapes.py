"""From what a user draws on a result to its corrections, and from those to the map's marks."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import ArrayLike

from wsikit.errors import UsageError
from wsikit.results.maps.tissue_map import NO_CLASS, Gap, Mark
from wsikit.results.marks.records import Correction, Review
from wsikit.results.table import TileTable
from wsikit.tiling.annotation_files.outlines import polygon, vertices
from wsikit.tiling.annotations import MIN_COVERAGE, box_polygons, coverage
from wsikit.tiling.grid import TileGrid

_SIZE_TOLERANCE = 0.001


def stroke_correction(
    table: TileTable,
    points_level0: ArrayLike,
    radius_level0: float,
    label: str | None,
    excludes: bool = False,
) -> Correction:
    """Return the correction that a brush makes along a path (points, 2)."""
    stroke = _points_to_store(points_level0)
    drawn = Correction(
        label=label, excludes=excludes, exact=True, tiles=[], stroke=stroke, radius=radius_level0
    )
    return _with_tiles(drawn, table)


def outline_correction(
    table: TileTable, outline_level0: ArrayLike, label: str | None, excludes: bool = False
) -> Correction:
    """Return the correction of all that lies inside an outline (vertices, 2)."""
    outline = _points_to_store(outline_level0)
    drawn = Correction(label=label, excludes=excludes, exact=True, tiles=[], outline=outline)
    return _with_tiles(drawn, table)


def own_corrections(review: Review, grid: TileGrid) -> list[Correction]:
    """Return the corrections that stand in a result's file, less any that teaching left there.

    Release 0.2.0 copied all of a slide's examples into that file, with their colours, when its map
    was corrected. Those that were painted for another model are known by the size of their tiles.
    """

    def is_example(correction: Correction) -> bool:
        if not review.colours or correction.exact or correction.predicted or not correction.tiles:
            return False
        return not np.allclose(correction.tiles[0][2:], grid.tile_level0, _SIZE_TOLERANCE)

    return [correction for correction in review.standing if not is_example(correction)]


def marks_of(corrections: Sequence[Correction]) -> tuple[Mark, ...]:
    """Return the marks that corrections make on a map."""
    return tuple(
        Mark(shape_of(correction), correction.label, correction.excludes)
        for correction in corrections
    )


def shape_of(correction: Correction) -> shapely.Geometry:
    """Return what a correction covers: its stroke or outline if it is exact, or else its tiles."""
    if not correction.exact:
        return shapely.union_all(box_polygons(np.reshape(correction.tiles, (-1, 4))))
    if not correction.stroke:
        return polygon(correction.outline, correction.holes or ())
    has_moved = len(set(correction.stroke)) > 1
    if has_moved:
        return shapely.LineString(correction.stroke).buffer(correction.radius or 0)
    return shapely.Point(correction.stroke[0]).buffer(correction.radius or 0)


def checked_points(points_level0: ArrayLike) -> np.ndarray:
    """Return a user's points as (points, 2), to a tenth of a pixel."""
    try:
        return vertices(np.atleast_2d(points_level0)).round(1)
    except (ValueError, IndexError, TypeError):
        raise UsageError("Give points as (x, y) pairs of numbers, in level-0 pixels.") from None


def _with_tiles(drawn: Correction, table: TileTable) -> Correction:
    """Return a correction with the tiles that it covers by half, which are what trains a model."""
    shape = shape_of(drawn)
    boxes = table.boxes_level0[table.readable]
    filled = boxes[coverage(shape, boxes) >= MIN_COVERAGE] if shape.area else boxes[:0]
    if not len(filled):
        _require_tissue(shape, table)
    return Correction(**dict(drawn) | {"tiles": filled.tolist()})


def _require_tissue(shape: shapely.Geometry, table: TileTable) -> None:
    """Refuse a shape that fills no tile, unless it changes the map."""
    if not table.kind.gives_probabilities:
        raise UsageError("That covers no tile by half or more, so nothing was marked.")
    tissue_map = table.map
    place, inside = tissue_map.raster.cover(shape)
    is_tissue = (tissue_map.labels[place] != NO_CLASS) | (tissue_map.gaps[place] != Gap.NONE)
    if not (inside & is_tissue).any():
        raise UsageError(
            "That covers no tile and no tissue on the map, so nothing was marked. Glass takes no "
            "class, and a mark must be wider than a pixel of the map."
        )


def _points_to_store(points_level0: ArrayLike) -> list[tuple[float, float]]:
    points = checked_points(points_level0)
    if not len(points):
        raise UsageError("A mark needs at least one point.")
    return [(x, y) for x, y in points.tolist()]
