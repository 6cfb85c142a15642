"""One slide of a teaching session, to paint on and to read the map of."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from wsikit.errors import UsageError
from wsikit.interface.progress import SILENT
from wsikit.pipeline.scores import TileScores
from wsikit.planning.selection import PathLike
from wsikit.projects.actions import NamePatient
from wsikit.projects.project import Step
from wsikit.results.corrections.file import no_tissue
from wsikit.results.maps.raster import Placed
from wsikit.results.marks.records import Correction
from wsikit.results.marks.shapes import checked_points
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.teaching.examples import MarkedSlide
from wsikit.teaching.features import SlideFeatures
from wsikit.teaching.fitting import with_new_classes
from wsikit.teaching.head import standardised
from wsikit.teaching.lesson import Lesson
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.annotations import label_tiles, read_annotations
from wsikit.tiling.windows import read_boxes

ROWS_AT_ONCE = 8192


class Tile(NamedTuple):
    """A tile of a slide, by its index in `slide.plan`."""

    slide: "TaughtSlide"
    index: int  # type: ignore[assignment]

    def features(self) -> np.ndarray:
        """Return the features (width,) by which it is compared with other tiles."""
        return self.slide.features.own_features(np.array([self.index]))[0]


class _NewMark(NamedTuple):
    label: str | None
    tiles: np.ndarray
    shape: dict[str, Any]
    """The fields of a `Correction` that say what was drawn."""


class TaughtSlide(MarkedSlide):
    """A slide to paint on, and its map. `Session.add_slide` makes one.

    Coordinates are level-0 (x, y). Each change is one step to undo, and is on disk when the call
    returns. A `label` that is new becomes a class, and `None` erases. In a lesson with no scale,
    the tiles of `plan` and of every method here are the small cells that lie on tissue.
    """

    def __init__(
        self, lesson: "Lesson[TaughtSlide]", slide: Slide, features: SlideFeatures
    ) -> None:
        super().__init__(slide.path, features, lesson.class_list, lesson.project)
        self._lesson = lesson
        self._slide = slide
        self.reload()

    def __repr__(self) -> str:
        return f"<TaughtSlide {self.name!r}: {len(self.plan):,} tiles>"

    @property
    def patient(self) -> str | None:
        """The patient's name. A model is validated only if it was tested on other patients."""
        return super().patient

    @patient.setter
    def patient(self, name: str | None) -> None:
        tidied = " ".join((name or "").split()) or None
        if tidied != self.patient:
            naming = NamePatient(slide=self.fingerprint, patient=tidied)
            self._lesson.do(Step(f"name the patient of {self.name}", [naming]))

    def look_at(self, box_level0: Sequence[float]) -> None:
        """Compute the features of the tiles in this (x, y, width, height) before the rest."""
        for slide in self._lesson.slides:
            slide.features.in_view = Box(*box_level0) if slide is self else None

    def paint(self, points: ArrayLike, radius_level0: float, label: str | None) -> int:
        """Mark the tiles under a brush's path (points, 2), and return how many they are."""
        path = checked_points(points)
        if not (len(path) and 0 <= radius_level0 < np.inf):
            raise UsageError("A stroke needs a point, and a radius of 0 or more.")
        tiles = self.tile_index.under_stroke(path, radius_level0)
        shape = {"stroke": path.tolist(), "radius": radius_level0}
        return self._add([_NewMark(label, tiles, shape)])

    def outline(self, shape: ArrayLike | shapely.Geometry, label: str | None) -> int:
        """Mark the tiles that vertices (points, 2) or a shape cover by half, and count them."""
        if not isinstance(shape, shapely.Geometry):
            shape = polygon(checked_points(shape))
        return self._add(self._outline_marks(shapely.make_valid(shape), label))

    def label_tiles(self, tiles: ArrayLike, label: str | None) -> int:
        """Mark tiles by their indices in `plan`, and return how many they are."""
        chosen = np.unique(tiles)
        if chosen.dtype.kind not in "iu" or chosen[0] < 0 or chosen[-1] >= len(self.plan):
            raise UsageError(f"Give the numbers of tiles, from 0 to {len(self.plan) - 1:,}.")
        return self._add([_NewMark(label, chosen, {})])

    def import_outlines(self, path: PathLike, note: Callable[[str], None] = SILENT.note) -> int:
        """Mark the tiles in a file's outlines. `note` is told of the shapes that are left out."""
        annotations = read_annotations(Path(path), self._slide)
        if not annotations.classes:
            raise UsageError(f"No outline in {path} has a class. Give them classes first.")
        label_tiles(self.plan.grid, annotations)  # Raises for whatever training would refuse.
        notes = annotations.notes + annotations.class_notes
        if notes:
            note(" ".join(notes))
        marks = []
        for name in annotations.classes:
            area = annotations.areas[name]
            if self.plan.is_dense:  # Its cells are found from the shape alone, on each opening.
                others = [
                    annotations.areas[other] for other in annotations.classes if other != name
                ]
                area = area.difference(shapely.union_all(others)) if others else area
            marks += self._outline_marks(area, name)
        # As in training, a tile that two classes claim is an example of neither.
        claims = np.zeros(len(self.plan), int)
        for mark in marks:
            claims[mark.tiles] += 1
        undisputed = [mark._replace(tiles=mark.tiles[claims[mark.tiles] == 1]) for mark in marks]
        return self._add(undisputed)

    @property
    def can_undo(self) -> bool:
        return self._project.to_undo(self.fingerprint) is not None

    @property
    def can_redo(self) -> bool:
        return self._project.to_redo(self.fingerprint) is not None

    def undo(self) -> bool:
        """Take back the last change to this slide or to a class. False if there is none."""
        return self._lesson.undo(self) is not None

    def redo(self) -> bool:
        """Bring back such a change that was last undone. False if there is none."""
        return self._lesson.redo(self) is not None

    def label_map(self) -> Placed:
        """Return `labels` laid out over the slide."""
        return self.as_map(self.labels(), -1)

    def as_map(self, values: np.ndarray, empty: float) -> Placed:
        """Lay out a value for each tile as (rows, cols), with `empty` where there is no tile."""
        grid = self.plan.grid
        plane = np.full(grid.shape, empty, values.dtype)
        plane[*grid.cells.T] = values
        size_level0 = np.multiply(grid.shape[::-1], grid.stride_level0).tolist()
        return Placed(plane, Box(*grid.origin_level0, *size_level0))

    def tile_at(self, x: float, y: float) -> int | None:
        """Return the index of the tile at a level-0 point, or `None` off tissue."""
        tiles = self.tile_index.under_stroke(np.array([[x, y]]), 0)
        return int(tiles[0]) if len(tiles) else None

    def tile_pixels(self, tile: int) -> np.ndarray:
        """Return a tile as it was scanned, or a cell with its surroundings, as uint8 (H, W, 3)."""
        size_px = self.plan.feeds[0].preprocessing.read_px
        pictures, _ = read_boxes(self._slide, self.features.picture_box(tile), size_px)
        return self._slide.to_srgb(pictures[0])

    def probabilities(self) -> np.ndarray | None:
        """Return float32 (tiles, classes), NaN for tiles still to come, or `None` with no map."""
        with self._lesson.lock:
            head = self._lesson.head()
            class_count = len(self._lesson.classes)
        if head is None and self.base_map is None:
            return None
        return self.features.probabilities(head, self._earlier_answers(class_count))

    def scores(self) -> TileScores | None:
        """Return the map of the tiles that are ready, to plot, measure or export like any other."""
        with self._lesson.lock:
            head = self._lesson.head()
            if head is None and self.base_map is None:
                return None
            card = self._lesson.card()
        return self.features.scores(head, self._earlier_answers(len(card.classes)), card)

    def likeness(self, tile: Tile) -> np.ndarray:
        """Return each tile's cosine similarity to `tile`, and NaN for tiles still to come."""
        if not tile.slide.features.ready[tile.index]:
            raise UsageError("That tile's features are not ready yet. Try again in a moment.")
        sample = self._lesson.sample()
        wanted = standardised(tile.features()[None], sample)[0]
        known = np.flatnonzero(self.features.ready)
        likeness = np.full(len(self.plan), np.nan, np.float32)
        for start in range(0, len(known), ROWS_AT_ONCE):
            rows = known[start : start + ROWS_AT_ONCE]
            likeness[rows] = standardised(self.features.own_features(rows), sample) @ wanted
        return likeness

    def _earlier_answers(self, class_count: int) -> np.ndarray:
        """Return the corrected model's probabilities (tiles, classes), NaN where it gave none."""
        if self.base_map is None:
            return np.full((len(self.plan), class_count), np.nan, np.float32)
        return with_new_classes(self.base_map, class_count)

    def _outline_marks(self, area: shapely.Geometry, label: str | None) -> list[_NewMark]:
        """Return a mark for each polygon of an area."""
        marks = []
        # Twice, because a collection can hold multipolygons.
        for part in shapely.get_parts(shapely.get_parts(area)):
            if not part.area:
                continue
            outline = np.round(part.exterior.coords, 1).tolist()
            holes = [np.round(ring.coords, 1).tolist() for ring in part.interiors]
            shape = {"outline": outline, "holes": holes or None}
            marks.append(_NewMark(label, self.tile_index.inside(part), shape))
        return marks

    def _add(self, marks: Sequence[_NewMark]) -> int:
        """Store marks as one step, and return how many tiles they cover."""
        marks = [mark for mark in marks if len(mark.tiles)]
        if not marks:
            raise no_tissue()
        strokes = []
        for mark in marks:
            boxes = self.tile_index.to_store(mark.tiles, is_drawn=bool(mark.shape))
            label = None if mark.label is None else self._classes.spell(mark.label)
            strokes.append(Correction(label=label, tiles=boxes, **mark.shape))
        self._lesson.add_strokes(self, strokes)
        return len(np.unique(np.concatenate([mark.tiles for mark in marks])))
