"""What the panels share: the scene on show, the map that is visible, and the chosen tile."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import napari
import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from wsikit.progress import Progress
from wsikit.results.ranking import tile_at
from wsikit.results.store import Result
from wsikit_napari.qt.jobs import Job, plain_errors
from wsikit_napari.qt.process import no_collecting
from wsikit_napari.scene.frames import frame_tiles
from wsikit_napari.scene.layers import CHANNEL, SCENE, layers_with
from wsikit_napari.scene.placement import place_scene, remove_other_scenes
from wsikit_napari.scene.scene import Scene, open_scene

_TILES_IN_VIEW = 5
_CLICK_PX = 4
_FIRST_DRAW_MS, _BETWEEN_LAYERS_MS = 800, 30


class Session(QObject):
    """One slide is on show at a time: a heatmap over another slide would mislead."""

    scene_changed = Signal()
    channel_changed = Signal()
    tile_changed = Signal()
    cursor_moved = Signal()

    def __init__(self, viewer: napari.Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.scene: Scene | None = None
        self.channel: str | None = None  # None for the predicted classes, or the explanation
        self.tile: int | None = None
        self._sharpening: Job | None = None
        self._unplaced: list[Callable[[], None]] = []
        self._placing = QTimer(self)
        self._placing.setSingleShot(True)
        self._placing.timeout.connect(self._place_next)
        # It fires once the waiting paints are done, which on a slow machine outlast any fixed wait.
        self._drawing = QTimer(self)
        self._drawing.setSingleShot(True)
        self._drawing.timeout.connect(lambda: self._placing.start(_FIRST_DRAW_MS))
        # A reader adds its layers one by one, so they are looked at after the last.
        self._settling = QTimer(self)
        self._settling.setSingleShot(True)
        self._settling.timeout.connect(self.adopt_layers)
        viewer.layers.events.inserted.connect(self._on_layers)
        viewer.layers.events.removed.connect(self._on_layers)
        viewer.cursor.events.position.connect(self._on_cursor)
        viewer.mouse_drag_callbacks.append(self._on_press)
        callbacks, press = viewer.mouse_drag_callbacks, self._on_press
        self.destroyed.connect(lambda: callbacks.remove(press))

    @property
    def result(self) -> Result | None:
        return self.scene.result if self.scene else None

    def open(self, path: Path) -> bool:
        """Show a slide or a result, or else say why not and return False."""
        with plain_errors():
            self.show(open_scene(path))
            return True
        return False

    def show(self, scene: Scene | None) -> None:
        with no_collecting():
            unplaced = place_scene(self.viewer, scene)
            self.adopt_layers()
        self._unplaced = unplaced
        self._placing.stop()
        self._drawing.start(0)

    def finish_placing(self) -> None:
        """Add the hidden layers now, and not between redraws."""
        while self._unplaced:
            self._place_next()

    def adopt_layers(self) -> None:
        """Take up the scene of the newest slide layer, whoever added it."""
        slides = self.layers("slide")
        scene = slides[-1].metadata[SCENE] if slides else None
        if scene is self.scene:
            return
        if self._sharpening is not None:
            self._sharpening.cancel()
        self.scene, self.tile, self._unplaced = scene, None, []
        if scene is not None:
            remove_other_scenes(self.viewer, scene)
            self._lock_labels()
            self.viewer.layers.selection.active = slides[-1]
            self.viewer.canvas.overlays.scale_bar.visible = True
            self.viewer.canvas.overlays.scale_bar.box = True
            self.viewer.reset_view()
            self._sharpen(scene)
        # Layers that are kept from the last slide also keep which of them is visible.
        shown = [name for name, layer in self.heatmaps().items() if layer.visible]
        self.channel = next(iter(shown), None)
        self.scene_changed.emit()
        self.channel_changed.emit()
        self.tile_changed.emit()

    def layers(self, role: str) -> list[Any]:
        return layers_with(self.viewer, role)

    def heatmaps(self) -> dict[str, Any]:
        return {layer.metadata[CHANNEL]: layer for layer in self.layers("heatmap")}

    def show_channel(self, channel: str | None) -> None:
        """Show one heatmap, or with None the predicted classes or the explanation."""
        self.finish_placing()
        self.channel = channel
        for name, layer in self.heatmaps().items():
            layer.visible = name == channel
        for layer in self.layers("classes"):
            layer.visible = channel is None and not self.layers("explanation")
        for layer in self.layers("explanation"):
            layer.visible = channel is None
        self.channel_changed.emit()

    def toggle_map(self) -> None:
        """Hide the colours to judge the tissue under them, or bring them back."""
        maps = self.layers("heatmap") + self.layers("classes") + self.layers("explanation")
        shown = [layer for layer in maps if layer.visible]
        for layer in shown:
            layer.visible = False
        if not shown:
            self.show_channel(self.channel)

    def choose_tile(self, tile: int | None, *, jump: bool = False) -> None:
        assert self.scene is not None
        assert self.result is not None
        self.tile = tile
        boxes = self.result.grid.select([] if tile is None else [tile]).boxes_level0
        frame_tiles(
            self.viewer, self.scene, "chosen tile", boxes, np.zeros((len(boxes), 3)), width=0.03
        )
        if jump and tile is not None:
            camera, corner, size = self.viewer.scene.camera, boxes[0, :2], boxes[0, 2:]
            across = min(_TILES_IN_VIEW, len(self.result.grid))
            extent = across * (size * (self.scene.mpp or 1)).max()
            camera.center = tuple(self.scene.to_world(corner + size / 2))
            camera.zoom = min(self.viewer.canvas.size) / extent
        self.tile_changed.emit()

    def _place_next(self) -> None:
        if self._unplaced:
            active = self.viewer.layers.selection.active
            with plain_errors():
                self._unplaced.pop(0)()
            self.viewer.layers.selection.active = active
            self._lock_labels()
            self._placing.start(_BETWEEN_LAYERS_MS)

    def _lock_labels(self) -> None:
        """Painting on them would look like a correction, and be lost."""
        for role in ("classes", "tissue mask", "unreadable"):
            for layer in self.layers(role):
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

    def _on_layers(self) -> None:
        self._settling.start(0)

    def _on_cursor(self) -> None:
        self.cursor_moved.emit()

    def _on_press(self, viewer: napari.Viewer, event: Any) -> Iterator[None]:
        """A click that is no drag, and no stroke of a drawing tool, chooses the tile under it."""
        pressed_at = np.array(event.pos)
        yield
        while event.type == "mouse_move":
            yield
        active = self.viewer.layers.selection.active
        is_click = np.abs(event.pos - pressed_at).max() < _CLICK_PX
        is_drawing = active is not None and active.mode != "pan_zoom"
        if is_click and not is_drawing and self.scene and self.result:
            self.choose_tile(tile_at(self.result, *self.scene.to_level0(event.position)))
