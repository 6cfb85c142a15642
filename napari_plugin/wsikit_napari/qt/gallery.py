"""Rows of tiles to click. All of them fit, so it never scrolls."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from qtpy.QtCore import QRect, QSize, Qt, Signal
from qtpy.QtGui import QColor, QPainter
from qtpy.QtWidgets import QGridLayout, QPushButton, QWidget

from wsikit_napari.qt.widgets import icon, pixmap

SIDE_PX = 58  # Six must fit beside a scrollbar.
_COLUMNS = 6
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
            tile.setFixedSize(SIDE_PX + 4, SIDE_PX + 4)
            tile.clicked.connect(lambda _, index=index: self.choose(index))
            grid.addWidget(tile, *divmod(index, _COLUMNS))
        self.fill([])

    def fill(self, thumbnails: Sequence[Thumbnail]) -> None:
        self.mark(None)
        for index, tile in enumerate(self.tiles):
            tile.setVisible(index < len(thumbnails))
        for tile, thumbnail in zip(self.tiles, thumbnails, strict=False):
            picture = pixmap(thumbnail.pixels).scaled(
                tile.iconSize(), transformMode=Qt.TransformationMode.SmoothTransformation
            )
            if thumbnail.caption:
                painter = QPainter(picture)
                band = QRect(0, SIDE_PX - 14, SIDE_PX, 14)
                painter.fillRect(band, QColor(0, 0, 0, 150))
                painter.setPen(QColor("white"))
                painter.drawText(band, Qt.AlignmentFlag.AlignCenter, thumbnail.caption)
                painter.end()
            tile.setIcon(icon(picture))
            tile.setToolTip(thumbnail.tip)

    def mark(self, chosen: int | None) -> None:
        for index, tile in enumerate(self.tiles):
            tile.setChecked(index == chosen)

    def choose(self, index: int) -> None:
        self.chosen.emit(index)
        self.mark(index)
