"""The whole slide in the canvas's corner, with the part in view framed. A click goes there."""

import numpy as np
from qtpy.QtCore import QEvent, QObject, QRectF, Qt
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPen, QPixmap
from qtpy.QtWidgets import QWidget

from wsikit.slides.geometry import Box
from wsikit_napari.qt.widgets import pixmap
from wsikit_napari.scene.legend import shown_map
from wsikit_napari.scene.stage import Stage
from wsikit_napari.scene.viewport import Viewport, canvas_of

_SIDE_PX, _MARGIN_PX = 170, 8


class Overview(QWidget):
    """It stays out of the way while all of the slide is in view."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(canvas_of(stage.viewer))
        self._stage = stage
        self._map: tuple[QPixmap, Box] | None = None
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.parentWidget().installEventFilter(self)
        stage.scene_changed.connect(self._place)
        stage.camera_moved.connect(self._place)
        stage.look_changed.connect(self._follow_look)
        self.hide()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._place()
        return False

    def paintEvent(self, event: QEvent) -> None:
        if (scene := self._stage.scene) is None:
            return
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        pixels, box = scene.whole()
        painter.fillRect(self.rect(), QColor("grey"))
        picture = pixmap(pixels)
        painter.drawPixmap(self._rectangle(box), picture, QRectF(picture.rect()))
        if self._map is not None:
            picture, box = self._map
            painter.setOpacity(self._stage.look.opacity)
            painter.drawPixmap(self._rectangle(box), picture, QRectF(picture.rect()))
            painter.setOpacity(1)
        painter.setPen(QPen(QColor("black"), 2))
        painter.drawRect(self.rect())
        painter.setPen(QPen(QColor("red"), 2))
        painter.drawRect(self._rectangle(self._stage.viewport.box))
        painter.end()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._stage.centre_on(self._whole.to_level0((event.position().x(), event.position().y())))

    mouseMoveEvent = mouseReleaseEvent = mousePressEvent

    @property
    def _whole(self) -> Viewport:
        assert self._stage.scene is not None
        return Viewport(self._stage.scene.bounds, (self.width(), self.height()))

    def _rectangle(self, box: Box) -> QRectF:
        return QRectF(*self._whole.to_screen(box[:2]), *(self._whole.scale * box[2:]))

    def _follow_look(self) -> None:
        shown = shown_map(self._stage)
        self._map = (pixmap(shown.rgba()), shown.cells.box) if shown else None
        self.update()

    def _place(self) -> None:
        scene = self._stage.scene
        if scene is None:
            self.hide()
            return
        extent = np.multiply(scene.bounds[2:], scene.mpp or 1)
        width, height = (extent / extent.max() * _SIDE_PX).round().clip(8).astype(int).tolist()
        self.setGeometry(
            self.parentWidget().width() - width - _MARGIN_PX, _MARGIN_PX, width, height
        )
        in_view = self._rectangle(self._stage.viewport.box).adjusted(-2, -2, 2, 2)
        self.setVisible(not in_view.contains(QRectF(self.rect())))
        self.update()
