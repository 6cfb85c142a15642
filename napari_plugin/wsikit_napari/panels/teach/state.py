"""What the parts of the Teach panel share: the library's session, kept in step with the stage."""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from wsikit.errors import UsageError
from wsikit.projects.memory import note_slide
from wsikit.results.flags import Flag
from wsikit.slides.geometry import Box
from wsikit.viewing.maps import ClassMap
from wsikit.viewing.wording import class_shares
from wsikit_napari.canvas.pointer import BLACK
from wsikit_napari.canvas.stage import Stage, TaughtMaps
from wsikit_napari.qt.jobs import BackgroundJob
from wsikit_napari.qt.notice import tell

if TYPE_CHECKING:
    from wsikit.teaching.session import Session
    from wsikit.teaching.slide import TaughtSlide, Tile

_POLL_MS = 1000
# While tiles are being read, each new map takes time from the reading.
_BETWEEN_MAPS_S = 2.5
_NOT_STARTED = "Start teaching on this slide first."


class TileAnswer(NamedTuple):
    """The class that the taught map gives a tile."""

    label: str
    probability: float


class _Mapped(NamedTuple):
    """A slide's new map with its classes' shares, or else why it has none."""

    map: ClassMap | None
    shares: dict[str, str]
    missing: str | None = None


class TeachState(QObject):
    changed = Signal()
    """The session, its slide on show, its classes or its examples have changed."""
    began = Signal()
    """A project has been opened or closed."""
    mapped = Signal()
    ticked = Signal()
    tile_changed = Signal()

    def __init__(self, stage: Stage, parent: QObject) -> None:
        super().__init__(parent)
        self.stage = stage
        self.session: Session | None = None
        self.slide: TaughtSlide | None = None
        """The session's slide that is on show, if one is."""
        self.label: str | None = None
        """The class that the brush paints."""
        self.tile: int | None = None
        self.map: ClassMap | None = None
        self.shares: dict[str, str] = {}
        self.missing: str | None = None
        """Why there is no map yet."""
        self._cluster_map: ClassMap | None = None
        self._is_shown = False
        self._is_stale = False
        self._mapping: BackgroundJob | None = None
        self._mapped_revision = -1
        self._mapped_at = 0.0
        self._close_on_destroy: object = None
        self._clock = QTimer(self)
        self._clock.timeout.connect(self._tick)
        stage.scene_changed.connect(self.follow_scene)
        stage.camera_moved.connect(self._follow_camera)

    def begin(self, session: "Session | None") -> None:
        """Close the last session, whose examples are on disk already, and take up this one."""
        if self.session is not None:
            self.destroyed.disconnect(self._close_on_destroy)
            self.session.close()
        self.session = session
        self.label = None
        self._clock.stop()
        if session is not None:
            self._close_on_destroy = self.destroyed.connect(lambda: session.close())
            self._clock.start(_POLL_MS)
            # Its slides now open with its own results, and not with another project's.
            for slide, path in session.project.contents.results.items():
                note_slide(slide, result=path)
        self.follow_scene()
        self.began.emit()

    def follow_scene(self) -> None:
        """Take up the slide that is on show, and forget the last one's map."""
        self.slide = self._slide_on_show()
        self.map = None
        self.shares = {}
        self.tile = None
        self._cluster_map = None
        self._follow_camera()
        self.edited()
        self.tile_changed.emit()

    def require_session(self) -> "Session":
        """Return the session, or raise unless the slide on show is one of its own."""
        if self.session is None or self.slide is None:
            raise UsageError(_NOT_STARTED)
        return self.session

    def require_slide(self) -> "TaughtSlide":
        """Return the slide on show, or raise if it is not being taught."""
        if self.slide is None:
            raise UsageError(_NOT_STARTED)
        return self.slide

    def edited(self) -> None:
        """Show the examples at once, and the map that follows from them when it is ready."""
        if self.slide is not self._slide_on_show():
            self.follow_scene()
            return
        if self.session is not None and self.label not in self.session.classes:
            self.label = None
        self._is_stale = True
        self._draw()
        self.changed.emit()
        self._remap()

    def set_shown(self, is_shown: bool) -> None:
        """Say whether the panel is open, since only then do its maps replace the result's."""
        self._is_shown = is_shown
        self._draw()

    def show_clusters(self, clusters: ClassMap | None) -> None:
        """Show a map of clusters in place of the taught one, or with `None` go back to that."""
        self._cluster_map = clusters
        self._draw()

    def choose_tile(self, tile: int | None, *, jump: bool = False) -> None:
        self.tile = tile
        box = None
        if self.slide is not None and tile is not None:
            box = Box(*self.slide.plan.boxes_level0[tile])
            if jump:  # A cell is too small to fill the view with.
                self.stage.choose(Box(*self.slide.features.picture_box(tile)), jump=True)
        self.stage.choose(box)
        self.tile_changed.emit()

    def answer(self) -> TileAnswer | None:
        """Return the map's class for the chosen tile, if it has one."""
        if self.session is None or self.slide is None or self.tile is None:
            return None
        probabilities = self.slide.probabilities()
        if probabilities is None:
            return None
        of_tile = probabilities[self.tile]
        if np.isnan(of_tile).any():
            return None
        return TileAnswer(self.session.classes[of_tile.argmax()], float(of_tile.max()))

    def go_to(self, tile: "Tile") -> None:
        """Show a tile of any of the session's slides, and choose it."""
        if self.open(tile.slide):
            self.choose_tile(tile.index, jump=True)

    def open(self, slide: "TaughtSlide") -> bool:
        """Put one of the session's slides on show, and return whether that could be done."""
        return slide is self.slide or self.stage.open(slide.path, slide.plan.given_mpp)

    def _slide_on_show(self) -> "TaughtSlide | None":
        """Return the session's slide that has the open one's content and resolution."""
        scene = self.stage.scene
        if scene is None or self.session is None:
            return None
        for slide in self.session.slides:
            source = slide.plan.source
            if source.fingerprint == scene.fingerprint and source.mpp == scene.mpp:
                return slide
        return None

    def _draw(self) -> None:
        if not self._is_shown or self.session is None or self.slide is None:
            if self.stage.taught is not None:
                self.stage.show_taught(None)
        elif self._cluster_map is not None:
            # Clusters take the same colours as classes, so the two are never shown together.
            self.stage.show_taught(TaughtMaps(self._cluster_map))
        else:
            examples = ClassMap(self.slide.label_map(), dict(self.session.colours))
            self.stage.show_taught(TaughtMaps(self.map, examples))

    def _tick(self) -> None:
        assert self.session is not None
        is_due = time.monotonic() - self._mapped_at > _BETWEEN_MAPS_S
        if self._is_shown and is_due and self.session.revision != self._mapped_revision:
            self._is_stale = True
            self._remap()
        self.ticked.emit()

    def _remap(self) -> None:
        """Start on a new map, unless one is under way. Strokes meanwhile share the next."""
        session = self.session
        slide = self.slide
        if self._mapping is not None or not self._is_stale or session is None or slide is None:
            return
        self._is_stale = False
        self._mapped_revision = session.revision

        def show(mapped: _Mapped) -> None:
            if slide is self.slide:
                self.map, self.shares, self.missing = mapped
                self._draw()
                self.mapped.emit()

        self._mapping = BackgroundJob(lambda _: _map_slide(session, slide))
        self._mapping.returned.connect(show)
        self._mapping.failed.connect(self._complain)
        self._mapping.ended.connect(self._on_mapping_ended)
        self.destroyed.connect(self._mapping.cancel)
        self._mapping.start()

    def _on_mapping_ended(self) -> None:
        self._mapping = None
        self._mapped_at = time.monotonic()
        self._remap()

    def _complain(self, message: str) -> None:
        tell(self, message)

    def _follow_camera(self) -> None:
        if self.slide is not None and self.stage.scene is not None:
            self.slide.look_at(self.stage.viewport.box)


def _map_slide(session: "Session", slide: "TaughtSlide") -> _Mapped:
    scores = slide.scores()
    if scores is None or not np.any(scores.readable):
        return _Mapped(None, {}, session.missing())
    # A class may have been removed since the scores were made.
    colours = {name: session.colours.get(name, BLACK) for name in scores.classes}
    # The first tiles are those painted and in view, whose shares are not the slide's.
    is_whole = Flag.UNFINISHED not in scores.header.flags
    return _Mapped(ClassMap.of(scores, colours), class_shares(scores) if is_whole else {})
