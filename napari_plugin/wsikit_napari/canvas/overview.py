"""The whole slide in the canvas's corner, with the part in view framed. A click goes there."""

from qtpy.QtCore import QEvent, QObject, QRectF, Qt
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPen, QPixmap
from qtpy.QtWidgets import QWidget

from wsikit.slides.geometry import Box
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import Viewport, canvas_of
from wsikit_napari.qt.widgets import pixmap

_LONGEST_PX = 170
_SHORTEST_PX = 8
_MARGIN_PX = 8
_FRAME_PX = 2


class Overview(QWidget):
    """A small picture of the slide and its map, which is hidden while all the slide is in view."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(canvas_of(stage.viewer))
        self._stage = stage
        self._map: tuple[QPixmap, Box] | None = None
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.parentWidget().installEventFilter(self)
        stage.scene_changed.connect(self._place)
        stage.camera_moved.connect(self._place)
        stage.style_changed.connect(self._follow_style)
        self.hide()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._place()
        return False

    def paintEvent(self, event: QEvent) -> None:
        scene = self._stage.scene
        if scene is None:
            return
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.fillRect(self.rect(), QColor("grey"))
        thumbnail = scene.thumbnail()
        self._draw_picture(painter, pixmap(thumbnail.values), thumbnail.box)
        if self._map is not None:
            painter.setOpacity(self._stage.style.opacity)
            self._draw_picture(painter, *self._map)
            painter.setOpacity(1)
        painter.setPen(QPen(QColor("black"), _FRAME_PX))
        painter.drawRect(self.rect())
        painter.setPen(QPen(QColor("red"), _FRAME_PX))
        painter.drawRect(self._rectangle(self._stage.viewport.box))
        painter.end()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        position = event.position().x(), event.position().y()
        self._stage.centre_on(self._viewport.to_level0(position))

    mouseMoveEvent = mouseReleaseEvent = mousePressEvent

    @property
    def _viewport(self) -> Viewport:
        """Where the slide's pixels are in this widget."""
        assert self._stage.scene is not None
        return Viewport(self._stage.scene.bounds, (self.width(), self.height()))

    def _rectangle(self, box: Box) -> QRectF:
        left, top = self._viewport.to_screen(box[:2])
        width, height = self._viewport.scale * box[2:]
        return QRectF(left, top, width, height)

    def _draw_picture(self, painter: QPainter, picture: QPixmap, box: Box) -> None:
        painter.drawPixmap(self._rectangle(box), picture, QRectF(picture.rect()))

    def _follow_style(self) -> None:
        shown = self._stage.shown_map()
        self._map = (
            (pixmap(shown.reduced(2 * _LONGEST_PX).rgba()), shown.cells.box) if shown else None
        )
        self.update()

    def _place(self) -> None:
        scene = self._stage.scene
        if scene is None:
            self.hide()
            return
        width, height = scene.picture_size(scene.bounds, _LONGEST_PX)
        width = max(width, _SHORTEST_PX)
        height = max(height, _SHORTEST_PX)
        left = self.parentWidget().width() - width - _MARGIN_PX
        self.setGeometry(left, _MARGIN_PX, width, height)
        in_view = self._rectangle(self._stage.viewport.box)
        in_view.adjust(-_FRAME_PX, -_FRAME_PX, _FRAME_PX, _FRAME_PX)
        self.setVisible(not in_view.contains(QRectF(self.rect())))
        self.update()
