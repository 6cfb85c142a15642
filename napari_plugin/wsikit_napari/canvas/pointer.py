"""What the mouse does on the slide: it moves the view, paints, traces an outline or measures."""

from typing import Literal

import numpy as np
from qtpy.QtCore import QCoreApplication, QEvent, QObject, QPointF, Qt, Signal
from qtpy.QtGui import QColor, QCursor, QMouseEvent, QPainter, QPen, QPixmap

from wsikit.results.colours import Colour
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import canvas_of

Tool = Literal["move", "brush", "outline", "eraser", "ruler"]
LINE_TOOLS = "outline", "ruler"
"""The tools that draw a thin line."""
PAINTING_KEYS: dict[Tool, str] = {"move": "M", "brush": "B", "outline": "O", "eraser": "E"}
BLACK = 0, 0, 0
ERASER_COLOUR = 255, 255, 255
MIN_RADIUS_PX = 3
MAX_RADIUS_PX = 60
RADIUS_STEP_PX = 4
_FIRST_RADIUS_PX = 14
_RING_MARGIN_PX = 3
# A press and a release that are further apart than this are a drag.
_CLICK_PX = 4
_PRESSES = QEvent.Type.MouseButtonPress, QEvent.Type.MouseButtonDblClick


class Pointer(QObject):
    """The mouse on the canvas. With any tool but `move`, the left button draws and the others pan.

    The brush keeps its size on the screen, so zooming out paints more at once.
    """

    clicked = Signal(float, float)
    """A click's level-0 x and y."""
    traced = Signal(object, float)
    """A stroke's points (N, 2) and its radius, in level-0 pixels."""
    tool_changed = Signal()
    stroke_changed = Signal()

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._stage = stage
        self._canvas = canvas_of(stage.viewer)
        self.tool: Tool = "move"
        self.colour: Colour = BLACK
        self.radius_px = _FIRST_RADIUS_PX
        self.stroke: list[np.ndarray] = []
        """The level-0 points of the stroke that is being drawn."""
        self._pressed_at = np.zeros(2)
        self._dragged_to = np.zeros(2)
        self._canvas.installEventFilter(self)
        stage.scene_changed.connect(self.stroke.clear)

    def use(self, tool: Tool, colour: Colour = BLACK) -> None:
        self.tool = tool
        self.colour = colour
        self.stroke.clear()
        # While the window is busy, Qt would drop moves, and a curved stroke would cut corners.
        compress = Qt.ApplicationAttribute.AA_CompressHighFrequencyEvents
        QCoreApplication.setAttribute(compress, tool == "move")
        self._canvas.setCursor(self._cursor())
        self.tool_changed.emit()

    def resize(self, radius_px: int) -> None:
        self.radius_px = int(np.clip(radius_px, MIN_RADIUS_PX, MAX_RADIUS_PX))
        self.use(self.tool, self.colour)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Handle the mouse, and return whether napari is kept from seeing the event."""
        if not isinstance(event, QMouseEvent) or self._stage.scene is None:
            return False
        position = np.array([event.position().x(), event.position().y()])
        if event.type() in _PRESSES:
            self._pressed_at = position
            self._dragged_to = position
            self._canvas.setFocus()
        is_left = event.button() == Qt.MouseButton.LeftButton
        is_release = event.type() == QEvent.Type.MouseButtonRelease
        if self.tool == "move":
            has_moved = np.abs(position - self._pressed_at).max() >= _CLICK_PX
            if is_left and is_release and not has_moved:
                self.clicked.emit(*self._stage.viewport.to_level0(position))
            return False
        if self.stroke or (is_left and not is_release):
            self._draw_to(position, is_last=is_left and is_release)
        elif event.buttons() != Qt.MouseButton.NoButton:
            self._pan_to(position)
        return True

    def _draw_to(self, position: np.ndarray, is_last: bool) -> None:
        viewport = self._stage.viewport
        if self.tool == "ruler":
            del self.stroke[1:]
        self.stroke.append(viewport.to_level0(position))
        if is_last:
            points = np.array(self.stroke)
            self.stroke.clear()
            self.traced.emit(points, self.radius_px / viewport.scale.mean())
        self.stroke_changed.emit()

    def _pan_to(self, position: np.ndarray) -> None:
        viewport = self._stage.viewport
        middle = np.divide(viewport.size_px, 2)
        self._stage.centre_on(viewport.to_level0(middle + self._dragged_to - position))
        self._dragged_to = position

    def _cursor(self) -> QCursor:
        if self.tool == "move":
            return QCursor(Qt.CursorShape.ArrowCursor)
        if self.tool in LINE_TOOLS:
            return QCursor(Qt.CursorShape.CrossCursor)
        middle = self.radius_px + _RING_MARGIN_PX
        ring = QPixmap(2 * middle, 2 * middle)
        ring.fill(Qt.GlobalColor.transparent)
        painter = QPainter(ring)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        for colour, width_px in ((BLACK, 4), (self.colour, 2)):
            painter.setPen(QPen(QColor(*colour), width_px))
            painter.drawEllipse(QPointF(middle, middle), self.radius_px, self.radius_px)
        painter.end()
        return QCursor(ring)
