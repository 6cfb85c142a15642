"""What the panels share: the scene on show, the look of its map, and what is marked on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import napari
import numpy as np
from napari.layers import Image
from qtpy.QtCore import QObject, QTimer, Signal

from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.notice import plain_errors, tell
from wsikit_napari.qt.process import no_collecting
from wsikit_napari.scene.class_map import FAINT, ClassMap
from wsikit_napari.scene.layer_list import place_scene, remove_other_scenes
from wsikit_napari.scene.layers import (
    CHANNEL,
    MAP_ROLES,
    OPACITY,
    ROLE,
    SCENE,
    draw_live_map,
    first_channel,
    layers_with,
)
from wsikit_napari.scene.scene import Scene, open_scene
from wsikit_napari.scene.viewport import Viewport

_TILES_IN_VIEW = 5
_FIRST_DRAW_MS, _BETWEEN_LAYERS_MS = 800, 30


@dataclass(frozen=True)
class MapStyle:
    """How the map is drawn. It carries over from slide to slide."""

    channel: str | None = None
    """None for the predicted classes, or the explanation."""
    opacity: float = OPACITY
    outlines: bool = False
    hidden: bool = False


class TaughtMaps(NamedTuple):
    """What teaching shows in place of a result's maps."""

    map: ClassMap | None = None
    examples: ClassMap | None = None


class Stage(QObject):
    """One slide is on show at a time: a heatmap over another slide would mislead."""

    scene_changed = Signal()
    look_changed = Signal()
    marks_changed = Signal()
    camera_moved = Signal()
    cursor_moved = Signal()

    def __init__(self, viewer: napari.Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.scene: Scene | None = None
        self.look = MapStyle()
        self.live: TaughtMaps | None = None
        self.chosen: Box | None = None
        self.regions: list[np.ndarray] = []
        self._sharpening: Job | None = None
        self._unplaced: list[Callable[[], None]] = []
        self._foreign: Image | None = None
        self._placing = self._timer(self._place_next)
        # It fires once the waiting paints are done, which on a slow machine outlast any fixed wait.
        self._drawing = self._timer(lambda: self._placing.start(_FIRST_DRAW_MS))
        # A reader adds its layers one by one, so they are looked at after the last.
        self._settling = self._timer(self._settle)
        viewer.layers.events.inserted.connect(self._on_inserted)
        viewer.layers.events.removed.connect(self._on_removed)
        viewer.cursor.events.position.connect(self._on_cursor)
        viewer.scene.camera.events.zoom.connect(self._on_camera)
        viewer.scene.camera.events.center.connect(self._on_camera)

    @property
    def result(self) -> Result | None:
        return self.scene.result if self.scene else None

    @property
    def is_unfamiliar(self) -> bool:
        """Whether the map on show is of tissue that its model does not know."""
        return self.live is None and self.result is not None and self.result.header.is_unfamiliar

    @property
    def viewport(self) -> Viewport:
        assert self.scene is not None
        return Viewport.of(self.viewer, self.scene)

    def open(self, path: Path, mpp: float | None = None) -> bool:
        """Show a slide or a result, or else say why not and return False."""
        with plain_errors(self):
            self.show(open_scene(path, mpp))
            return True
        return False

    def show(self, scene: Scene | None) -> None:
        with no_collecting():
            self._unplaced = place_scene(self.viewer, scene)
            self.adopt_layers(self._unplaced)
        self._placing.stop()
        self._drawing.start(0)

    def finish_placing(self) -> None:
        """Add the hidden layers now, and not between redraws."""
        while self._unplaced:
            self._place_next()

    def adopt_layers(self, unplaced: list[Callable[[], None]] | None = None) -> None:
        """Take up the scene of the newest slide layer, whoever added it."""
        slides = self.layers("slide")
        scene = slides[-1].metadata[SCENE] if slides else None
        if scene is self.scene:
            return
        if self._sharpening is not None:
            self._sharpening.cancel()
        last, was_unfamiliar = self.scene.card if self.scene else None, self.is_unfamiliar
        self.scene, self._unplaced = scene, unplaced or []
        self.live, self.chosen, self.regions = None, None, []
        tell(self, "")
        if scene is not None:
            remove_other_scenes(self.viewer, scene)
            for layer in filter(_is_foreign_image, self.viewer.layers):
                layer.visible = False
            self.viewer.canvas.overlays.scale_bar.visible = True
            self.viewer.canvas.overlays.scale_bar.box = True
            self.viewer.reset_view()
            self._sharpen(scene)
        is_alike = scene and last and (last, was_unfamiliar) == (scene.card, self.is_unfamiliar)
        if scene and scene.result:
            has_channel = self.look.channel in (None, *scene.result.channels)
            if not (is_alike and has_channel):
                self.look = replace(self.look, channel=first_channel(scene.result))
        self.scene_changed.emit()
        self.restyle(hidden=False)

    def layers(self, *roles: str) -> list[Any]:
        return [layer for role in roles for layer in layers_with(self.viewer, role)]

    def heatmaps(self) -> dict[str, Any]:
        return {layer.metadata[CHANNEL]: layer for layer in self.layers("heatmap")}

    def map_layer(self) -> Any | None:
        """The layer of the map that is chosen, whether or not it is hidden."""
        if self.live is not None:
            layers = self.layers("live") if self.live.map else []
        elif self.look.channel is None:
            layers = self.layers("explanation", "classes")
        else:
            return self.heatmaps().get(self.look.channel)
        return next(iter(layers), None)

    def restyle(self, **changes: Any) -> None:
        """Change some of the `MapStyle`."""
        self.look = look = replace(self.look, **changes)
        if self.live is None and self.map_layer() is None:
            self.finish_placing()
        self._lock_layers()
        chosen = self.map_layer()
        for layer in self.layers(*MAP_ROLES):
            as_outlines = look.outlines and layer.metadata[ROLE] != "explanation"
            visible = layer is chosen and not look.hidden and not as_outlines
            if layer.visible != visible:
                layer.visible = visible
        # The map of all classes has its faint cells in its own colours.
        opacity = look.opacity * (FAINT if self.is_unfamiliar and look.channel else 1)
        if chosen is not None and chosen.opacity != opacity:
            chosen.opacity = opacity
        # napari's own opacity slider acts on the active layer, which must then not be the slide.
        active = chosen if chosen is not None else next(iter(self.layers("slide")), None)
        if active is not None and self.viewer.layers.selection.active is not active:
            self.viewer.layers.selection.active = active
        self.look_changed.emit()

    def show_live(self, live: TaughtMaps | None) -> None:
        last, self.live = self.live, live
        if self.scene and live and live.map and not (last and last.map is live.map):
            draw_live_map(self.viewer, self.scene, live.map)
        self.restyle()

    def choose(self, box: Box | None, *, jump: bool = False) -> None:
        """Frame a tile, and with `jump` bring it to the middle among its neighbours."""
        self.chosen = box
        if jump and box is not None:
            assert self.scene is not None
            extent = np.minimum(np.multiply(box[2:], _TILES_IN_VIEW), self.scene.bounds[2:])
            zoom = min(self.viewport.size_px) / (extent * (self.scene.mpp or 1)).max()
            self.centre_on(np.add(box[:2], np.divide(box[2:], 2)))
            self.viewer.scene.camera.zoom = zoom
        self.marks_changed.emit()

    def centre_on(self, point_level0: Any) -> None:
        assert self.scene is not None
        self.viewer.scene.camera.center = tuple(self.scene.to_world(point_level0))

    def set_regions(self, regions: list[np.ndarray]) -> None:
        self.regions = regions
        self.marks_changed.emit()

    def _settle(self) -> None:
        layer, self._foreign = self._foreign, None
        if layer is not None and layer in self.viewer.layers and (self.scene or layer.rgb):
            self._take_over(Path(str(layer.source.path)))
        else:
            self.adopt_layers()

    def _take_over(self, path: Path) -> None:
        """Another reader has opened a file, which must not lie under the last slide's map."""
        try:
            scene = open_scene(path)
        except WsikitError:
            self.show(None)
            return
        for layer in list(filter(_is_foreign_image, self.viewer.layers)):
            if Path(layer.source.path) == path:
                self.viewer.layers.remove(layer)
        self.show(scene)

    def _place_next(self) -> None:
        if self._unplaced:
            active = self.viewer.layers.selection.active
            with plain_errors(self):
                self._unplaced.pop(0)()
            self.viewer.layers.selection.active = active
            self._lock_layers()
            self._placing.start(_BETWEEN_LAYERS_MS)

    def _lock_layers(self) -> None:
        """napari's keys could move a map off its tissue, or paint on it what would be lost."""
        for layer in self.viewer.layers:
            if SCENE in layer.metadata and layer.editable:
                layer.editable = False

    def _sharpen(self, scene: Scene) -> None:
        pyramid = scene.pyramid
        if pyramid is not None and pyramid.needs_sharpening:

            def work(progress: Progress) -> None:
                for done, total in pyramid.sharpen():
                    progress.advance("Overview", done, total)

            self._sharpening = Job(work)
            self._sharpening.advanced.connect(self._refresh_slide)
            self._sharpening.start()

    def _refresh_slide(self) -> None:
        for layer in self.layers("slide"):
            layer.refresh()

    def _timer(self, action: Callable[[], None]) -> QTimer:
        timer = QTimer(self)
        timer.setSingleShot(True)
        timer.timeout.connect(action)
        return timer

    def _on_inserted(self, event: Any) -> None:
        if _is_foreign_image(event.value):
            self._foreign = event.value
        self._settling.start(0)

    def _on_removed(self) -> None:
        self._settling.start(0)

    def _on_cursor(self) -> None:
        self.cursor_moved.emit()

    def _on_camera(self) -> None:
        self.camera_moved.emit()


def _is_foreign_image(layer: Any) -> bool:
    return isinstance(layer, Image) and SCENE not in layer.metadata and bool(layer.source.path)
