"""Lines over the slide: outlines, examples, regions and the chosen tile.

They are drawn in screen pixels, so they keep their width at every zoom, and cost the same for any
number of tiles.
"""

from collections.abc import Iterable

import numpy as np
import shapely
from qtpy.QtCore import QEvent, QObject, QPointF, Qt
from qtpy.QtGui import QColor, QImage, QPainter, QPainterPath, QPen, QPixmap, QPolygonF
from qtpy.QtWidgets import QWidget

from wsikit_napari.scene.class_map import ClassMap
from wsikit_napari.scene.legend import draw_legend, shown_map
from wsikit_napari.scene.pointer import Pointer
from wsikit_napari.scene.stage import Stage
from wsikit_napari.scene.viewport import Viewport, canvas_of

_NOT_EXAMINED = QColor(60, 60, 60, 110)
_BLACK = 255  # The last entry of an 8-bit picture's table.


class Marks(QWidget):
    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        canvas = canvas_of(stage.viewer)
        super().__init__(canvas)
        self._stage, self._pointer = stage, pointer
        self.welcome = ""
        """What an empty canvas says, where napari's own words are turned off."""
        self._map: ClassMap | None = None
        self._drawn: tuple[Viewport, QPixmap] | None = None
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet("background: transparent; color: #AAA")
        self.resize(canvas.size())
        canvas.installEventFilter(self)
        stage.look_changed.connect(self._follow_look)
        stage.marks_changed.connect(self._redraw)
        stage.camera_moved.connect(self.update)
        pointer.stroke_changed.connect(self.update)
        self.show()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self.resize(event.size())
        return False

    def paintEvent(self, event: QEvent) -> None:
        if self._stage.scene is None:
            if not self._stage.viewer.layers:
                QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, self.welcome)
            return
        viewport = self._stage.viewport
        if self._drawn is None or self._drawn[0] != viewport:
            self._drawn = viewport, self._draw(viewport)
        painter = QPainter(self)
        painter.drawPixmap(0, 0, self._drawn[1])
        if pointer := self._pointer if self._pointer.stroke else None:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            is_line = pointer.tool == "outline"
            ink = QColor(*pointer.colour, 255 if is_line else 150)
            pen = QPen(ink, 3 if is_line else 2 * pointer.radius_px)
            pen.setCapStyle(Qt.PenCapStyle.RoundCap)
            pen.setJoinStyle(Qt.PenJoinStyle.RoundJoin)
            painter.setPen(pen)
            painter.drawPolyline(_polygon(viewport.to_screen(pointer.stroke)))
        painter.end()

    def _follow_look(self) -> None:
        self._map = shown_map(self._stage)
        self._redraw()

    def _redraw(self) -> None:
        self._drawn = None
        self.update()

    def _draw(self, viewport: Viewport) -> QPixmap:
        stage = self._stage
        assert stage.scene is not None
        sheet = QPixmap(self.size() * self.devicePixelRatioF())
        sheet.setDevicePixelRatio(self.devicePixelRatioF())
        sheet.fill(Qt.GlobalColor.transparent)
        painter = QPainter(sheet)
        painter.setFont(self.font())
        if self._map and stage.look.outlines:
            painter.drawImage(0, 0, _borders(self._map, viewport, 2, edged=False))
        if stage.live and stage.live.examples and not stage.look.hidden:
            painter.drawImage(0, 0, _borders(stage.live.examples, viewport, 4, edged=True))
        examined = None if stage.live else stage.scene.examined
        if examined is not None:
            rings = shapely.get_rings(shapely.get_parts(examined))
            inside = _path(viewport, map(shapely.get_coordinates, rings))
            outside = QPainterPath(inside)
            outside.addRect(0, 0, *viewport.size_px)
            painter.fillPath(outside, _NOT_EXAMINED)
            _trace(painter, inside)
        _trace(painter, _path(viewport, stage.regions))
        if stage.chosen is not None:
            corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * stage.chosen[2:]
            _trace(painter, _path(viewport, [corners + stage.chosen[:2]]))
        draw_legend(painter, stage, self._map, examined is not None)
        painter.end()
        return sheet


def _borders(classes: ClassMap, viewport: Viewport, width_px: int, edged: bool) -> QImage:
    """A band inside the border of each class's areas, in its colour, and perhaps a black edge."""
    cells, box = classes.cells
    seen = np.pad((cells + 1).clip(0, _BLACK - 1).astype(np.uint8), 1)
    for axis, (count, length) in enumerate(zip(cells.shape[::-1], viewport.size_px, strict=True)):
        screen = np.arange(-width_px, length + width_px) + 0.5
        level0 = viewport.box[axis] + screen / viewport.scale[axis]
        index = np.floor((level0 - box[axis]) / box[axis + 2] * count).clip(-1, count)
        seen = seen.take(index.astype(int) + 1, axis=1 - axis)
    width, height = viewport.size_px

    def shifted(down: int, across: int) -> np.ndarray:
        return seen[width_px + down :, width_px + across :][:height, :width]

    def near_a_border(by: int) -> np.ndarray:
        steps = (by, by), (by, -by), (-by, by), (-by, -by)
        return np.logical_or.reduce([shifted(*step) != shifted(0, 0) for step in steps])

    picture = shifted(0, 0) * near_a_border(width_px)
    if edged:
        picture[near_a_border(1) & (shifted(0, 0) == 0)] = _BLACK
    image = QImage(picture.tobytes(), width, height, width, QImage.Format.Format_Indexed8).copy()
    table = [0, *(QColor(*colour).rgba() for colour in classes.colours.values())]
    image.setColorTable((table + [QColor("black").rgba()] * 256)[:256])
    return image


def _polygon(points_px: np.ndarray) -> QPolygonF:
    return QPolygonF([QPointF(x, y) for x, y in points_px.tolist()])


def _path(viewport: Viewport, rings: Iterable[np.ndarray]) -> QPainterPath:
    path = QPainterPath()
    for ring in rings:
        path.addPolygon(_polygon(viewport.to_screen(ring)))
        path.closeSubpath()
    return path


def _trace(painter: QPainter, path: QPainterPath) -> None:
    """A white line on a black one shows on any stain, and is no class's colour."""
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.strokePath(path, QPen(QColor("black"), 4))
    painter.strokePath(path, QPen(QColor("white"), 2))
