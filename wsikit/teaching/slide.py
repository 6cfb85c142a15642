"""One slide of a teaching session: its examples, its features and its map."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from wsikit.errors import UsageError
from wsikit.interface.progress import SILENT
from wsikit.pipeline.scores import TileScores
from wsikit.planning.plan import TilePlan
from wsikit.planning.selection import PathLike
from wsikit.results.corrections.file import History, last_step, next_step, no_tissue
from wsikit.results.corrections.records import Correction
from wsikit.results.header import Provenance
from wsikit.results.pictures.colours import as_hex
from wsikit.results.table import Placed
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.teaching.features import Features
from wsikit.teaching.head import standardised
from wsikit.teaching.tile_index import TileIndex
from wsikit.tiling.annotation_files.outlines import polygon, vertices
from wsikit.tiling.annotations import label_tiles, read_annotations
from wsikit.tiling.windows import read_boxes

if TYPE_CHECKING:
    from wsikit.teaching.session import Session

_ROWS_AT_ONCE = 8192


class Tile(NamedTuple):
    """`index` counts the tiles of `slide.plan`."""

    slide: "TaughtSlide"
    index: int  # type: ignore[assignment]


class TaughtSlide:
    """Paint on it, and read its map. Coordinates are level-0 (x, y). `Session.add_slide` makes one.

    Each change is one step to undo, and is on disk when the call returns. A `label` that is new
    becomes a class, and `None` erases.
    """

    def __init__(
        self, session: "Session", slide: Slide, features: Features, store: Path | None
    ) -> None:
        self.plan: TilePlan = features.plan
        self.name, self.path = self.plan.source.name, slide.path
        self.features, self.tile_index = features, TileIndex(self.plan.grid)
        self.history = History(self.plan.source, store)
        self.base_map: np.ndarray | None = None
        """The corrected model's (tiles, its classes), and NaN for tiles that it has not seen."""
        self.strokes = np.full(len(self.plan), -1)
        """Which of `review.standing` has the last word on each tile."""
        self.priority = np.random.default_rng(0).random(len(self.plan))
        """When there are too many tiles to fit on, the lowest are taken."""
        self._session, self._slide = session, slide
        self._tiles_of: dict[object, np.ndarray] = {}
        self.reload()

    def __repr__(self) -> str:
        return f"<TaughtSlide {self.name!r}: {len(self.plan):,} tiles>"

    @property
    def patient(self) -> str | None:
        """A model counts as validated only if it was tested on other patients, who need names."""
        return self.review.source.patient

    @patient.setter
    def patient(self, name: str | None) -> None:
        self.history.name_patient(" ".join((name or "").split()) or None)
        self.reload()

    def look_at(self, box_level0: Sequence[float]) -> None:
        """Compute the tiles in this (x, y, width, height) before the rest."""
        for each in self._session.slides:
            each.features.in_view = Box(*box_level0) if each is self else None

    def paint(self, points: ArrayLike, radius_level0: float, label: str | None) -> int:
        """Mark the tiles under a brush's path (points, 2), and count them."""
        path = _points(points)
        if not (len(path) and 0 <= radius_level0 < np.inf):
            raise UsageError("A stroke needs a point, and a radius of 0 or more.")
        tiles = self.tile_index.under_stroke(path, radius_level0)
        return self._add([(label, tiles, {"stroke": path.tolist(), "radius": radius_level0})])

    def outline(self, shape: ArrayLike | shapely.Geometry, label: str | None) -> int:
        """Mark the tiles that vertices (points, 2) or a shape cover by half, and count them."""
        if not isinstance(shape, shapely.Geometry):
            shape = polygon(_points(shape))
        return self._add(self._parts(shapely.make_valid(shape), label))

    def label_tiles(self, tiles: ArrayLike, label: str | None) -> int:
        """Mark tiles by their indices in `plan`."""
        chosen = np.unique(tiles)
        if chosen.dtype.kind not in "iu" or chosen[0] < 0 or chosen[-1] >= len(self.plan):
            raise UsageError(f"Give the numbers of tiles, from 0 to {len(self.plan) - 1:,}.")
        return self._add([(label, chosen, {})])

    def import_outlines(self, path: PathLike, note: Callable[[str], None] = SILENT.note) -> int:
        """Take the classes in a file of outlines. `note` is told of the shapes left out."""
        found = read_annotations(Path(path), self._slide)
        if not found.classes:
            raise UsageError(f"No outline in {path} has a class. Give them classes first.")
        label_tiles(self.plan.grid, found)  # It refuses what training would refuse.
        notes = found.notes + found.class_notes
        if notes:
            note(" ".join(notes))
        parts = [it for name in found.classes for it in self._parts(found.areas[name], name)]
        # As in training, a tile that two classes claim is an example of neither.
        claims = np.bincount(np.concatenate([[-1], *(it[1] for it in parts)]) + 1)[1:]
        return self._add([(name, tiles[claims[tiles] == 1], how) for name, tiles, how in parts])

    @property
    def can_undo(self) -> bool:
        return bool(last_step(self.review))

    @property
    def can_redo(self) -> bool:
        return bool(next_step(self.review))

    def undo(self) -> bool:
        """Take back the last step, even one from before a restart. False if there is none."""
        changed = self.history.undo()
        self.reload()
        return bool(changed)

    def redo(self) -> bool:
        changed = self.history.redo()
        self.reload()
        return bool(changed)

    def labels(self) -> np.ndarray:
        """For each tile, its index in the session's `classes`, or -1 if it is no example."""
        index = {name.casefold(): at for at, name in enumerate(self._session.classes)}
        strokes, names = self._marks
        return np.array([*(index.get(name, -1) for name in names), -1])[strokes]

    def label_map(self) -> Placed:
        return self.as_map(self.labels(), -1)

    def as_map(self, values: np.ndarray, empty: float) -> Placed:
        """A value for each tile, laid out (rows, cols) over the slide."""
        grid = self.plan.grid
        plane = np.full(grid.shape, empty, values.dtype)
        plane[*grid.cells.T] = values
        size = np.multiply(grid.shape[::-1], grid.stride_level0).tolist()
        return Placed(plane, Box(*grid.origin_level0, *size))

    def tile_at(self, x: float, y: float) -> int | None:
        return next(map(int, self.tile_index.under_stroke(np.array([[x, y]]), 0)), None)

    def tile_pixels(self, tile: int) -> np.ndarray:
        """uint8 (H, W, 3), as scanned."""
        size = self.plan.feeds[0].preprocessing.read_px
        stored = read_boxes(self._slide, self.tile_index.boxes[tile], size)[0][0]
        return self._slide.to_srgb(stored)

    def probabilities(self) -> np.ndarray | None:
        """float32 (tiles, classes), NaN for tiles still to come. `None` while there is no map."""
        with self._session.lock:
            head, classes = self._session.head(), len(self._session.classes)
        if head is None and self.base_map is None:
            return None
        values = np.full((len(self.plan), classes), np.nan, np.float32)
        if self.base_map is not None:
            values[:] = self.base_map @ np.eye(self.base_map.shape[1], classes)
        if head is not None and (known := self.features.known.copy()).any():
            values[known] = head.probabilities(self.features.values)[known]
        return values

    def scores(self) -> TileScores | None:
        """The map of the tiles that are ready, to plot, measure or export like any other."""
        with self._session.lock:
            if (values := self.probabilities()) is None:
                return None
            card = self._session.card()
        readable = np.isfinite(values[:, 0])
        shown = readable | self.features.unreadable
        if not shown.any():
            return None
        flags = [*self.plan.flags, *["unfinished"] * (not shown.all())]
        plan = replace(self.plan.select(shown), flags=tuple(flags))
        made_by = Provenance(model=card.name)
        return TileScores(plan, values[shown], readable[shown], "probabilities", made_by, card)

    def likeness(self, tile: Tile) -> np.ndarray:
        """How like `tile` each tile is: a cosine up to 1, and NaN for tiles still to come."""
        if not tile.slide.features.known[tile.index]:
            raise UsageError("That tile's features are not ready yet. Try again in a moment.")
        sample, known = self._session.sample(), np.flatnonzero(self.features.known)
        chosen = standardised(tile.slide.features.values[[tile.index]], sample)[0]
        values = np.full(len(self.plan), np.nan, np.float32)
        for rows in np.array_split(known, len(known) // _ROWS_AT_ONCE + 1) if len(known) else ():
            values[rows] = standardised(self.features.values[rows], sample) @ chosen
        return values

    def reload(self) -> None:
        """Read the examples from disk, where another window may have added some."""
        with self._session.lock:
            self.review = self.history.read()
            standing, strokes = self.review.standing, np.full(len(self.plan), -1)
            for at, mark in enumerate(standing):
                if (key := mark.key) not in self._tiles_of:
                    self._tiles_of[key] = self.tile_index.under(mark)
                strokes[self._tiles_of[key]] = at if mark.label else -1
            self.strokes, self.features.marked = strokes, strokes >= 0
            self._marks = strokes, [(mark.label or "").casefold() for mark in standing]
            self._session.adopt(self.review)

    def _parts(self, area: shapely.Geometry, label: str | None) -> list[tuple]:
        parts = [it for it in shapely.get_parts(shapely.get_parts(area)) if it.area]
        return [
            (
                label,
                self.tile_index.inside(part),
                {
                    "outline": np.round(part.exterior.coords, 1).tolist(),
                    "holes": [np.round(it.coords, 1).tolist() for it in part.interiors] or None,
                },
            )
            for part in parts
        ]

    def _add(self, marks: Sequence[tuple[str | None, np.ndarray, dict]]) -> int:
        if not (marks := [mark for mark in marks if len(mark[1])]):
            raise no_tissue()
        session = self._session
        with session.lock:
            added = [
                Correction(
                    label=None if label is None else session.add_class(label),
                    tiles=self.tile_index.boxes[tiles].tolist(),
                    **drawn,
                )
                for label, tiles, drawn in marks
            ]
            colours = {it.label: as_hex(session.colours[it.label]) for it in added if it.label}
            self.history.add(added, colours)
            self.reload()
        return len(np.unique(np.concatenate([tiles for _, tiles, _ in marks])))


def _points(points: ArrayLike) -> np.ndarray:
    try:
        return vertices(np.atleast_2d(points)).round(1)
    except (ValueError, IndexError, TypeError):
        raise UsageError("Give points as (x, y) pairs of numbers, in level-0 pixels.") from None
