"""One slide's examples: the shapes that a user marked, and the tiles that they stand for."""

import math
from pathlib import Path

import numpy as np
import shapely

from wsikit.planning.plan import TilePlan
from wsikit.projects.project import Project
from wsikit.results.marks.records import Correction
from wsikit.slides.geometry import Box
from wsikit.teaching.classes import ClassList
from wsikit.teaching.features import SlideFeatures
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.annotations import MIN_COVERAGE, box_polygons, coverage
from wsikit.tiling.grid import TileGrid

# A lone tile of a finer grid still marks the one that it fills this much of.
_LEAST_COVERAGE = 0.2
_COVERAGE_ROUNDING = 1e-9
# Boxes are tiles of a grid if their corners are this near to its own, in strides, and their sizes
# differ from its tiles' by no more than this share.
_CORNER_TOLERANCE = 0.01
_SIZE_TOLERANCE = 0.001
_MOST_STORED_CELLS = 32


class MarkedSlide:
    """A slide's tiles with their features and the user's marks, which is all that a fit needs."""

    def __init__(
        self, path: Path, features: SlideFeatures, classes: ClassList, project: Project
    ) -> None:
        self.plan: TilePlan = features.example_plan
        self.name = self.plan.source.name
        self.path = path
        self.features = features
        self.tile_index = TileIndex(self.plan.grid, self.plan.is_dense)
        self.fingerprint = self.plan.source.fingerprint
        self.base_map: np.ndarray | None = None
        """The corrected model's probabilities (tiles, its classes), NaN where it has none."""
        self.strokes = np.full(len(self.plan), -1)
        """For each tile, the index in `review.standing` of the mark that labels it, or -1."""
        self.priority = features.priorities()
        """When there are too many tiles to fit on, those with the lowest priority are taken."""
        self._classes = classes
        self._project = project
        self._placed: list[Correction] | None = None
        self._tiles_by_mark: dict[object, np.ndarray] = {}

    @property
    def patient(self) -> str | None:
        """The patient's name. A model is validated only if it was tested on other patients."""
        return self.review.source.patient

    def labels(self) -> np.ndarray:
        """Return each tile's index in the session's `classes`, or -1 if it is no example."""
        class_indices = {name.casefold(): index for index, name in enumerate(self._classes.colours)}
        strokes, mark_labels = self._marks
        by_mark = [class_indices.get(label, -1) for label in mark_labels]
        # A tile with no mark has the stroke -1, which picks the last entry.
        return np.array([*by_mark, -1])[strokes]

    def reload(self) -> None:
        """Take the strokes from the project, and find their tiles if they have changed."""
        self.review = self._project.review(self.plan.source)
        standing = self.review.standing
        if standing == self._placed:
            return
        self._placed = standing
        strokes = np.full(len(self.plan), -1)
        for index, mark in enumerate(standing):
            strokes[self._tiles_under(mark)] = index if mark.label else -1
        self.strokes = strokes
        self.features.mark(strokes >= 0)
        mark_labels = [(mark.label or "").casefold() for mark in standing]
        # One value, so that another thread never reads new strokes with old labels.
        self._marks = strokes, mark_labels

    def _tiles_under(self, mark: Correction) -> np.ndarray:
        key = mark.key
        if key not in self._tiles_by_mark:
            self._tiles_by_mark[key] = self.tile_index.under(mark)
        return self._tiles_by_mark[key]


class TileIndex:
    """Finds the tiles of a grid that a stroke, an outline or another grid's tiles stand for.

    Examples are kept as shapes on the slide, so they carry over to any scale or model. With
    `of_cells`, the grid's tiles are a dense model's cells.
    """

    def __init__(self, grid: TileGrid, of_cells: bool = False) -> None:
        self._of_cells = of_cells
        self.boxes = grid.boxes_level0
        self._grid = grid
        self._tile_by_cell = np.full(grid.shape, -1, np.int32)
        self._tile_by_cell[*grid.cells.T] = np.arange(len(grid))

    def under(self, mark: Correction) -> np.ndarray:
        """Return the tiles that a mark covers, whichever grid it was made on."""
        boxes = np.array(mark.tiles, float)
        is_drawn = bool(mark.stroke or mark.outline)
        if len(boxes) and not (is_drawn and self._of_cells):
            same_tiles = self._same_tiles(boxes)
            if same_tiles is not None:
                return same_tiles[same_tiles >= 0]
        if mark.stroke:
            return self.under_stroke(np.array(mark.stroke), mark.radius or 0)
        if mark.outline:
            return self.inside(polygon(mark.outline, mark.holes or ()))
        area = shapely.union_all(box_polygons(boxes))
        near = self._near(area)
        covered = coverage(area, self.boxes[near])
        enough = np.clip(covered.max(initial=0), _LEAST_COVERAGE, MIN_COVERAGE)
        return near[covered >= enough]

    def to_store(self, tiles: np.ndarray, is_drawn: bool) -> list[Box]:
        """Return the boxes to keep with a mark. A drawn shape gives its cells again, so few do."""
        if is_drawn and self._of_cells:
            tiles = tiles[:: math.ceil(len(tiles) / _MOST_STORED_CELLS)]
        return [Box(*box) for box in self.boxes[tiles].tolist()]

    def inside(self, area: shapely.Geometry) -> np.ndarray:
        """Return the tiles that an area covers by half or more."""
        near = self._near(area)
        covered = coverage(area, self.boxes[near])
        return near[covered >= MIN_COVERAGE - _COVERAGE_ROUNDING]

    def under_stroke(self, points: np.ndarray, radius: float) -> np.ndarray:
        """Return the tiles that a brush covers by half, and those that its centre crosses."""
        has_moved = np.ptp(points, axis=0).any()
        path = shapely.LineString(points) if has_moved else shapely.Point(points[0])
        near = self._near(path)
        crossed = near[shapely.intersects(path, box_polygons(self.boxes[near]))]
        return np.union1d(crossed, self.inside(path.buffer(radius)))

    def _same_tiles(self, boxes: np.ndarray) -> np.ndarray | None:
        """Return each box's tile, or -1 off tissue. `None` if the boxes are of another grid."""
        grid = self._grid
        steps = (boxes[:, :2] - grid.origin_level0) / grid.stride_level0
        whole_steps = steps.round()
        if abs(steps - whole_steps).max(initial=0) > _CORNER_TOLERANCE:
            return None
        if not np.allclose(boxes[:, 2:], grid.tile_level0, _SIZE_TOLERANCE):
            return None
        in_grid = ((whole_steps >= 0) & (whole_steps < grid.shape[::-1])).all(axis=1)
        cols, rows = whole_steps[in_grid].astype(int).T
        tiles = np.full(len(boxes), -1)
        tiles[in_grid] = self._tile_by_cell[rows, cols]
        return tiles

    def _near(self, shape: shapely.Geometry) -> np.ndarray:
        """Return the tiles that touch a shape's bounding box."""
        if shape.is_empty:
            return np.empty(0, np.int32)
        grid = self._grid
        top_left, bottom_right = np.reshape(shape.bounds, (2, 2)) - grid.origin_level0
        start = np.floor((top_left - grid.tile_level0) / grid.stride_level0)
        stop = np.floor(bottom_right / grid.stride_level0) + 1
        left, top = np.clip(start, 0, grid.shape[::-1]).astype(int)
        right, bottom = np.clip(stop, 0, grid.shape[::-1]).astype(int)
        tiles = self._tile_by_cell[top:bottom, left:right]
        return tiles[tiles >= 0]
