"""What the parts of the Teach panel share: the library's session, kept in step with the stage."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from wsikit.errors import UsageError
from wsikit.slides.geometry import Box
from wsikit_napari.panels.wording import shares
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.notice import tell
from wsikit_napari.scene.class_map import ClassMap
from wsikit_napari.scene.stage import Stage, TaughtMaps

if TYPE_CHECKING:
    from wsikit.teaching.session import Session
    from wsikit.teaching.slide import TaughtSlide, Tile

_POLL_MS = 1000
# While tiles are being read, each new map takes time from the reading.
_BETWEEN_MAPS_S = 2.5


class TeachState(QObject):
    changed = Signal()
    """The session, its slide on show, its classes or its examples."""
    mapped = Signal()
    ticked = Signal()
    tile_changed = Signal()

    def __init__(self, stage: Stage, parent: QObject) -> None:
        super().__init__(parent)
        self.stage = stage
        self.session: Session | None = None
        self.slide: TaughtSlide | None = None
        self.label: str | None = None
        """The class that the brush paints."""
        self.tile: int | None = None
        self.map: ClassMap | None = None
        self.shares: dict[str, str] = {}
        self.missing: str | None = None
        """Why there is no map yet."""
        self._instead: ClassMap | None = None
        self._is_shown = self._is_stale = False
        self._mapping: Job | None = None
        self._closing: object = None
        self._revision, self._mapped_at = -1, 0.0
        self._clock = QTimer(self)
        self._clock.timeout.connect(self._tick)
        stage.scene_changed.connect(self.follow_scene)
        stage.camera_moved.connect(self._follow_camera)

    def begin(self, session: "Session | None") -> None:
        """Close the last session, whose examples are on disk already, and take up this one."""
        if self.session is not None:
            self.destroyed.disconnect(self._closing)
            self.session.close()
        self.session, self.label = session, None
        self._clock.stop()
        if session is not None:
            self._closing = self.destroyed.connect(lambda: session.close())
            self._clock.start(_POLL_MS)
        self.follow_scene()

    def follow_scene(self) -> None:
        """Examples go only to the slide on show, at the resolution that it is shown with."""
        scene, slides = self.stage.scene, self.session.slides if self.session else []
        shown = (scene.fingerprint, scene.mpp) if scene and slides else None
        same = (it for it in slides if (it.plan.source.fingerprint, it.plan.source.mpp) == shown)
        self.slide = next(same, None)
        self.map, self._instead, self.shares, self.tile = None, None, {}, None
        self._follow_camera()
        self.edited()
        self.tile_changed.emit()

    def require(self) -> "tuple[Session, TaughtSlide]":
        if self.session is None or self.slide is None:
            raise UsageError("Start teaching on this slide first.")
        return self.session, self.slide

    def edited(self) -> None:
        """Show the examples at once, and the map that follows from them when it is ready."""
        if self.session is not None and self.label not in self.session.classes:
            self.label = None
        self._is_stale = True
        self._draw()
        self.changed.emit()
        self._remap()

    def set_shown(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._draw()

    def show_instead(self, other: ClassMap | None) -> None:
        self._instead = other
        self._draw()

    def choose_tile(self, tile: int | None, *, jump: bool = False) -> None:
        self.tile = tile
        box = None if self.slide is None or tile is None else self.slide.plan.boxes_level0[tile]
        self.stage.choose(None if box is None else Box(*box), jump=jump)
        self.tile_changed.emit()

    def answer(self) -> tuple[str, float] | None:
        """The map's class for the chosen tile, and its probability."""
        if self.session is None or self.slide is None or self.tile is None:
            return None
        probabilities = self.slide.probabilities()
        if probabilities is None or np.isnan(values := probabilities[self.tile]).any():
            return None
        return self.session.classes[values.argmax()], float(values.max())

    def go_to(self, tile: "Tile") -> None:
        if self.open(tile.slide):
            self.choose_tile(tile.index, jump=True)

    def open(self, slide: "TaughtSlide") -> bool:
        return slide is self.slide or self.stage.open(slide.path, slide.plan.given_mpp)

    def _draw(self) -> None:
        if self._is_shown and self.session is not None and self.slide is not None:
            examples = ClassMap(self.slide.label_map(), dict(self.session.colours))
            # Clusters take the same colours as classes, so the two are never shown together.
            maps = TaughtMaps(self._instead) if self._instead else TaughtMaps(self.map, examples)
            self.stage.show_live(maps)
        elif self.stage.live is not None:
            self.stage.show_live(None)

    def _tick(self) -> None:
        assert self.session is not None
        is_due = time.monotonic() - self._mapped_at > _BETWEEN_MAPS_S
        if self._is_shown and is_due and self.session.revision != self._revision:
            self._is_stale = True
            self._remap()
        self.ticked.emit()

    def _remap(self) -> None:
        """One fit runs at a time, and the strokes that come meanwhile share the next."""
        session, slide = self.session, self.slide
        if self._mapping is not None or not self._is_stale or session is None or slide is None:
            return
        self._is_stale, self._revision = False, session.revision

        def work(_: object) -> tuple[ClassMap | None, dict[str, str], str | None]:
            scores = slide.scores()
            if scores is None or not np.any(scores.readable):
                return None, {}, session.missing()
            colours = {name: session.colours.get(name, (0, 0, 0)) for name in scores.classes}
            # The first tiles are those painted and in view, whose shares are not the slide's.
            is_whole = len(scores.readable) == len(slide.plan)
            return ClassMap.of(scores, colours), shares(scores) if is_whole else {}, None

        def show(answer: Any) -> None:
            if slide is self.slide:
                self.map, self.shares, self.missing = answer
                self._draw()
                self.mapped.emit()

        self._mapping = Job(work)
        self._mapping.returned.connect(show)
        self._mapping.failed.connect(self._complain)
        self._mapping.ended.connect(self._next_map)
        self.destroyed.connect(self._mapping.cancel)
        self._mapping.start()

    def _next_map(self) -> None:
        self._mapping, self._mapped_at = None, time.monotonic()
        self._remap()

    def _complain(self, message: str) -> None:
        tell(self, message)

    def _follow_camera(self) -> None:
        if self.slide is not None and self.stage.scene is not None:
            self.slide.look_at(self.stage.viewport.box)
