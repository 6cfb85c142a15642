"""The plan of a slide of which there is only a feature file."""

import math
from typing import NamedTuple

import numpy as np

from wsikit.cohorts.features.files import Corners, FeatureFile
from wsikit.cohorts.samples import Sample
from wsikit.planning.plan import TilePlan
from wsikit.results.header import Coordinates, Source
from wsikit.slides import resolution
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileGrid, grid_from_corners, usual_step

_PICTURE_PX = 512
_TISSUE = 214, 200, 214
# STAMP's first releases counted in pixels of a 224 px tile that spans 256 µm.
_OLD_STAMP_PX = 224
_OLD_STAMP_UM = 256


class _Layout(NamedTuple):
    """Where a feature file's tiles lie, as far as it says."""

    grid: TileGrid
    coordinates: Coordinates
    mpp: float | None
    size_level0: tuple[int, int] | None


def plan_features(sample: Sample, file: FeatureFile, mpp: float | None) -> TilePlan:
    """Return a plan with no pixels to feed a network. Its thumbnail is the outline of its tiles."""
    corners = file.corners()
    if corners and file.kind.tool == "STAMP":
        corners = _in_um(corners)
    layout = None
    notes: list[str] = []
    if corners:
        layout, notes = _place(corners, sample, mpp)
    if layout is None:
        cells = np.zeros((file.tiles, 2), np.int32)
        layout = _Layout(TileGrid((0, 0), (1, 1), (1, 1), (1, 1), cells), "none", None, None)
    grid = layout.grid
    right, bottom = (grid.boxes_level0[:, :2] + grid.tile_level0).max(axis=0, initial=1)
    width, height = layout.size_level0 or (math.ceil(right), math.ceil(bottom))
    bounds = Box(0, 0, width, height)
    source = Source(
        name=sample.name,
        path=str(sample.path),
        fingerprint=fingerprint(sample.path),
        size_level0=(width, height),
        bounds=bounds,
        region=bounds,
        mpp=(layout.mpp, layout.mpp) if layout.mpp else None,
        from_features=True,
        coordinates=layout.coordinates,
    )
    drawn = grid.select([]) if layout.coordinates == "none" else grid
    plan = TilePlan(
        sample, source, grid, grid.tile_level0, (), thumbnail=_silhouette(drawn, bounds)
    )
    return plan.with_notes(*notes)


def _place(
    corners: Corners, sample: Sample, assumed_mpp: float | None
) -> tuple[_Layout | None, list[str]]:
    """Return the layout of tiles with these corners if they make one, and what was overruled."""
    stated = (corners.mpp, corners.mpp) if corners.mpp else None
    given = resolution.from_user(assumed_mpp) if assumed_mpp else None
    used = resolution.choose(stated, assumed_mpp)
    if sample.mpp:
        given = used = resolution.from_user(sample.mpp)
    notes = list(resolution.conflict_notes(stated, given, used))
    mpp = used[0] if used else None

    coordinates: Coordinates = "level0"
    xy = corners.xy
    side = corners.side
    if corners.is_in_um:
        if not mpp:
            coordinates = "um"
            mpp = 1.0
        xy = xy / mpp
        side = side and side / mpp
    size = corners.size_level0
    if size and (xy >= size).any():
        size = None
        notes.append("Tiles lie beyond the slide's size in the feature file, which was ignored.")
    grid = grid_from_corners(xy, side)
    if grid is None:
        return None, notes
    return _Layout(grid, coordinates, mpp, size), notes


def _in_um(corners: Corners) -> Corners | None:
    """Return STAMP's corners in µm, or `None` if nothing tells their unit."""
    if corners.is_in_um:
        return corners
    if round(usual_step(corners.xy) or 0) != _OLD_STAMP_PX:
        return None
    xy_um = corners.xy * _OLD_STAMP_UM / _OLD_STAMP_PX
    return corners._replace(xy=xy_um, side=_OLD_STAMP_UM, is_in_um=True)


def _silhouette(grid: TileGrid, bounds: Box) -> np.ndarray:
    """Return a picture of the tiles in one colour on white."""
    size = bounds.fitted(_PICTURE_PX) if max(bounds[2:]) > _PICTURE_PX else bounds[2:]
    picture = np.full((int(size[1]), int(size[0]), 3), 255, np.uint8)
    boxes = grid.boxes_level0 * np.tile(np.divide(size, bounds[2:]), 2)
    starts = np.floor(boxes[:, :2])
    ends = np.ceil(boxes[:, :2] + boxes[:, 2:])
    for left, top, right, bottom in np.hstack([starts, ends]).clip(0).astype(int).tolist():
        picture[top:bottom, left:right] = _TISSUE
    return picture
