"""Small Qt pieces that several panels use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from qtpy.QtCore import QEvent, QObject, QSignalBlocker, QSize, Qt
from qtpy.QtGui import QColor, QIcon, QImage, QKeySequence, QPainter, QPixmap, QShortcut
from qtpy.QtWidgets import (
    QComboBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QLineEdit,
    QMenu,
    QPushButton,
    QSizePolicy,
    QTreeWidget,
    QTreeWidgetItem,
    QVBoxLayout,
    QWidget,
)

from wsikit.errors import UsageError
from wsikit.results.pictures.colours import Colour
from wsikit_napari.qt.notice import plain_errors, tell

WARNING_STYLE = "color: #E69F00"
_MAIN_STYLE = """
    QPushButton:enabled { background: #4560C4; color: white; font-weight: bold }
    QPushButton:enabled:hover { background: #5872D6 }
"""
_ROW_PX = 20


class _Label(QLabel):
    """It takes no room while it is empty."""

    def setText(self, words: str) -> None:
        super().setText(words)
        self.setMaximumHeight(16_777_215 if words else 0)

    def clear(self) -> None:
        self.setText("")


def text(words: str = "", style: str = "") -> QLabel:
    """A wrapping label in which users' names are never taken for markup."""
    label = _Label()
    label.setText(words)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    label.setMinimumWidth(1)
    label.setStyleSheet(style)
    return label


class Name(QLabel):
    """One bold line, which loses its middle if it is too long."""

    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setStyleSheet("font-weight: bold")
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def paintEvent(self, event: QEvent) -> None:
        short = self.fontMetrics().elidedText(
            self.text(), Qt.TextElideMode.ElideMiddle, self.width()
        )
        QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, short)


def heading(words: str) -> QLabel:
    return text(words, "font-weight: bold; margin-top: 6px")


def button(words: str, action: Callable[[], object]) -> QPushButton:
    made = QPushButton(words.replace("&", "&&"))
    made.clicked.connect(lambda: guarded(made, action))
    return made


def main_button(words: str, action: Callable[[], object]) -> QPushButton:
    """The one that most people want on its page."""
    made = button(words, action)
    made.setStyleSheet(_MAIN_STYLE)
    return made


def choice(*options: str) -> QComboBox:
    """A drop-down list that a long name cannot widen."""
    made = QComboBox()
    made.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    made.setMinimumContentsLength(8)
    made.addItems(options)
    return made


def table(*headings: str) -> QTreeWidget:
    """A list in columns, of which the first takes the room that is left."""
    made = QTreeWidget()
    made.setHeaderLabels(headings)
    made.setRootIsDecorated(False)
    made.setUniformRowHeights(True)
    made.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    made.header().setStretchLastSection(False)
    made.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
    made.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
    return made


def table_row(colour: Colour | None, name: str, *figures: str) -> QTreeWidgetItem:
    item = QTreeWidgetItem([name, *figures])
    if colour is not None:
        item.setIcon(0, swatch(colour))
    for column in range(1, len(figures) + 1):
        item.setTextAlignment(column, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
    item.setSizeHint(0, QSize(0, _ROW_PX))
    return item


def fill_table(tree: QTreeWidget, rows: list[QTreeWidgetItem], current: int | None = None) -> None:
    """The table grows to hold its rows, so that it never scrolls inside a page that does."""
    with QSignalBlocker(tree):
        tree.clear()
        tree.addTopLevelItems(rows)
        if current is not None:
            tree.setCurrentItem(rows[current])
    tree.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    tree.setFixedHeight(tree.header().sizeHint().height() + _ROW_PX * len(rows) + 6)


def menu_button(words: str, options: Callable[[], dict[str, Callable[[], object]]]) -> QPushButton:
    """`options` is asked for the menu's entries each time that it opens."""
    made = QPushButton(words)
    menu = QMenu(made)

    def fill() -> None:
        menu.clear()
        for name, action in options().items():
            menu.addAction(name.replace("&", "&&"), partial(guarded, made, action))

    menu.aboutToShow.connect(fill)
    made.setMenu(menu)
    return made


def form(*fields: tuple[str, QWidget]) -> QWidget:
    holder = QWidget()
    layout = QFormLayout(holder)
    layout.setContentsMargins(0, 0, 0, 0)
    for name, field in fields:
        layout.addRow(name, field)
    return holder


def shortcut(panel: QWidget, key: str, action: Callable[[], object]) -> None:
    """The key works anywhere in the window while `panel` is visible, ahead of napari's own."""
    made = QShortcut(QKeySequence(key), panel)
    # A key that is held down would accept tiles unseen, or take back a day's corrections.
    made.setAutoRepeat(False)
    made.activated.connect(lambda: guarded(panel, action))


def row(*widgets: QWidget) -> QWidget:
    holder = QWidget()
    layout = QHBoxLayout(holder)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(5)
    for widget in widgets:
        layout.addWidget(widget)
    return holder


def word(words: str) -> QLabel:
    """A short label beside a field, which takes no more room than it needs."""
    label = QLabel(words)
    label.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Preferred)
    return label


def stack(panel: QWidget, *widgets: QWidget, margin: int = 6) -> QVBoxLayout:
    layout = QVBoxLayout(panel)
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(5)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def pixmap(pixels: np.ndarray) -> QPixmap:
    """From uint8 RGB or RGBA."""
    height, width, bands = pixels.shape
    kind = QImage.Format.Format_RGB888 if bands == 3 else QImage.Format.Format_RGBA8888
    return QPixmap.fromImage(QImage(pixels.tobytes(), width, height, bands * width, kind).copy())


def icon(picture: QPixmap) -> QIcon:
    """An icon that keeps its colours when it is selected."""
    made = QIcon(picture)
    made.addPixmap(picture, QIcon.Mode.Selected)
    return made


def swatch(colour: Colour) -> QIcon:
    square = QPixmap(14, 14)
    square.fill(QColor(*colour))
    return icon(square)


class FolderField(QWidget):
    """A folder to type or browse for."""

    def __init__(self, purpose: str, path: Path) -> None:
        super().__init__()
        self._purpose = purpose
        self.line = QLineEdit(str(path))
        stack(self, row(self.line, button("Choose…", self._browse)), margin=0)

    def require(self) -> Path:
        if not (typed := self.line.text().strip()):
            raise UsageError(f"{self._purpose}.")
        return Path(typed).expanduser().absolute()

    def _browse(self) -> None:
        if chosen := QFileDialog.getExistingDirectory(self, self._purpose, self.line.text()):
            self.line.setText(chosen)


def guarded(source: QObject, action: Callable[[], object]) -> None:
    """Do what the user asked. The last complaint goes, and a new one takes its place."""
    tell(source, "")
    with plain_errors(source):
        action()
