"""Where a slide's pixels are in napari's world, and on the screen.

The world is in µm, or in pixels for a slide with no resolution. Its points are (y, x), and its
origin is the centre of the first pixel.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from wsikit.slides.geometry import Box
from wsikit.viewing.scene import Scene

if TYPE_CHECKING:
    import napari
    from qtpy.QtWidgets import QWidget


def canvas_of(viewer: "napari.Viewer") -> "QWidget":
    """Return the widget that napari draws in, for which it has no public name."""
    return viewer.window._qt_viewer.canvas.native


def world_units(scene: Scene) -> tuple[str, str]:
    return ("µm", "µm") if scene.mpp else ("pixel", "pixel")


def pixel_size(scene: Scene) -> np.ndarray:
    """Return the width and height of a level-0 pixel in the world."""
    return np.array(scene.mpp or (1.0, 1.0))


def to_world(scene: Scene, point_level0: Any) -> np.ndarray:
    """Turn a level-0 (x, y) into the world's (y, x)."""
    x, y = (np.asarray(point_level0) - 0.5) * pixel_size(scene)
    return np.array([y, x])


def from_world(scene: Scene, point_world: Any) -> np.ndarray:
    """Turn a point of the world, whose last two axes are (y, x), into a level-0 (x, y)."""
    y, x = point_world[-2:]
    return np.array([x, y]) / pixel_size(scene) + 0.5


def placement(scene: Scene, box: Box, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the arguments that stretch a layer of this shape over a box."""
    rows, cols = shape[:2]
    cell_level0 = np.divide(box[2:], (cols, rows))
    cell_width, cell_height = (cell_level0 * pixel_size(scene)).tolist()
    first_centre = to_world(scene, box[:2] + cell_level0 / 2)
    return {
        "scale": [cell_height, cell_width],
        "translate": first_centre.tolist(),
        "units": world_units(scene),
    }


class Viewport(NamedTuple):
    """The level-0 box in view, and the size of the widget that shows it."""

    box: Box
    size_px: tuple[int, int]

    @classmethod
    def of(cls, viewer: "napari.Viewer", scene: Scene) -> Self:
        """Return what the viewer's canvas shows now."""
        camera = viewer.scene.camera
        canvas = canvas_of(viewer)
        size_px = max(canvas.width(), 1), max(canvas.height(), 1)
        extent = np.divide(size_px, camera.zoom) / pixel_size(scene)
        corner = from_world(scene, camera.center) - extent / 2
        return cls(Box(*corner.tolist(), *extent.tolist()), size_px)

    @property
    def scale(self) -> np.ndarray:
        """Screen pixels per level-0 pixel, across and down."""
        return np.divide(self.size_px, self.box[2:])

    def to_screen(self, points_level0: Any) -> np.ndarray:
        return np.subtract(points_level0, self.box[:2]) * self.scale

    def to_level0(self, points_px: Any) -> np.ndarray:
        return np.divide(points_px, self.scale) + self.box[:2]
