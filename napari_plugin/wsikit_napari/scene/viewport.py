"""Where the slide's pixels are on the screen."""

from typing import Any, NamedTuple, Self

import napari
import numpy as np
from qtpy.QtWidgets import QWidget

from wsikit.slides.geometry import Box
from wsikit_napari.scene.scene import Scene


def canvas_of(viewer: napari.Viewer) -> QWidget:
    """napari has no public name for the widget that it draws in."""
    return viewer.window._qt_viewer.canvas.native


class Viewport(NamedTuple):
    """The level-0 box in view, and the canvas's size."""

    box: Box
    size_px: tuple[int, int]

    @classmethod
    def of(cls, viewer: napari.Viewer, scene: Scene) -> Self:
        camera, canvas = viewer.scene.camera, canvas_of(viewer)
        size = max(canvas.width(), 1), max(canvas.height(), 1)
        extent = np.divide(size, camera.zoom) / (scene.mpp or 1)
        corner = scene.to_level0(camera.center) - extent / 2
        return cls(Box(*corner.tolist(), *extent.tolist()), size)

    @property
    def scale(self) -> np.ndarray:
        """Screen pixels per level-0 pixel, across and down."""
        return np.divide(self.size_px, self.box[2:])

    def to_screen(self, points_level0: Any) -> np.ndarray:
        return np.subtract(points_level0, self.box[:2]) * self.scale

    def to_level0(self, points_px: Any) -> np.ndarray:
        return np.divide(points_px, self.scale) + self.box[:2]
