"""Rows of tiles to click. All of them fit, so it never scrolls."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from qtpy.QtCore import QRect, QSize, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPixmap
from qtpy.QtWidgets import QGridLayout, QPushButton, QWidget

from wsikit_napari.qt.widgets import icon, pixmap

SIDE_PX = 58  # Six must fit beside a scrollbar.
_COLUMNS = 6
_CAPTION_PX = 14
_FRAME_PX = 2
_STYLE = "QPushButton { padding: 0; background: none } QPushButton:checked { background: #FFD400 }"


class Thumbnail(NamedTuple):
    pixels: np.ndarray
    """uint8 RGB, of any size."""
    caption: str = ""
    tip: str = ""


class Gallery(QWidget):
    chosen = Signal(int)

    def __init__(self, rows: int = 2) -> None:
        super().__init__()
        self.setStyleSheet(_STYLE)
        self.tiles = [QPushButton() for _ in range(rows * _COLUMNS)]
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setSpacing(0)
        grid.setAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignTop)
        for index, tile in enumerate(self.tiles):
            tile.setCheckable(True)
            tile.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            tile.setIconSize(QSize(SIDE_PX, SIDE_PX))
            tile.setFixedSize(SIDE_PX + 2 * _FRAME_PX, SIDE_PX + 2 * _FRAME_PX)
            tile.clicked.connect(lambda _, index=index: self.choose(index))
            row, column = divmod(index, _COLUMNS)
            grid.addWidget(tile, row, column)
        self.fill([])

    def fill(self, thumbnails: Sequence[Thumbnail]) -> None:
        self.mark(None)
        for index, tile in enumerate(self.tiles):
            tile.setVisible(index < len(thumbnails))
        for tile, thumbnail in zip(self.tiles, thumbnails, strict=False):
            tile.setIcon(icon(_captioned(thumbnail)))
            tile.setToolTip(thumbnail.tip)

    def mark(self, chosen: int | None) -> None:
        """Frame one tile, or none."""
        for index, tile in enumerate(self.tiles):
            tile.setChecked(index == chosen)

    def choose(self, index: int) -> None:
        self.chosen.emit(index)
        self.mark(index)


def _captioned(thumbnail: Thumbnail) -> QPixmap:
    """Return the thumbnail at the gallery's size, with its caption across the foot."""
    smooth = Qt.TransformationMode.SmoothTransformation
    picture = pixmap(thumbnail.pixels).scaled(QSize(SIDE_PX, SIDE_PX), transformMode=smooth)
    if thumbnail.caption:
        painter = QPainter(picture)
        band = QRect(0, SIDE_PX - _CAPTION_PX, SIDE_PX, _CAPTION_PX)
        painter.fillRect(band, QColor(0, 0, 0, 150))
        painter.setPen(QColor("white"))
        painter.drawText(band, Qt.AlignmentFlag.AlignCenter, thumbnail.caption)
        painter.end()
    return picture
