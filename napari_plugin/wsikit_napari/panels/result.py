"""Reading a result: its label and warnings, the classes' areas, and the tiles worth a look."""

from pathlib import Path

import numpy as np
from qtpy.QtCore import QEvent, QSignalBlocker, Qt, Signal
from qtpy.QtWidgets import QFileDialog, QSlider, QTreeWidgetItem, QWidget

from wsikit.results.maps.ranking import highest_tiles, leading_channel, least_certain_tiles, tile_at
from wsikit.results.pictures.captions import channel_title
from wsikit.results.pictures.colours import RAMP, SIGNED_RAMP
from wsikit.results.store import Result
from wsikit.results.wording import format_area, rule_line
from wsikit.slides.geometry import Box
from wsikit_napari.panels.tile import TileView
from wsikit_napari.panels.wording import format_measure, shares, title, warnings
from wsikit_napari.qt.gallery import SIDE_PX, Gallery, Thumbnail
from wsikit_napari.qt.widgets import (
    WARNING_STYLE,
    button,
    choice,
    fill_table,
    main_button,
    row,
    shortcut,
    stack,
    table,
    table_row,
    text,
    word,
)
from wsikit_napari.scene.layers import set_threshold, threshold_of
from wsikit_napari.scene.pointer import Pointer
from wsikit_napari.scene.stage import Stage

_AT_CURSOR = 3


class ResultPanel(QWidget):
    correcting = Signal()
    teaching = Signal()

    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__()
        self._stage = stage
        self._channels: list[str | None] = []
        self._tiles: list[int] = []
        self._ranked_by: tuple[Result | None, str | None] = None, None
        self.label = text(style="font-size: 12pt; font-weight: bold")
        self.warning = text(style=f"{WARNING_STYLE}; font-weight: bold")
        self.details, self.note = text(), text()
        self.legend = table("Class", "Area", "Share", "At cursor")
        self.legend.setToolTip("Click a class to show its heatmap. Share is of the tissue's area.")
        self.threshold = QSlider(Qt.Orientation.Horizontal)
        self.threshold.setRange(0, 99)
        self.threshold_text = word("")
        self.threshold_text.setFixedWidth(135)
        self._threshold_row = row(self.threshold_text, self.threshold)
        self.order, self.gallery = choice(), Gallery()
        self.tile = TileView(stage)
        self.destroyed.connect(self.tile.deleteLater)
        self._correct = button("Correct this map", self.correcting.emit)
        self._teach = main_button("Teach a model for this tissue", self.teaching.emit)
        actions = row(self._correct, self._teach, button("Export for QuPath…", self._export))
        self._maps = self.legend, self._threshold_row, self.order, self.gallery, actions
        stack(self, self.label, self.warning, self.details, *self._maps, self.note).addStretch(1)

        self.legend.currentItemChanged.connect(self._pick_channel)
        self.threshold.valueChanged.connect(self._set_threshold)
        self.order.currentIndexChanged.connect(self._fill_gallery)
        self.gallery.chosen.connect(lambda at: self.choose_tile(self._tiles[at], jump=True))
        shortcut(self, "Esc", lambda: self.choose_tile(None))
        pointer.clicked.connect(self._on_click)
        stage.scene_changed.connect(self._show_scene)
        stage.look_changed.connect(self._show_channel)
        stage.cursor_moved.connect(self._show_cursor)
        self._show_scene()

    def choose_tile(self, tile: int | None, *, jump: bool = False) -> None:
        result = self._stage.result
        box = None if result is None or tile is None else Box(*result.boxes_level0[tile])
        self._stage.choose(box, jump=jump)
        self.gallery.mark(None)
        self.tile.show_tile(tile)

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self.choose_tile(None)

    def _on_click(self, x: float, y: float) -> None:
        if self.isVisible() and self._stage.result is not None:
            self.choose_tile(tile_at(self._stage.result, x, y))

    def _show_scene(self) -> None:
        scene, result = self._stage.scene, self._stage.result
        for widget in self._maps:
            widget.setVisible(result is not None and result.header.tiles > 0)
        self.tile.show_tile(None)
        self.note.clear()
        self.warning.setText(" ".join(warnings(result.header)) if result else "")
        if scene is None:
            self.label.setText("Nothing is open")
            self.details.setText("Open a slide or a folder of results, or drop one on this window.")
        elif result is None:
            self.label.setText("Not classified yet")
            self.details.setText("Run a model under Classify, or make your own under Teach.")
        else:
            header = result.header
            self.label.setText(title(scene))
            is_unfamiliar = header.is_unfamiliar
            facts = f"Model {header.provenance.model}", "" if is_unfamiliar else rule_line(header)
            self.details.setText("".join(f"{it}. " for it in facts if it))
            self._correct.setEnabled(header.kind == "probabilities")
            self._correct.setVisible(not is_unfamiliar)
            self._teach.setVisible(is_unfamiliar)
            self._fill_legend(result)
            if header.kind == "evidence":
                self._threshold_row.hide()
            if header.kind == "clusters" or is_unfamiliar:
                for widget in (self._threshold_row, self.order, self.gallery):
                    widget.hide()

    def _fill_legend(self, result: Result) -> None:
        header = result.header
        if not result.colours:
            self._channels = [*result.channels]
            note = " (not a probability)" * (header.kind == "attention")
            highest = (SIGNED_RAMP if header.kind == "evidence" else RAMP)[-1]
            titles = [channel_title(result, name) + note for name in result.channels]
            rows = [table_row(highest, words, "", "", "") for words in titles]
        else:
            is_clusters, share = header.kind == "clusters", shares(result)
            self._channels = [None, *(None if is_clusters else it for it in result.classes)]
            everything = result.explanation.method if result.explanation else "All classes"
            rows = [table_row(None, "All clusters" if is_clusters else everything, "", "", "")]
            for name, colour in result.colours.items():
                area = format_area(header.areas[name], header.area_unit)
                rows.append(table_row(colour, name, area, share.get(name, ""), ""))
        fill_table(self.legend, rows)
        for column in range(1, self.legend.columnCount()):
            self.legend.setColumnHidden(column, header.is_unfamiliar)

    def _pick_channel(self, item: QTreeWidgetItem | None) -> None:
        if item is not None:
            channel = self._channels[self.legend.indexOfTopLevelItem(item)]
            self._stage.restyle(channel=channel, hidden=False)

    def _show_channel(self) -> None:
        result, channel = self._stage.result, self._stage.look.channel
        if result is None:
            return
        layer = self._stage.heatmaps().get(channel or "")
        with QSignalBlocker(self.legend), QSignalBlocker(self.threshold):
            self.legend.setCurrentItem(self.legend.topLevelItem(self._channels.index(channel)))
            if layer is not None:
                self.threshold.setValue(round(100 * threshold_of(layer)))
        self._threshold_row.setEnabled(layer is not None)
        percent, is_share = self.threshold.value(), not result.colours
        words = f"Over {percent}% of range" if is_share else f"Show over {percent / 100:.2f}"
        self.threshold_text.setText(words)
        if (result, channel) != self._ranked_by and result.header.kind != "clusters":
            self._ranked_by = result, channel
            self._offer_orders(result, channel or leading_channel(result))

    def _set_threshold(self, percent: int) -> None:
        self._stage.finish_placing()
        for layer in self._stage.heatmaps().values():
            set_threshold(layer, percent / 100)
        self._stage.restyle()

    def _offer_orders(self, result: Result, channel: str) -> None:
        chosen = max(self.order.currentIndex(), 0)
        with QSignalBlocker(self.order):
            self.order.clear()
            self.order.addItem(f"Tiles with the highest {channel_title(result, channel)}", channel)
            if result.header.kind == "probabilities":
                self.order.addItem("Least certain tiles")
                self.order.setCurrentIndex(chosen)
        self._fill_gallery()

    def _fill_gallery(self) -> None:
        scene, result, channel = self._stage.scene, self._stage.result, self.order.currentData()
        if scene is None or result is None:
            return
        ranked = highest_tiles(result, channel) if channel else least_certain_tiles(result)
        self._tiles, thumbnails = ranked[: len(self.gallery.tiles)].tolist(), []
        for box, values in zip(
            result.boxes_level0[self._tiles], result.values[self._tiles], strict=True
        ):
            index = result.channels.index(channel) if channel else int(np.argmax(values))
            figure = format_measure(result, values[index])
            tip = f"{result.channels[index]} {figure}"
            thumbnails.append(Thumbnail(scene.picture(Box(*box), SIDE_PX), figure, tip))
        self.gallery.fill(thumbnails)

    def _show_cursor(self) -> None:
        if (result := self._stage.result) is None or not self.isVisible():
            return
        for channel, layer in self._stage.heatmaps().items():
            cell = np.floor(layer.world_to_data(self._stage.viewer.cursor.position) + 0.5)
            inside = (cell >= 0).all() and (cell < layer.data.shape).all()
            value = layer.data[tuple(cell.astype(int))] if inside else np.nan
            if channel in self._channels:
                item = self.legend.topLevelItem(self._channels.index(channel))
                item.setText(_AT_CURSOR, "" if np.isnan(value) else format_measure(result, value))

    def _export(self) -> None:
        from wsikit.results.exports.formats import export

        result = self._stage.result
        assert result is not None
        suggested = str(result.path.with_suffix(".geojson"))
        chosen, _ = QFileDialog.getSaveFileName(self, "Export for QuPath", suggested, "*.geojson")
        if chosen:  # The dialog has asked before replacing a file.
            kind = "geojson-regions" if result.colours else "geojson"
            export(result.path, Path(chosen), kind, overwrite=True)
            self.note.setText(f"Open the slide in QuPath, and drop {Path(chosen).name} on it.")
