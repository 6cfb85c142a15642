"""Every slide of a results folder, in a table to sort and step through."""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from wsikit.cohorts.findings import count
from wsikit.errors import UsageError, WsikitError
from wsikit.results.wording import format_value
from wsikit.slides.discovery import RUN_MARKER
from wsikit_napari.panels.wording import score_heading, title, warnings
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import WARNING_STYLE, button, row, stack, text
from wsikit_napari.scene.scene import open_scene
from wsikit_napari.scene.stage import Stage

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_COLUMNS = "Slide", "Label", "Score", "Warnings"
_MAX_COLUMN_PX = 130
_NO_LABEL = {"failed": "Failed", "partial": "Partly unreadable", "no_tissue": "No tissue"}
_ROW = Qt.ItemDataRole.UserRole


class CohortPanel(QWidget):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self._folder: Path | None = None
        self._rows: list[Row] = []
        self._items: dict[Path | None, QTreeWidgetItem] = {}
        self._reading: Job | None = None
        self.summary = text("Classify a folder of slides, or open a folder of results.")
        self.label = text(style="font-weight: bold")
        self.warning = text(style=WARNING_STYLE)
        self.table = QTreeWidget()
        self.table.setHeaderLabels(_COLUMNS)
        self.table.setRootIsDecorated(False)
        self.table.setUniformRowHeights(True)
        self.table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.table.setSortingEnabled(True)
        self.table.sortByColumn(0, Qt.SortOrder.AscendingOrder)
        self.table.header().setStretchLastSection(False)
        self.table.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.table.currentItemChanged.connect(self._open_row)
        steps = row(
            button("Previous (PgUp)", lambda: self.step(-1)),
            button("Next (PgDown)", lambda: self.step(1)),
        )
        stack(self, self.summary, self.table, self.label, self.warning, steps)
        stage.scene_changed.connect(self._follow_scene)

    def open_folder(self, folder: Path, then_first: bool = False) -> None:
        """List a folder in the background: 10,000 headers take a few seconds."""

        def read(_: object) -> "list[Row]":
            from wsikit.pipeline.summary import read_rows

            return read_rows(folder)

        if self._reading is not None:
            self._reading.cancel()
        self._folder = folder
        self._fill([])
        self.summary.setText(f"Reading {folder.name}…")
        self._reading = Job(read)
        self._reading.returned.connect(self._fill)
        if then_first:
            self._reading.returned.connect(self._open_first)
        self._reading.failed.connect(self.summary.setText)
        self.destroyed.connect(self._reading.cancel)
        self._reading.start()

    def step(self, by: int) -> None:
        """Open the next or the previous slide, as the table is sorted."""
        if not self._rows:
            raise UsageError("Open a folder of results first.")
        current = self.table.currentItem()
        index = 0 if current is None else self.table.indexOfTopLevelItem(current) + by
        if 0 <= index < len(self._rows):
            self.table.setCurrentItem(self.table.topLevelItem(index))

    def _open_first(self) -> None:
        if self._rows and self._stage.scene is None:
            self.step(1)

    def _fill(self, rows: "list[Row]") -> None:
        self._rows = rows
        self.table.blockSignals(True)
        self.table.clear()
        prefix = os.path.commonprefix([each.slide for each in rows])  # noqa: RUF071
        shared = prefix.rfind(os.sep) + 1
        items = [_item(index, each.title[shared:], each) for index, each in enumerate(rows)]
        self._items = {each.result: item for each, item in zip(rows, items, strict=True)}
        self.table.addTopLevelItems(items)
        header = next((each.header for each in rows if each.header), None)
        self.table.headerItem().setText(2, score_heading(header) if header else "Score")
        for column in range(1, len(_COLUMNS)):
            self.table.resizeColumnToContents(column)
            self.table.setColumnWidth(column, min(self.table.columnWidth(column), _MAX_COLUMN_PX))
        self.table.blockSignals(False)
        assert self._folder is not None
        wrong = sum(each.went_wrong for each in rows)
        self.summary.setText(
            f"{self._folder.name}: {count(len(rows), 'slide')}, {wrong:,} failed or "
            "partly unreadable. Click a heading to sort."
        )
        self._mark_open_slide()

    def _follow_scene(self) -> None:
        scene, result = self._stage.scene, self._stage.result
        self.label.setText(title(scene) if scene and result else "")
        self.warning.setText(" ".join(warnings(result.header)) if result else "")
        if result is None or not (result.path.parent / RUN_MARKER).exists():
            return
        if result.path in self._items:
            self._mark_open_slide()
        else:
            self.open_folder(result.path.parent)

    def _mark_open_slide(self) -> None:
        result = self._stage.result
        if result is not None and result.path in self._items:
            self.table.blockSignals(True)
            self.table.setCurrentItem(self._items[result.path])
            self.table.blockSignals(False)

    def _open_row(self, item: Any) -> None:
        if item is None:
            return
        chosen = self._rows[item.data(0, _ROW)]
        # The last slide must not stay on show under the name of one that cannot be opened.
        try:
            self._stage.show(open_scene(chosen.open().path))
        except (WsikitError, OSError) as error:
            self._stage.show(None)
            self.label.setText(f"{item.text(0)} has no result to show")
            self.warning.setText(in_panel_words(error))
            tell(self, str(error))


def _item(index: int, name: str, slide: "Row") -> QTreeWidgetItem:
    header, score = slide.header, ""
    if header is not None and header.confidence is not None:
        is_share = score_heading(header) == "Share"
        score = f"{header.confidence:4.0%}" if is_share else f"{header.confidence:.3f}"
    elif header is not None and header.value is not None:
        score = format_value(header.value)
    label = slide.label or _NO_LABEL.get(slide.status, "")
    item = QTreeWidgetItem([name, label, score, ", ".join(header.flags) if header else ""])
    if slide.went_wrong:
        item.setForeground(1, QColor("#E69F00"))
    item.setData(0, _ROW, index)
    tip = f"<qt>{html.escape(in_panel_words(slide.describe()))}</qt>"
    for column in range(len(_COLUMNS)):
        item.setToolTip(column, tip)
    return item
