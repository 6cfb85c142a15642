"""The plan of a slide of which there is only a feature file."""

import math

import numpy as np

from wsikit.cohorts.feature_files import Corners, FeatureFile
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
_OLD_STAMP_PX, _OLD_STAMP_UM = 224, 256


def plan_features(sample: Sample, file: FeatureFile, mpp: float | None) -> TilePlan:
    """It has no pixels to feed a network, and its thumbnail is the outline of its tiles."""
    grid: TileGrid | None = None
    coordinates: Coordinates = "level0"
    size = None
    notes: list[str] = []
    corners = file.corners()
    if corners and file.kind.tool == "STAMP":
        corners = _in_um(corners)
    if corners:
        xy, side, size = corners.xy, corners.side, corners.size_level0
        stated = (corners.mpp, corners.mpp) if corners.mpp else None
        given = resolution.from_user(mpp) if mpp else None
        used = resolution.choose(stated, mpp)
        if sample.mpp:
            given = used = resolution.from_user(sample.mpp)
        notes += resolution.conflict_notes(stated, given, used)
        mpp = used[0] if used else None
        if corners.is_in_um:
            coordinates, mpp = ("level0", mpp) if mpp else ("um", 1.0)
            xy, side = xy / mpp, side and side / mpp
        if size and (xy >= size).any():
            size = None
            notes.append(
                "Tiles lie beyond the slide's size in the feature file, which was ignored."
            )
        grid = grid_from_corners(xy, side)
    if grid is None:
        cells = np.zeros((file.tiles, 2), np.int32)
        grid = TileGrid((0, 0), (1, 1), (1, 1), (1, 1), cells)
        coordinates, mpp, size = "none", None, None
    far = (grid.boxes_level0[:, :2] + grid.tile_level0).max(axis=0, initial=1)
    width, height = size or (math.ceil(far[0]), math.ceil(far[1]))
    bounds = Box(0, 0, width, height)
    source = Source(
        name=sample.name,
        path=str(sample.path),
        fingerprint=fingerprint(sample.path),
        size_level0=(width, height),
        bounds=bounds,
        region=bounds,
        mpp=(mpp, mpp) if mpp else None,
        from_features=True,
        coordinates=coordinates,
    )
    picture = _silhouette(grid if coordinates != "none" else grid.select([]), bounds)
    plan = TilePlan(sample, source, grid, grid.tile_level0, (), thumbnail=picture)
    return plan.with_notes(*notes)


def _in_um(corners: Corners) -> Corners | None:
    """Return STAMP's corners in µm, or `None` if nothing tells their unit."""
    if corners.is_in_um:
        return corners
    if round(usual_step(corners.xy) or 0) != _OLD_STAMP_PX:
        return None
    xy_um = corners.xy * _OLD_STAMP_UM / _OLD_STAMP_PX
    return corners._replace(xy=xy_um, side=_OLD_STAMP_UM, is_in_um=True)


def _silhouette(grid: TileGrid, bounds: Box) -> np.ndarray:
    size = bounds.fitted(_PICTURE_PX) if max(bounds[2:]) > _PICTURE_PX else bounds[2:]
    picture = np.full((int(size[1]), int(size[0]), 3), 255, np.uint8)
    boxes = grid.boxes_level0 * np.tile(np.divide(size, bounds[2:]), 2)
    starts, ends = np.floor(boxes[:, :2]), np.ceil(boxes[:, :2] + boxes[:, 2:])
    for left, top, right, bottom in np.hstack([starts, ends]).clip(0).astype(int).tolist():
        picture[top:bottom, left:right] = _TISSUE
    return picture
