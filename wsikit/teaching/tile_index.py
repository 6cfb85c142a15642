"""Which tiles of a grid a stroke, an outline or another grid's tiles stand for."""

import numpy as np
import shapely

from wsikit.results.corrections.records import Correction
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.annotations import MIN_COVERAGE, box_polygons, coverage
from wsikit.tiling.grid import TileGrid

# A lone tile of a finer grid still marks the one that it fills this much of.
_LEAST_COVERAGE = 0.2


class TileIndex:
    """Examples are kept as shapes on the slide, so they carry over to any scale or model."""

    def __init__(self, grid: TileGrid) -> None:
        self._grid, self.boxes = grid, grid.boxes_level0
        self._tiles = np.full(grid.shape, -1, np.int32)
        self._tiles[*grid.cells.T] = np.arange(len(grid))

    def under(self, mark: Correction) -> np.ndarray:
        boxes = np.array(mark.tiles, float)
        if (same := self.same_as(boxes)) is not None:
            return same[same >= 0]
        if mark.stroke:
            return self.under_stroke(np.array(mark.stroke), mark.radius or 0)
        if mark.outline:
            return self.inside(polygon(mark.outline, mark.holes or ()))
        area = shapely.union_all(box_polygons(boxes))
        near = self._near(area)
        shares = coverage(area, self.boxes[near])
        return near[shares >= np.clip(shares.max(initial=0), _LEAST_COVERAGE, MIN_COVERAGE)]

    def same_as(self, boxes: np.ndarray) -> np.ndarray | None:
        """Each box's tile, or -1 off tissue. `None` if the boxes are of another grid."""
        grid = self._grid
        steps = (boxes[:, :2] - grid.origin_level0) / grid.stride_level0
        cells = steps.round()
        if abs(steps - cells).max(initial=0) > 0.01 or not np.allclose(
            boxes[:, 2:], grid.tile_level0, 0.001
        ):
            return None
        inside = ((cells >= 0) & (cells < grid.shape[::-1])).all(1)
        tiles = np.full(len(boxes), -1)
        tiles[inside] = self._tiles[*cells[inside, ::-1].astype(int).T]
        return tiles

    def inside(self, area: shapely.Geometry) -> np.ndarray:
        """The tiles that it covers by half or more."""
        near = self._near(area)
        return near[coverage(area, self.boxes[near]) >= MIN_COVERAGE - 1e-9]

    def under_stroke(self, points: np.ndarray, radius: float) -> np.ndarray:
        """The tiles that the brush covers by half, and those that its centre passes through."""
        path = (
            shapely.LineString(points) if np.ptp(points, axis=0).any() else shapely.Point(points[0])
        )
        near = self._near(path)
        crossed = near[shapely.intersects(path, box_polygons(self.boxes[near]))]
        return np.union1d(crossed, self.inside(path.buffer(radius)))

    def _near(self, shape: shapely.Geometry) -> np.ndarray:
        if shape.is_empty:
            return np.empty(0, np.int32)
        grid, corners = self._grid, np.reshape(shape.bounds, (2, 2)) - self._grid.origin_level0
        first = np.floor((corners[0] - grid.tile_level0) / grid.stride_level0)
        last = np.floor(corners[1] / grid.stride_level0) + 1
        (left, top), (right, bottom) = np.clip([first, last], 0, grid.shape[::-1]).astype(int)
        tiles = self._tiles[top:bottom, left:right]
        return tiles[tiles >= 0]
