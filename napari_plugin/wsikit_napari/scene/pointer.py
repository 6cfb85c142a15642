"""What the mouse does on the slide: it moves the view, paints, or traces an outline."""

from typing import Literal

import numpy as np
from qtpy.QtCore import QCoreApplication, QEvent, QObject, QPointF, Qt, Signal
from qtpy.QtGui import QColor, QCursor, QMouseEvent, QPainter, QPen, QPixmap

from wsikit.results.pictures.colours import Colour
from wsikit_napari.scene.stage import Stage
from wsikit_napari.scene.viewport import canvas_of

Tool = Literal["move", "brush", "outline", "eraser"]
RADII_PX = 3, 60
_CLICK_PX = 4
_PRESSES = QEvent.Type.MouseButtonPress, QEvent.Type.MouseButtonDblClick


class Pointer(QObject):
    """With any tool but `move`, the left button draws and the others move the view.

    The brush keeps its size on the screen, so zooming out paints more at once.
    """

    clicked = Signal(float, float)
    traced = Signal(object, float)
    """A stroke's points (N, 2) and its radius, in level-0 pixels."""
    tool_changed = Signal()
    stroke_changed = Signal()

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._stage, self._canvas = stage, canvas_of(stage.viewer)
        self.tool: Tool = "move"
        self.colour: Colour = (0, 0, 0)
        self.radius_px = 14
        self.stroke: list[np.ndarray] = []
        self._pressed_at = self._dragged_to = np.zeros(2)
        self._canvas.installEventFilter(self)
        stage.scene_changed.connect(self.stroke.clear)

    def use(self, tool: Tool, colour: Colour = (0, 0, 0)) -> None:
        self.tool, self.colour = tool, colour
        self.stroke.clear()
        # While the window is busy, Qt would drop moves, and a curved stroke would cut corners.
        compress = Qt.ApplicationAttribute.AA_CompressHighFrequencyEvents
        QCoreApplication.setAttribute(compress, tool == "move")
        self._canvas.setCursor(self._cursor())
        self.tool_changed.emit()

    def resize(self, radius_px: int) -> None:
        self.radius_px = int(np.clip(radius_px, *RADII_PX))
        self.use(self.tool, self.colour)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if not isinstance(event, QMouseEvent) or self._stage.scene is None:
            return False
        at = np.array([event.position().x(), event.position().y()])
        viewport, is_left = self._stage.viewport, event.button() == Qt.MouseButton.LeftButton
        is_release = event.type() == QEvent.Type.MouseButtonRelease
        if event.type() in _PRESSES:
            self._pressed_at = self._dragged_to = at
            self._canvas.setFocus()
        if self.tool == "move":
            if is_release and is_left and np.abs(at - self._pressed_at).max() < _CLICK_PX:
                self.clicked.emit(*viewport.to_level0(at))
            return False
        if (is_left and not is_release) or self.stroke:
            self.stroke.append(viewport.to_level0(at))
            if is_left and is_release:
                points = np.array(self.stroke)
                self.stroke.clear()
                self.traced.emit(points, self.radius_px / viewport.scale.mean())
            self.stroke_changed.emit()
        elif event.buttons() != Qt.MouseButton.NoButton:
            middle = np.divide(viewport.size_px, 2)
            self._stage.centre_on(viewport.to_level0(middle + self._dragged_to - at))
            self._dragged_to = at
        return True

    def _cursor(self) -> QCursor:
        if self.tool in ("move", "outline"):
            shapes = Qt.CursorShape
            return QCursor(shapes.ArrowCursor if self.tool == "move" else shapes.CrossCursor)
        middle = self.radius_px + 3
        ring = QPixmap(2 * middle, 2 * middle)
        ring.fill(Qt.GlobalColor.transparent)
        painter = QPainter(ring)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        for colour, width in (((0, 0, 0), 4), (self.colour, 2)):
            painter.setPen(QPen(QColor(*colour), width))
            painter.drawEllipse(QPointF(middle, middle), self.radius_px, self.radius_px)
        painter.end()
        return QCursor(ring)
