"""The highest and the least certain tiles. Choosing one jumps to it."""

import numpy as np
from qtpy.QtCore import QSize, Qt
from qtpy.QtWidgets import QListWidget, QListWidgetItem, QWidget

from wsikit.results.ranking import highest_tiles, leading_channel, least_certain_tiles
from wsikit.slides.geometry import Box
from wsikit_napari.qt.widgets import choice, format_measure, icon, pixmap, stack
from wsikit_napari.scene.session import Session

_TILES = 20
_SIDE_PX = 64
_TILE = Qt.ItemDataRole.UserRole


class Gallery(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.order = choice()
        self.order.currentIndexChanged.connect(self._fill)
        self.tiles = QListWidget()
        self.tiles.setViewMode(QListWidget.ViewMode.IconMode)
        self.tiles.setMovement(QListWidget.Movement.Static)
        self.tiles.setResizeMode(QListWidget.ResizeMode.Adjust)
        self.tiles.setIconSize(QSize(_SIDE_PX, _SIDE_PX))
        self.tiles.setGridSize(QSize(_SIDE_PX + 6, _SIDE_PX + 24))
        self.tiles.setMinimumHeight(_SIDE_PX + 34)
        self.tiles.currentItemChanged.connect(self._jump)
        self.tiles.itemClicked.connect(self._jump)
        stack(self, self.order, self.tiles, margin=0)
        session.channel_changed.connect(self._offer_orders)

    def _offer_orders(self) -> None:
        result = self._session.result
        chosen = max(self.order.currentIndex(), 0)
        self.order.blockSignals(True)
        self.order.clear()
        if result is not None:
            channel = self._session.channel or leading_channel(result)
            self.order.addItem(f"Tiles with the highest {channel}", channel)
            if result.header.kind == "probabilities":
                self.order.addItem("Least certain tiles")
                self.order.setCurrentIndex(chosen)
        self.order.blockSignals(False)
        self._fill()

    def _fill(self) -> None:
        scene, result, channel = self._session.scene, self._session.result, self.order.currentData()
        self.tiles.blockSignals(True)
        self.tiles.clear()
        if scene is not None and result is not None:
            ranked = highest_tiles(result, channel) if channel else least_certain_tiles(result)
            shown = ranked[:_TILES]
            boxes, values = result.grid.select(shown).boxes_level0, result.values[shown]
            for tile, box, row in zip(shown.tolist(), boxes, values, strict=True):
                index = result.channels.index(channel) if channel else int(np.argmax(row))
                figure = format_measure(result, row[index])
                item = QListWidgetItem(icon(pixmap(scene.picture(Box(*box), _SIDE_PX))), figure)
                item.setToolTip(f"{result.channels[index]} {figure}")
                item.setData(_TILE, tile)
                self.tiles.addItem(item)
        self.tiles.blockSignals(False)

    def _jump(self, item: QListWidgetItem | None) -> None:
        if item is not None:
            self._session.choose_tile(item.data(_TILE), jump=True)
