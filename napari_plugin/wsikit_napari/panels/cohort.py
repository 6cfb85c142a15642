"""Every slide of a results folder, in a table to sort and step through."""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from wsikit.cohorts.findings import count
from wsikit.errors import UsageError
from wsikit.slides.discovery import RUN_MARKER
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.widgets import WARNING_STYLE, button, row, stack, text
from wsikit_napari.scene.session import Session

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_COLUMNS = "Slide", "Label", "Confidence", "Flags"
_MAX_COLUMN_PX = 100
_ROW = Qt.ItemDataRole.UserRole


class CohortPanel(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._folder: Path | None = None
        self._rows: list[Row] = []
        self._items: dict[Path | None, QTreeWidgetItem] = {}
        self._reading: Job | None = None
        self.summary = text("Open the folder that wsikit classify wrote.")
        self.error = text(style=WARNING_STYLE)
        self.error.hide()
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
        choose = button("Open a results folder…", self._choose)
        stack(self, choose, self.summary, self.table, self.error, steps)
        session.scene_changed.connect(self._follow_scene)

    def open_folder(self, folder: Path) -> None:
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
        self._reading.failed.connect(self.summary.setText)
        self.destroyed.connect(self._reading.cancel)
        self._reading.start()

    def step(self, by: int) -> None:
        """Open the next or the previous slide, as the table is sorted."""
        if not self._rows:
            raise UsageError("Open a results folder under Cohort first.")
        current = self.table.currentItem()
        index = 0 if current is None else self.table.indexOfTopLevelItem(current) + by
        if 0 <= index < len(self._rows):
            self.table.setCurrentItem(self.table.topLevelItem(index))

    def _choose(self) -> None:
        if chosen := QFileDialog.getExistingDirectory(self, "Open a results folder"):
            self.open_folder(Path(chosen))

    def _fill(self, rows: "list[Row]") -> None:
        self._rows = rows
        self.table.blockSignals(True)
        self.table.clear()
        prefix = os.path.commonprefix([each.slide for each in rows])  # noqa: RUF071
        shared = prefix.rfind(os.sep) + 1
        items = [_item(index, each.title[shared:], each) for index, each in enumerate(rows)]
        self._items = {each.result: item for each, item in zip(rows, items, strict=True)}
        self.table.addTopLevelItems(items)
        for column in range(1, len(_COLUMNS)):
            self.table.resizeColumnToContents(column)
            self.table.setColumnWidth(column, min(self.table.columnWidth(column), _MAX_COLUMN_PX))
        self.table.blockSignals(False)
        assert self._folder is not None
        wrong = sum(each.went_wrong for each in rows)
        self.summary.setText(
            f"{self._folder.name}: {count(len(rows), 'slide')}, {wrong:,} failed or partial. "
            "Click a heading to sort."
        )
        self._mark_open_slide()

    def _follow_scene(self) -> None:
        self.error.hide()
        result = self._session.result
        if result is None or not (result.path.parent / RUN_MARKER).exists():
            return
        if result.path in self._items:
            self._mark_open_slide()
        else:
            self.open_folder(result.path.parent)

    def _mark_open_slide(self) -> None:
        result = self._session.result
        if result is not None and result.path in self._items:
            self.table.blockSignals(True)
            self.table.setCurrentItem(self._items[result.path])
            self.table.blockSignals(False)

    def _open_row(self, item: Any) -> None:
        if item is None:
            return
        chosen = self._rows[item.data(0, _ROW)]
        # The last slide must not stay on show under the name of one that cannot be opened.
        if chosen.result is None or not self._session.open(chosen.result):
            self._session.show(None)
        self.error.setText(chosen.error or "")
        self.error.setVisible(bool(chosen.error))


def _item(index: int, name: str, slide: "Row") -> QTreeWidgetItem:
    header = slide.header
    flags = ([slide.status] if slide.status != "ok" else []) + (header.flags if header else [])
    confidence = "" if header is None or header.confidence is None else f"{header.confidence:.3f}"
    item = QTreeWidgetItem([name, slide.label or "", confidence, ", ".join(flags)])
    item.setData(0, _ROW, index)
    tip = f"<qt>{html.escape(slide.describe())}</qt>"
    for column in range(len(_COLUMNS)):
        item.setToolTip(column, tip)
    return item
