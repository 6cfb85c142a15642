"""What the panels share: the scene on show, the style of its map, and what is marked on it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import napari
import numpy as np
from napari.layers import Image
from qtpy.QtCore import QObject, QTimer, Signal

from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.results.nuclei.table import Nuclei
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit.viewing.maps import FAINT, ClassMap, MapStyle, first_channel
from wsikit.viewing.nuclei import COARSEST_OUTLINED_MPP
from wsikit.viewing.scene import Scene, open_scene
from wsikit_napari.canvas.layer_list import (
    bring_up_to_date,
    pass_to_edited,
    place_scene,
    remove_other_scenes,
)
from wsikit_napari.canvas.layers import (
    HEATMAP,
    MAP_ROLES,
    ROLE,
    SCENE,
    LayerData,
    draw_taught_map,
    layers_with,
)
from wsikit_napari.canvas.world import Viewport, pixel_size, to_world
from wsikit_napari.qt.jobs import BackgroundJob
from wsikit_napari.qt.notice import plain_errors, tell
from wsikit_napari.qt.process import no_collecting

_TILES_IN_VIEW = 5
_FIRST_DRAW_MS = 800
_BETWEEN_LAYERS_MS = 30


class TaughtMaps(NamedTuple):
    """What teaching shows in place of a result's maps."""

    map: ClassMap | None = None
    examples: ClassMap | None = None


class Stage(QObject):
    """Shows one scene at a time, because a heatmap over another slide would mislead."""

    scene_changed = Signal()
    result_edited = Signal()
    """The scene is another object, with the same slide and view, whose result has new marks."""
    style_changed = Signal()
    marks_changed = Signal()
    camera_moved = Signal()
    cursor_moved = Signal()

    def __init__(self, viewer: napari.Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.scene: Scene | None = None
        self.style = MapStyle()
        self.taught: TaughtMaps | None = None
        self.nuclei: Nuclei | None = None
        """Those of the result or of a field that was tried, under the thresholds on show."""
        self._was_outlining = False
        self.chosen: Box | None = None
        """The tile that is framed."""
        self.regions: list[np.ndarray] = []
        """The outlines (points, 2) that the user has drawn to classify."""
        self._sharpening: BackgroundJob | None = None
        self._unplaced: list[Callable[[], None]] = []
        self._foreign_layer: Image | None = None
        self._placing = self._timer(self._place_next)
        # This fires once the waiting paints are done, which on a slow machine outlast any wait.
        self._drawing = self._timer(lambda: self._placing.start(_FIRST_DRAW_MS))
        # A reader adds its layers one by one, so they are looked at after the last.
        self._settling = self._timer(self._settle)
        # Adding a layer moves the camera, and no layer may be restyled in the middle of that.
        self._restyling = self._timer(self.restyle)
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
        return self.taught is None and self.result is not None and self.result.header.is_unfamiliar

    @property
    def outlined_nuclei(self) -> Nuclei | None:
        """The nuclei, while the view is so close that their outlines take the place of the map."""
        is_close = self.viewer.scene.camera.zoom * COARSEST_OUTLINED_MPP >= 1
        return self.nuclei if is_close and self.taught is None and not self.style.hidden else None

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
        """Show a scene, or nothing. Its hidden layers are added once it has been drawn."""
        with no_collecting():
            self._unplaced = place_scene(self.viewer, scene)
            self.adopt_layers(self._unplaced)
        self._placing.stop()
        self._drawing.start(0)

    def show_edited(self, scene: Scene, ready: LayerData | None) -> None:
        """Show the result after an edit, unless another is open by now. `ready` is a map of it."""
        assert scene.result is not None
        if self.scene is None or self.result is None or self.result.path != scene.result.path:
            return
        if scene.pyramid is not self.scene.pyramid:  # It was closed and opened again meanwhile.
            scene = replace(self.scene, result=scene.result)
            ready = None
        self.finish_placing()
        self.scene = scene
        pass_to_edited(self.viewer, scene, ready)
        for layer in self.layers("heatmap", "classes"):
            layer.events.visible.connect(self._update_visible_layers)
        self.result_edited.emit()
        self.restyle()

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
        self.style = replace(self.style, channel=self._channel_for(scene))
        self.scene = scene
        self._unplaced = unplaced or []
        self.taught = None
        self.nuclei = None
        self.chosen = None
        self.regions = []
        tell(self, "")
        if scene is not None:
            self._set_up_viewer(scene)
        self.scene_changed.emit()
        self.restyle(hidden=False)

    def layers(self, *roles: str) -> list[Any]:
        return [layer for role in roles for layer in layers_with(self.viewer, role)]

    def heatmaps(self) -> dict[str, Any]:
        """Return the heatmaps' layers by channel."""
        return {layer.metadata[HEATMAP].channel: layer for layer in self.layers("heatmap")}

    def map_layer(self) -> Any | None:
        """Return the layer of the map that is chosen, whether or not it is hidden."""
        if self.taught is not None:
            layers = self.layers("taught") if self.taught.map else []
        elif self.style.channel is None:
            layers = self.layers("explanation", "classes")
        else:
            return self.heatmaps().get(self.style.channel)
        return layers[0] if layers else None

    def shown_map(self) -> ClassMap | None:
        """Return the map on show as classes. A heatmap's class is what is over its threshold."""
        layer = self.map_layer()
        if layer is None or self.style.hidden or layer.metadata[ROLE] == "explanation":
            return None
        if self.outlined_nuclei is not None:
            return None
        if self.taught is not None:
            return self.taught.map
        if self.style.channel is None:
            return layer.metadata[SCENE].class_map
        return layer.metadata[HEATMAP].as_classes(*layer.contrast_limits)

    def restyle(self, **changes: Any) -> None:
        """Change some fields of the `MapStyle`, and bring the layers into line with it."""
        self.style = replace(self.style, **changes)
        if self.taught is None and self.map_layer() is None:
            self.finish_placing()
        self._lock_layers()
        chosen = self.map_layer()
        if chosen is not None:
            bring_up_to_date(chosen)
        self._was_outlining = self.outlined_nuclei is not None
        is_covered = self.style.hidden or self._was_outlining
        for layer in self.layers(*MAP_ROLES):
            is_outlined = self.style.outlines and layer.metadata[ROLE] != "explanation"
            visible = layer is chosen and not is_covered and not is_outlined
            if layer.visible != visible:
                layer.visible = visible
        opacity = self.style.opacity
        # Only a heatmap is faded here. The map of all classes has faint colours of its own.
        if self.is_unfamiliar and self.style.channel:
            opacity *= FAINT
        if chosen is not None and chosen.opacity != opacity:
            chosen.opacity = opacity
        # napari's own opacity slider acts on the active layer, which must then not be the slide.
        active = chosen if chosen is not None else next(iter(self.layers("slide")), None)
        if active is not None and self.viewer.layers.selection.active is not active:
            self.viewer.layers.selection.active = active
        self.style_changed.emit()

    def show_taught(self, taught: TaughtMaps | None) -> None:
        """Show teaching's maps in place of the result's, or with `None` go back to those."""
        last_map = self.taught.map if self.taught else None
        self.taught = taught
        if self.scene and taught and taught.map and taught.map is not last_map:
            draw_taught_map(self.viewer, self.scene, taught.map)
        self.restyle()

    def show_nuclei(self, nuclei: Nuclei | None) -> None:
        """Outline these nuclei whenever the view is close enough."""
        self.nuclei = nuclei
        self.restyle()

    def zoom_to_nuclei(self) -> None:
        """Come close enough for outlines, unless the view is so already."""
        camera = self.viewer.scene.camera
        camera.zoom = max(camera.zoom, 1)

    def choose(self, box: Box | None, *, jump: bool = False) -> None:
        """Frame a tile, and with `jump` bring it to the middle among its neighbours."""
        self.chosen = box
        if jump and box is not None:
            assert self.scene is not None
            extent_level0 = np.minimum(np.multiply(box[2:], _TILES_IN_VIEW), self.scene.bounds[2:])
            extent_world = extent_level0 * pixel_size(self.scene)
            zoom = min(self.viewport.size_px) / extent_world.max()
            self.centre_on((box.x + box.width / 2, box.y + box.height / 2))
            self.viewer.scene.camera.zoom = zoom
        self.marks_changed.emit()

    def centre_on(self, point_level0: Any) -> None:
        assert self.scene is not None
        self.viewer.scene.camera.center = tuple(to_world(self.scene, point_level0))

    def set_regions(self, regions: list[np.ndarray]) -> None:
        self.regions = regions
        self.marks_changed.emit()

    def _channel_for(self, scene: Scene | None) -> str | None:
        """Return the next scene's channel: the one on show, if its result is like this one."""
        channel = self.style.channel
        if scene is None or scene.result is None:
            return channel
        last_card = self.scene.card if self.scene else None
        is_same_model = last_card is not None and last_card == scene.card
        is_as_familiar = self.is_unfamiliar == scene.result.header.is_unfamiliar
        has_channel = channel is None or channel in scene.result.channels
        if is_same_model and is_as_familiar and has_channel:
            return channel
        return first_channel(scene.result)

    def _set_up_viewer(self, scene: Scene) -> None:
        remove_other_scenes(self.viewer, scene)
        for layer in self._foreign_images():
            layer.visible = False
        self.viewer.canvas.overlays.scale_bar.visible = True
        self.viewer.canvas.overlays.scale_bar.box = True
        self.viewer.reset_view()
        self._sharpen(scene)

    def _foreign_images(self) -> list[Image]:
        return [layer for layer in self.viewer.layers if _is_foreign_image(layer)]

    def _settle(self) -> None:
        """Respond to the layers that have come or gone since the last look."""
        layer = self._foreign_layer
        self._foreign_layer = None
        if layer is not None and layer in self.viewer.layers and (self.scene or layer.rgb):
            self._take_over(Path(str(layer.source.path)))
        else:
            self.adopt_layers()

    def _take_over(self, path: Path) -> None:
        """Show a file that another reader opened, which must not lie under the last slide's map."""
        try:
            scene = open_scene(path)
        except WsikitError:
            self.show(None)
            return
        for layer in self._foreign_images():
            if Path(str(layer.source.path)) == path:
                self.viewer.layers.remove(layer)
        self.show(scene)

    def _place_next(self) -> None:
        if not self._unplaced:
            return
        active = self.viewer.layers.selection.active
        add_layer = self._unplaced.pop(0)
        with plain_errors(self):
            add_layer()
        self.viewer.layers.selection.active = active
        self._lock_layers()
        self._placing.start(_BETWEEN_LAYERS_MS)

    def _update_visible_layers(self) -> None:
        """Keep napari's own list of layers from showing a map as it was before an edit."""
        for layer in self.layers("heatmap", "classes"):
            if layer.visible:
                bring_up_to_date(layer)

    def _lock_layers(self) -> None:
        """Keep napari's keys from moving a map off its tissue, or painting on it."""
        for layer in self.viewer.layers:
            if SCENE in layer.metadata and layer.editable:
                layer.editable = False

    def _sharpen(self, scene: Scene) -> None:
        pyramid = scene.pyramid
        if pyramid is None or not pyramid.needs_sharpening:
            return

        def work(progress: Progress) -> None:
            for done, total in pyramid.sharpen():
                progress.advance("Overview", done, total)

        self._sharpening = BackgroundJob(work)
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
            self._foreign_layer = event.value
        self._settling.start(0)

    def _on_removed(self) -> None:
        self._settling.start(0)

    def _on_cursor(self) -> None:
        self.cursor_moved.emit()

    def _on_camera(self) -> None:
        if self._was_outlining != (self.outlined_nuclei is not None):
            self._restyling.start(0)
        self.camera_moved.emit()


def _is_foreign_image(layer: Any) -> bool:
    """Whether a layer is an image that another plugin read from a file."""
    return isinstance(layer, Image) and SCENE not in layer.metadata and bool(layer.source.path)
