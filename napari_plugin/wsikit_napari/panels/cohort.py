"""Every slide of a results folder, in a table to sort and step through."""

import html
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from wsikit.cohorts.findings import count
from wsikit.errors import UsageError, WsikitError
from wsikit.slides.discovery import RUN_MARKER
from wsikit.viewing.scene import open_scene
from wsikit.viewing.wording import (
    ListedSlide,
    listed_slides,
    result_title,
    result_warnings,
    score_heading,
)
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.panels.result import WHERE_TO_TEACH
from wsikit_napari.qt.jobs import BackgroundJob
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import WARNING_COLOUR, WARNING_STYLE, button, row, stack, text

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_COLUMNS = "Slide", "Label", "Score", "Warnings"
_MAX_COLUMN_PX = 130
_ROW_INDEX = Qt.ItemDataRole.UserRole


class CohortPanel(QWidget):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self._folder: Path | None = None
        self._rows: list[Row] = []
        self._items_by_store: dict[Path | None, QTreeWidgetItem] = {}
        self._reading: BackgroundJob | None = None
        self.summary = text("Classify a folder of slides, or open a folder of results.")
        self.label = text(style="font-weight: bold")
        self.warning = text(style=WARNING_STYLE)
        self.table = _sortable_table()
        self.table.currentItemChanged.connect(self._open_row)
        steps = row(
            button("Previous (PgUp)", lambda: self.step(-1)),
            button("Next (PgDown)", lambda: self.step(1)),
        )
        stack(self, self.summary, self.table, self.label, self.warning, steps)
        stage.scene_changed.connect(self._follow_scene)
        stage.result_edited.connect(self._follow_edit)

    def open_folder(self, folder: Path, then_first: bool = False) -> None:
        """List a folder in the background, and with `then_first` show its first slide."""

        def read(_: object) -> "list[Row]":
            from wsikit.pipeline.summary import read_rows

            return read_rows(folder)

        if self._reading is not None:
            self._reading.cancel()
        self._folder = folder
        self._fill([])
        self.summary.setText(f"Reading {folder.name}…")
        self._reading = BackgroundJob(read)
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
        assert self._folder is not None
        self._rows = rows
        self._items_by_store = {}
        items = []
        for index, listed in enumerate(listed_slides(rows)):
            item = QTreeWidgetItem()
            _fill_item(item, listed, rows[index])
            item.setData(0, _ROW_INDEX, index)
            self._items_by_store[rows[index].result] = item
            items.append(item)
        with QSignalBlocker(self.table):
            self.table.clear()
            self.table.addTopLevelItems(items)
            self.table.headerItem().setText(_COLUMNS.index("Score"), score_heading(rows))
            for column in range(1, len(_COLUMNS)):
                self.table.resizeColumnToContents(column)
                width = min(self.table.columnWidth(column), _MAX_COLUMN_PX)
                self.table.setColumnWidth(column, width)
        failures = sum(slide.went_wrong for slide in rows)
        self.summary.setText(
            f"{self._folder.name}: {count(len(rows), 'slide')}, {failures:,} failed or "
            "partly unreadable. Click a heading to sort."
        )
        self._mark_open_slide()

    def _follow_scene(self) -> None:
        result = self._stage.result
        if result is None:
            self.label.clear()
            self.warning.clear()
            return
        self.label.setText(result_title(result))
        self.warning.setText(" ".join(result_warnings(result.header, WHERE_TO_TEACH)))
        if not (result.path.parent / RUN_MARKER).exists():
            return
        if result.path in self._items_by_store:
            self._mark_open_slide()
        else:
            self.open_folder(result.path.parent)

    def _follow_edit(self) -> None:
        """Bring the open slide's line up to date with its marks."""
        result = self._stage.result
        assert result is not None
        item = self._items_by_store.get(result.path)
        if item is not None:
            index = item.data(0, _ROW_INDEX)
            self._rows[index] = replace(self._rows[index], header=result.header)
            [listed] = listed_slides([self._rows[index]])
            _fill_item(item, listed._replace(name=item.text(0)), self._rows[index])
            self._follow_scene()

    def _mark_open_slide(self) -> None:
        result = self._stage.result
        if result is not None and result.path in self._items_by_store:
            with QSignalBlocker(self.table):
                self.table.setCurrentItem(self._items_by_store[result.path])

    def _open_row(self, item: QTreeWidgetItem | None) -> None:
        if item is None:
            return
        chosen = self._rows[item.data(0, _ROW_INDEX)]
        try:
            self._stage.show(open_scene(chosen.open().path))
        except (WsikitError, OSError) as error:
            # The last slide must not stay on show under the name of one that cannot be opened.
            self._stage.show(None)
            self.label.setText(f"{item.text(0)} has no result to show")
            self.warning.setText(in_panel_words(error))
            tell(self, str(error))


def _sortable_table() -> QTreeWidget:
    table = QTreeWidget()
    table.setHeaderLabels(_COLUMNS)
    table.setRootIsDecorated(False)
    table.setUniformRowHeights(True)
    table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
    table.setSortingEnabled(True)
    table.sortByColumn(0, Qt.SortOrder.AscendingOrder)
    table.header().setStretchLastSection(False)
    table.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
    return table


def _fill_item(item: QTreeWidgetItem, listed: ListedSlide, slide: "Row") -> None:
    if slide.went_wrong:
        item.setForeground(_COLUMNS.index("Label"), QColor(WARNING_COLOUR))
    tip = f"<qt>{html.escape(in_panel_words(slide.describe()))}</qt>"
    for column, words in enumerate(listed):
        item.setText(column, words)
        item.setToolTip(column, tip)
