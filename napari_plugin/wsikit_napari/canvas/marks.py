"""What is drawn over the slide: outlines, nuclei, hatching, examples, regions and the legend.

They are drawn in screen pixels, so they keep their width at every zoom, and cost the same for any
number of tiles.
"""

from collections.abc import Iterable

import numpy as np
import shapely
from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QColor, QImage, QPainter, QPainterPath, QPen, QPixmap, QPolygonF

from wsikit.results.maps.raster import Placed, Raster
from wsikit.results.pictures.key import NOT_EXAMINED_COLOUR
from wsikit.results.pictures.nuclei import outline_pixels
from wsikit.results.pictures.painting import hatching
from wsikit.slides.geometry import Box
from wsikit.viewing.editing import edited_area
from wsikit.viewing.legend import LegendLine, legend_lines, nucleus_lines
from wsikit.viewing.maps import ClassMap, unexamined_pixels
from wsikit_napari.canvas.pointer import LINE_TOOLS, Pointer
from wsikit_napari.canvas.sheet import Sheet
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import Viewport
from wsikit_napari.qt.widgets import pixmap

_NOT_EXAMINED = QColor(60, 60, 60, 110)
_HATCH_VEIL = QColor(255, 255, 255, 50)
_HATCH_ALPHA = 170
_HATCH_LINE_PX = 2
_MAP_BORDER_PX = 2
_EXAMPLE_BORDER_PX = 4
_OUTLINE_PEN_PX = 3
_ZOOM_FOR_THICK_NUCLEI = 2.5
_BRUSH_ALPHA = 150
# Borders are an 8-bit picture, in which 0 is clear, the classes count from 1, and this is black.
_BLACK_INDEX = 255

_LEGEND_BACKGROUND = QColor(30, 32, 38, 215)
_MARGIN_PX = 8
_SWATCH_PX = 12
_SWATCH_INDENT_PX = 18
_LONGEST_LINE_PX = 260


class Marks(Sheet):
    """The sheet of all that is drawn with the map."""

    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__(stage, pointer)
        self.welcome = ""
        """What an empty canvas says, where napari's own words are turned off."""
        self._map: ClassMap | None = None
        # The marks are kept as a picture, so that following a stroke costs little.
        self._sheet = QPixmap()
        self._sheet_viewport: Viewport | None = None
        stage.style_changed.connect(self._follow_style)
        stage.marks_changed.connect(self._redraw)
        self.show()

    def paintEvent(self, event: QEvent) -> None:
        if self._stage.scene is None:
            if not self._stage.viewer.layers:
                QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, self.welcome)
            return
        viewport = self._stage.viewport
        if viewport != self._sheet_viewport:
            self._sheet = self._draw_sheet(viewport)
            self._sheet_viewport = viewport
        painter = QPainter(self)
        painter.drawPixmap(0, 0, self._sheet)
        if self._pointer.stroke:
            _draw_stroke(painter, viewport, self._pointer)
        painter.end()

    def _follow_style(self) -> None:
        self._map = self._stage.shown_map()
        self._redraw()

    def _redraw(self) -> None:
        self._sheet_viewport = None
        self.update()

    def _draw_sheet(self, viewport: Viewport) -> QPixmap:
        stage = self._stage
        assert stage.scene is not None
        sheet = QPixmap(self.size() * self.devicePixelRatioF())
        sheet.setDevicePixelRatio(self.devicePixelRatioF())
        sheet.fill(Qt.GlobalColor.transparent)
        painter = QPainter(sheet)
        painter.setFont(self.font())
        if self._map and stage.style.outlines:
            painter.drawImage(0, 0, _borders(self._map, viewport, _MAP_BORDER_PX, edged=False))
        if stage.taught and stage.taught.examples and not stage.style.hidden:
            examples = _borders(stage.taught.examples, viewport, _EXAMPLE_BORDER_PX, edged=True)
            painter.drawImage(0, 0, examples)
        nuclei = stage.outlined_nuclei
        if nuclei is not None:
            line_px = 2 if stage.viewer.scene.camera.zoom >= _ZOOM_FOR_THICK_NUCLEI else 1
            screen = _screen(viewport, margin_px=0)
            outlines = outline_pixels(nuclei, screen, line_px, by_class=stage.style.by_class)
            painter.drawPixmap(0, 0, pixmap(outlines))
        is_of_result = stage.taught is None
        if is_of_result and stage.result is not None and not stage.style.hidden:
            unexamined = unexamined_pixels(stage.result)
            if unexamined is not None:
                painter.drawImage(0, 0, _hatched(unexamined, viewport))
            edited = edited_area(stage.result)
            if edited is not None:
                painter.drawImage(0, 0, _borders(edited, viewport, _MAP_BORDER_PX, edged=True))
        if is_of_result and stage.scene.examined is not None:
            _darken_outside(painter, viewport, stage.scene.examined)
        _trace(painter, _path(viewport, stage.regions))
        if stage.chosen is not None:
            _trace(painter, _path(viewport, [_corners(stage.chosen)]))
        lines = legend_lines(stage.scene, self._map, stage.style, is_of_result=is_of_result)
        if nuclei is not None:
            lines = nucleus_lines(nuclei, stage.style) + lines
        if lines:
            _draw_legend(painter, lines)
        painter.end()
        return sheet


def _draw_stroke(painter: QPainter, viewport: Viewport, pointer: Pointer) -> None:
    if pointer.tool in LINE_TOOLS:
        pen = QPen(QColor(*pointer.colour), _OUTLINE_PEN_PX)
    else:
        pen = QPen(QColor(*pointer.colour, _BRUSH_ALPHA), 2 * pointer.radius_px)
    pen.setCapStyle(Qt.PenCapStyle.RoundCap)
    pen.setJoinStyle(Qt.PenJoinStyle.RoundJoin)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(pen)
    painter.drawPolyline(_polygon(viewport.to_screen(pointer.stroke)))


def _darken_outside(painter: QPainter, viewport: Viewport, area: shapely.Geometry) -> None:
    rings = shapely.get_rings(shapely.get_parts(area))
    inside = _path(viewport, [shapely.get_coordinates(ring) for ring in rings])
    outside = QPainterPath(inside)
    outside.addRect(0, 0, *viewport.size_px)
    painter.fillPath(outside, _NOT_EXAMINED)
    _trace(painter, inside)


def _draw_legend(painter: QPainter, lines: list[LegendLine]) -> None:
    """Draw the lines in a dark box in the canvas's top left corner."""
    metrics = painter.fontMetrics()
    texts = []
    indents = []
    width = 0
    for line in lines:
        text = metrics.elidedText(line.words, Qt.TextElideMode.ElideMiddle, _LONGEST_LINE_PX)
        indent = _SWATCH_INDENT_PX if line.colour else 0
        width = max(width, indent + metrics.horizontalAdvance(text))
        texts.append(text)
        indents.append(indent)
    line_px = metrics.height() + 2
    height = line_px * len(lines) + _MARGIN_PX
    painter.fillRect(_MARGIN_PX, _MARGIN_PX, width + 2 * _MARGIN_PX, height, _LEGEND_BACKGROUND)

    painter.setPen(QColor("white"))
    left = 2 * _MARGIN_PX
    top = _MARGIN_PX + 5
    for line, text, indent in zip(lines, texts, indents, strict=True):
        if line.colour:
            painter.fillRect(left, top + 1, _SWATCH_PX, _SWATCH_PX, QColor(*line.colour))
        painter.drawText(left + indent, top + metrics.ascent(), text)
        top += line_px


def _borders(classes: ClassMap, viewport: Viewport, border_px: int, edged: bool) -> QImage:
    """Return a band of each class's colour inside its border, with a black line if `edged`."""
    width, height = viewport.size_px
    on_screen = _classes_on_screen(classes.cells, viewport, margin_px=border_px)

    def shifted(down: int, across: int) -> np.ndarray:
        top = border_px + down
        left = border_px + across
        return on_screen[top : top + height, left : left + width]

    def near_a_border(reach: int) -> np.ndarray:
        diagonals = (reach, reach), (reach, -reach), (-reach, reach), (-reach, -reach)
        return np.logical_or.reduce([shifted(*step) != shifted(0, 0) for step in diagonals])

    picture = shifted(0, 0) * near_a_border(border_px)
    if edged:
        picture[near_a_border(1) & (shifted(0, 0) == 0)] = _BLACK_INDEX
    image = QImage(picture.tobytes(), width, height, width, QImage.Format.Format_Indexed8).copy()
    colour_table = [0] + [QColor("black").rgba()] * _BLACK_INDEX
    for index, colour in zip(range(1, _BLACK_INDEX), classes.colours.values(), strict=False):
        colour_table[index] = QColor(*colour).rgba()
    image.setColorTable(colour_table)
    return image


def _classes_on_screen(cells: Placed, viewport: Viewport, margin_px: int) -> np.ndarray:
    """Return the class under each pixel of the screen and of a margin round it, with 0 for none."""
    indices = _screen(viewport, margin_px).nearest(*cells, outside=-1) + 1
    return np.minimum(indices.astype(np.int16), _BLACK_INDEX - 1).astype(np.uint8)


def _hatched(mask: Placed, viewport: Viewport) -> QImage:
    """Return dark lines on a pale veil, wherever the mask is not 0."""
    width, height = viewport.size_px
    is_inside = _screen(viewport, margin_px=0).nearest(*mask, outside=0) != 0
    picture = is_inside * (hatching((height, width), _HATCH_LINE_PX) + np.uint8(1))
    image = QImage(picture.tobytes(), width, height, width, QImage.Format.Format_Indexed8).copy()
    image.setColorTable([0, _HATCH_VEIL.rgba(), QColor(*NOT_EXAMINED_COLOUR, _HATCH_ALPHA).rgba()])
    return image


def _screen(viewport: Viewport, margin_px: int) -> Raster:
    """Return the screen's pixels on the slide, with a margin round them."""
    width, height = np.add(viewport.size_px, 2 * margin_px).tolist()
    margin_level0 = margin_px / viewport.scale
    box = Box(*(viewport.box[:2] - margin_level0), *(viewport.box[2:] + 2 * margin_level0))
    return Raster(box, (height, width))


def _corners(box: Box) -> np.ndarray:
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * box[2:] + box[:2]


def _polygon(points_px: np.ndarray) -> QPolygonF:
    return QPolygonF([QPointF(x, y) for x, y in points_px.tolist()])


def _path(viewport: Viewport, rings: Iterable[np.ndarray]) -> QPainterPath:
    path = QPainterPath()
    for ring in rings:
        path.addPolygon(_polygon(viewport.to_screen(ring)))
        path.closeSubpath()
    return path


def _trace(painter: QPainter, path: QPainterPath) -> None:
    """Draw a white line on a black one, which shows on any stain and is no class's colour."""
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.strokePath(path, QPen(QColor("black"), 4))
    painter.strokePath(path, QPen(QColor("white"), 2))
