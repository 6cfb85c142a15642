"""Rulers, measured outlines and a hot spot, drawn over the slide with their sizes beside them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from qtpy.QtCore import QEvent, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF, QTransform

from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.viewing.measuring import outline_area, ruler_length
from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.sheet import Sheet
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import Viewport

WHITE = QColor("white")
CHOSEN = QColor("#FFE14D")
HOT = QColor("#5BE3FF")
ABSENT = QColor("#B0B0B0")
_CAPTION_BACKGROUND = QColor(30, 32, 38, 215)
_CAPTION_MARGIN_PX = 4
_CAPTION_RISE_PX = 14
_LONGEST_CAPTION_PX = 220
_END_PX = 3


class Gauge(NamedTuple):
    """A line or an area in level-0 pixels, and the words that go with it."""

    shape: shapely.Geometry
    caption: str
    colour: QColor = WHITE
    is_core: bool = False
    """A core is named in its middle, since its rim is also its neighbour's."""


class Gauges(Sheet):
    """The sheet of the rulers and outlines, which is shown while the user measures."""

    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__(stage, pointer)
        self.gauges: Sequence[Gauge] = ()
        self._paths: list[QPainterPath] = []
        self.hide()

    def set_gauges(self, gauges: Sequence[Gauge]) -> None:
        self.gauges = gauges
        self._paths = [_path(gauge.shape) for gauge in gauges]
        self.update()

    def live_caption(self) -> str:
        """Return the size of the ruler or the outline that is being drawn, if one is."""
        scene = self._stage.scene
        points = np.array(self._pointer.stroke)
        if scene is None or len(points) < 2:
            return ""
        if self._pointer.tool == "ruler":
            return ruler_length(points, scene.mpp)
        return outline_area(polygon(points), scene.mpp)

    def paintEvent(self, event: QEvent) -> None:
        if self._stage.scene is None:
            return
        viewport = self._stage.viewport
        across, down = viewport.scale.tolist()
        to_screen = QTransform().scale(across, down).translate(-viewport.box.x, -viewport.box.y)
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        paths = [to_screen.map(path) for path in self._paths]
        for gauge, path in zip(self.gauges, paths, strict=True):
            if gauge.shape.geom_type == "LineString":
                _add_ends(path, viewport, gauge.shape)
            painter.strokePath(path, QPen(QColor("black"), 4))
            painter.strokePath(path, QPen(gauge.colour, 2))
        self._draw_captions(painter, paths)
        live_caption = self.live_caption()
        if live_caption:
            x, y = viewport.to_screen(self._pointer.stroke[-1]).tolist()
            box = self._caption_box(painter, live_caption, QPointF(x, y - 2 * _CAPTION_RISE_PX))
            _draw_caption(painter, box, live_caption, CHOSEN)
        painter.end()

    def _draw_captions(self, painter: QPainter, paths: Sequence[QPainterPath]) -> None:
        """Caption the gauges in view, the last first, and skip any that would cover another."""
        taken: list[QRectF] = []
        for gauge, path in reversed(list(zip(self.gauges, paths, strict=True))):
            extent = path.boundingRect().intersected(QRectF(self.rect()))
            if extent.isEmpty():
                continue
            caption = painter.fontMetrics().elidedText(
                gauge.caption, Qt.TextElideMode.ElideMiddle, _LONGEST_CAPTION_PX
            )
            for middle in _caption_places(gauge, extent):
                box = self._caption_box(painter, caption, middle)
                if not any(box.intersects(other) for other in taken):
                    taken.append(box)
                    _draw_caption(painter, box, caption, gauge.colour)
                    break

    def _caption_box(self, painter: QPainter, caption: str, middle: QPointF) -> QRectF:
        """Return the box for a caption round a point, moved into the canvas if need be."""
        metrics = painter.fontMetrics()
        width = metrics.horizontalAdvance(caption) + 2 * _CAPTION_MARGIN_PX
        height = metrics.height() + _CAPTION_MARGIN_PX
        left = min(max(middle.x() - width / 2, 0), self.width() - width)
        top = min(max(middle.y() - height / 2, 0), self.height() - height)
        return QRectF(left, top, width, height)


def _caption_places(gauge: Gauge, extent: QRectF) -> list[QPointF]:
    """Return where a gauge's caption may go on the screen, the best place first."""
    middle = extent.center()
    if gauge.is_core:
        return [middle]
    if gauge.shape.area:
        return [QPointF(middle.x(), extent.top()), QPointF(middle.x(), extent.bottom()), middle]
    return [middle - QPointF(0, rises * _CAPTION_RISE_PX) for rises in (1, -1, 3, -3)]


def _draw_caption(painter: QPainter, box: QRectF, caption: str, colour: QColor) -> None:
    painter.fillRect(box, _CAPTION_BACKGROUND)
    painter.setPen(colour)
    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, caption)


def _path(shape: shapely.Geometry) -> QPainterPath:
    lines = shapely.get_rings(shapely.get_parts(shape)) if shape.area else [shape]
    path = QPainterPath()
    for line in lines:
        points = shapely.get_coordinates(line).tolist()
        path.addPolygon(QPolygonF([QPointF(x, y) for x, y in points]))
    return path


def _add_ends(path: QPainterPath, viewport: Viewport, ruler: shapely.Geometry) -> None:
    for x, y in viewport.to_screen(shapely.get_coordinates(ruler)).tolist():
        path.addEllipse(QPointF(x, y), _END_PX, _END_PX)
