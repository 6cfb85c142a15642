"""The slide's label, the legend, the threshold and the gallery."""

from pathlib import Path

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QHeaderView, QSlider, QTreeWidget, QTreeWidgetItem, QWidget

from wsikit.results.locating import remember_slide
from wsikit.results.pictures.colours import RAMP, class_colours
from wsikit.results.store import Result
from wsikit.results.wording import format_area, headline, rule_line
from wsikit_napari.panels.gallery import Gallery
from wsikit_napari.qt.widgets import WARNING_STYLE, button, format_measure, row, stack, swatch, text
from wsikit_napari.scene.layers import set_threshold, threshold_of
from wsikit_napari.scene.session import Session

_CHANNEL = Qt.ItemDataRole.UserRole
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_MAX_ROWS = 11


class ResultPanel(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.label = text(style="font-size: 12pt; font-weight: bold")
        self.details = text()
        self.warning = text(style=WARNING_STYLE)
        self.locate_button = button("Locate the slide…", self._locate)

        self.legend = QTreeWidget()
        self.legend.setRootIsDecorated(False)
        self.legend.setColumnCount(3)
        self.legend.setToolTip("Click a class to show its heatmap. H hides the colours.")
        self.legend.header().setStretchLastSection(False)
        self.legend.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.legend.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.legend.currentItemChanged.connect(self._pick_channel)

        self.threshold = QSlider(Qt.Orientation.Horizontal)
        self.threshold.setRange(0, 99)
        self.threshold.valueChanged.connect(self._set_threshold)
        self.threshold_text = text()
        self.threshold_text.setWordWrap(False)
        self.threshold_text.setFixedWidth(125)
        self._threshold_row = row(self.threshold_text, self.threshold)
        self.gallery = Gallery(session)
        self._maps = self.legend, self._threshold_row, self.gallery
        layout = stack(
            self, self.label, self.details, self.warning, self.locate_button, *self._maps
        )
        layout.setStretchFactor(self.gallery, 1000)
        layout.addStretch(1)

        session.scene_changed.connect(self._show_scene)
        session.channel_changed.connect(self._show_channel)
        session.cursor_moved.connect(self._show_cursor)
        self._show_scene()

    def _show_scene(self) -> None:
        scene, result = self._session.scene, self._session.result
        for widget in self._maps:
            widget.setVisible(result is not None and result.header.tiles > 0)
        warnings = []
        if scene is None:
            self.label.setText("Nothing is open")
            self.details.setText("Drop a slide, a result or a folder of results on this window.")
        elif result is None:
            self.label.setText("Not classified yet")
            self.details.setText("Choose a model under Classify.")
        else:
            header, card = result.header, result.card
            self.label.setText(headline(header, card.positive_class))
            self.details.setText(
                f"{rule_line(header)}.\nModel {header.provenance.model}, trained on {card.organ}."
            )
            self._fill_legend(result)
            if header.flags:
                warnings.append(f"Flags: {', '.join(header.flags)}.")
            if scene.slide is None:
                warnings.append("The slide has moved or changed, so this is its stored thumbnail.")
        self.warning.setText(" ".join(warnings))
        self.warning.setVisible(bool(warnings))
        self.locate_button.setVisible(scene is not None and scene.slide is None)

    def _fill_legend(self, result: Result) -> None:
        header = result.header
        self.legend.blockSignals(True)
        self.legend.clear()
        if header.kind == "attention":
            self.legend.setHeaderLabels(["Map", "", "At the cursor"])
            rows = [("attention", "attention (not a probability)", "", RAMP[-1])]
        else:
            self.legend.setHeaderLabels(["Class", "Area", "At the cursor"])
            everything = result.explanation.method if result.explanation else "All classes"
            self.legend.addTopLevelItem(QTreeWidgetItem([everything]))
            rows = [
                (name, name, format_area(header.areas[name], header.area_unit), colour)
                for name, colour in class_colours(result.card).items()
            ]
        for channel, name, area, colour in rows:
            item = QTreeWidgetItem([name, area, ""])
            item.setIcon(0, swatch(colour))
            item.setData(0, _CHANNEL, channel)
            item.setTextAlignment(1, _RIGHT)
            item.setTextAlignment(2, _RIGHT)
            self.legend.addTopLevelItem(item)
        self.legend.blockSignals(False)
        count = self.legend.topLevelItemCount()
        height = self.legend.sizeHintForRow(count - 1) * min(count, _MAX_ROWS)
        self.legend.setFixedHeight(height + self.legend.header().sizeHint().height() + 8)

    def _items(self) -> dict[str | None, QTreeWidgetItem]:
        items = map(self.legend.topLevelItem, range(self.legend.topLevelItemCount()))
        return {item.data(0, _CHANNEL): item for item in items if item is not None}

    def _pick_channel(self, item: QTreeWidgetItem | None) -> None:
        if item is not None:
            self._session.show_channel(item.data(0, _CHANNEL))

    def _show_channel(self) -> None:
        channel = self._session.channel
        layer = self._session.heatmaps().get(channel or "")
        self.legend.blockSignals(True)
        self.legend.setCurrentItem(self._items().get(channel))
        self.legend.blockSignals(False)
        self._threshold_row.setEnabled(layer is not None)
        if layer is not None:
            self.threshold.blockSignals(True)
            self.threshold.setValue(round(100 * threshold_of(layer)))
            self.threshold.blockSignals(False)
            self._word_threshold()

    def _set_threshold(self, percent: int) -> None:
        self._session.finish_placing()
        for layer in self._session.heatmaps().values():
            set_threshold(layer, percent / 100)
        self._word_threshold()

    def _word_threshold(self) -> None:
        result, percent = self._session.result, self.threshold.value()
        is_attention = result is not None and result.header.kind == "attention"
        words = f"Over {percent}% of peak" if is_attention else f"Show over {percent / 100:.2f}"
        self.threshold_text.setText(words)

    def _show_cursor(self) -> None:
        if (result := self._session.result) is None:
            return
        position, items = self._session.viewer.cursor.position, self._items()
        for channel, layer in self._session.heatmaps().items():
            cell = np.floor(layer.world_to_data(position) + 0.5).astype(int)
            inside = (cell >= 0).all() and (cell < layer.data.shape).all()
            value = layer.data[tuple(cell)] if inside else np.nan
            if channel in items:
                items[channel].setText(2, "" if np.isnan(value) else format_measure(result, value))

    def _locate(self) -> None:
        result = self._session.result
        assert result is not None
        source = result.header.source
        if source.path.lower().endswith(".zarr"):
            chosen = QFileDialog.getExistingDirectory(self, f"Locate {source.name}")
        else:
            chosen, _ = QFileDialog.getOpenFileName(self, f"Locate {source.name}")
        if chosen:
            remember_slide(source, Path(chosen))
            self._session.open(result.path)
