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
from wsikit.results.colours import Colour
from wsikit_napari.qt.notice import plain_errors, tell

WARNING_COLOUR = "#E69F00"
WARNING_STYLE = f"color: {WARNING_COLOUR}"
_MAIN_STYLE = """
    QPushButton:enabled { background: #4560C4; color: white; font-weight: bold }
    QPushButton:enabled:hover { background: #5872D6 }
"""
_ROW_PX = 20
_TABLE_FRAME_PX = 6
_SPACING_PX = 5
_SWATCH_PX = 14
_NO_HEIGHT_LIMIT = 16_777_215  # Qt's QWIDGETSIZE_MAX

Action = Callable[[], object]
MenuEntries = dict[str, Action]


class _CollapsingLabel(QLabel):
    """A label that takes no room while it is empty."""

    def setText(self, words: str) -> None:
        super().setText(words)
        self.setMaximumHeight(_NO_HEIGHT_LIMIT if words else 0)

    def clear(self) -> None:
        self.setText("")


class ElidedLabel(QLabel):
    """One bold line, which loses its middle if it is too long."""

    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setStyleSheet("font-weight: bold")
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def paintEvent(self, event: QEvent) -> None:
        metrics = self.fontMetrics()
        elided = metrics.elidedText(self.text(), Qt.TextElideMode.ElideMiddle, self.width())
        QPainter(self).drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, elided)


def text(words: str = "", style: str = "") -> QLabel:
    """Return a wrapping label in which users' names are never taken for markup."""
    label = _CollapsingLabel()
    label.setText(words)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    label.setMinimumWidth(1)
    label.setStyleSheet(style)
    return label


def heading(words: str) -> QLabel:
    return text(words, "font-weight: bold; margin-top: 6px")


def short_label(words: str) -> QLabel:
    """Return a label to stand beside a field, which takes no more room than it needs."""
    label = QLabel(words)
    label.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Preferred)
    return label


def button(words: str, action: Action) -> QPushButton:
    """Return a button whose action's errors are shown as a notice."""
    push_button = QPushButton(_literal(words))
    push_button.clicked.connect(lambda: guarded(push_button, action))
    return push_button


def tool_button(tool: str, key: str, action: Action) -> QPushButton:
    """Return a button that stays down while its tool is in use, and whose tip names its key."""
    push_button = button(tool.capitalize(), action)
    push_button.setCheckable(True)
    push_button.setToolTip(f"Key {key}. The right mouse button moves the view.")
    return push_button


def main_button(words: str, action: Action) -> QPushButton:
    """Return a button that stands out, as the one that most people want on its page."""
    push_button = button(words, action)
    push_button.setStyleSheet(_MAIN_STYLE)
    return push_button


def menu_button(words: str, entries: Callable[[], MenuEntries]) -> QPushButton:
    """Return a button with a menu, which asks for its `entries` each time that it opens."""
    push_button = QPushButton(words)
    menu = QMenu(push_button)

    def fill() -> None:
        menu.clear()
        for name, action in entries().items():
            menu.addAction(_literal(name), partial(guarded, push_button, action))

    menu.aboutToShow.connect(fill)
    push_button.setMenu(menu)
    return push_button


def choice(*options: str) -> QComboBox:
    """Return a drop-down list that a long name cannot widen."""
    box = QComboBox()
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setMinimumContentsLength(8)
    box.addItems(options)
    return box


class FolderField(QWidget):
    """A folder to type or browse for."""

    def __init__(self, purpose: str, path: Path) -> None:
        super().__init__()
        self._purpose = purpose
        self.line = QLineEdit(str(path))
        stack(self, row(self.line, button("Choose…", self._browse)), margin=0)

    def require(self) -> Path:
        """Return the folder, or raise if the field is empty."""
        typed = self.line.text().strip()
        if not typed:
            raise UsageError(f"{self._purpose}.")
        return Path(typed).expanduser().absolute()

    def _browse(self) -> None:
        chosen = QFileDialog.getExistingDirectory(self, self._purpose, self.line.text())
        if chosen:
            self.line.setText(chosen)


def table(*headings: str) -> QTreeWidget:
    """Return a list in columns, of which the first takes the room that is left."""
    tree = QTreeWidget()
    tree.setHeaderLabels(headings)
    tree.setRootIsDecorated(False)
    tree.setUniformRowHeights(True)
    tree.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    tree.header().setStretchLastSection(False)
    tree.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
    tree.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
    return tree


def table_row(colour: Colour | None, name: str, *figures: str) -> QTreeWidgetItem:
    """Return a row with a name, perhaps beside a colour, and figures that are set to the right."""
    item = QTreeWidgetItem([name, *figures])
    if colour is not None:
        item.setIcon(0, swatch(colour))
    for index in range(1, len(figures) + 1):
        item.setTextAlignment(index, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
    item.setSizeHint(0, QSize(0, _ROW_PX))
    return item


def fill_table(tree: QTreeWidget, rows: list[QTreeWidgetItem], current: int | None = None) -> None:
    """Replace a table's rows. It grows to hold them, so it never scrolls in a page that does."""
    with QSignalBlocker(tree):
        tree.clear()
        tree.addTopLevelItems(rows)
        if current is not None:
            tree.setCurrentItem(rows[current])
    tree.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    header_px = tree.header().sizeHint().height()
    tree.setFixedHeight(header_px + _ROW_PX * len(rows) + _TABLE_FRAME_PX)


def stack(panel: QWidget, *widgets: QWidget, margin: int = 6) -> QVBoxLayout:
    """Lay out widgets in a panel from the top down, and return the layout."""
    layout = QVBoxLayout(panel)
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(_SPACING_PX)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def column(*widgets: QWidget) -> QWidget:
    """Return a widget that holds others one under another."""
    holder = QWidget()
    stack(holder, *widgets, margin=0)
    return holder


def row(*widgets: QWidget) -> QWidget:
    """Return a widget that holds others side by side."""
    holder = QWidget()
    layout = QHBoxLayout(holder)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(_SPACING_PX)
    for widget in widgets:
        layout.addWidget(widget)
    return holder


def form(*fields: tuple[str, QWidget]) -> QWidget:
    """Return a widget that holds fields, each beside its name."""
    holder = QWidget()
    layout = QFormLayout(holder)
    layout.setContentsMargins(0, 0, 0, 0)
    for name, field in fields:
        layout.addRow(name, field)
    return holder


def pixmap(pixels: np.ndarray) -> QPixmap:
    """Return uint8 RGB or RGBA as Qt's picture."""
    height, width, bands = pixels.shape
    layout = QImage.Format.Format_RGB888 if bands == 3 else QImage.Format.Format_RGBA8888
    image = QImage(pixels.tobytes(), width, height, bands * width, layout).copy()
    return QPixmap.fromImage(image)


def icon(picture: QPixmap) -> QIcon:
    """Return an icon that keeps its colours when it is selected."""
    steady = QIcon(picture)
    steady.addPixmap(picture, QIcon.Mode.Selected)
    return steady


def swatch(colour: Colour) -> QIcon:
    square = QPixmap(_SWATCH_PX, _SWATCH_PX)
    square.fill(QColor(*colour))
    return icon(square)


def shortcut(panel: QWidget, key: str, action: Action) -> None:
    """Bind a key in the whole window while `panel` is visible, ahead of napari's own keys."""
    binding = QShortcut(QKeySequence(key), panel)
    # A key that is held down would accept tiles unseen, or take back a day's corrections.
    binding.setAutoRepeat(False)
    binding.activated.connect(lambda: guarded(panel, action))


def guarded(source: QObject, action: Action) -> None:
    """Do what the user asked. The last notice goes, and any error becomes the next."""
    tell(source, "")
    with plain_errors(source):
        action()


def _literal(words: str) -> str:
    """Double each `&`, which Qt would take as the mark of a shortcut."""
    return words.replace("&", "&&")
