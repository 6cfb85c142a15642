"""Small Qt pieces that several panels use."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QIcon, QImage, QKeySequence, QPixmap, QShortcut
from qtpy.QtWidgets import (
    QComboBox,
    QDoubleSpinBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from wsikit.errors import UsageError
from wsikit.results.pictures.colours import Colour
from wsikit.results.store import Result
from wsikit_napari.qt.jobs import plain_errors

WARNING_STYLE = "color: #E69F00"


def text(words: str = "", style: str = "") -> QLabel:
    """A wrapping label in which users' names are never taken for markup."""
    label = QLabel(words)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    label.setMinimumWidth(1)
    label.setStyleSheet(style)
    return label


def format_measure(result: Result, value: float) -> str:
    """Attention is shared among all the tiles, so fixed decimals would show 0.00."""
    return format(value, ".2g" if result.header.kind == "attention" else ".2f")


def heading(words: str) -> QLabel:
    return text(words, "font-weight: bold; margin-top: 6px")


def button(words: str, action: Callable[[], object]) -> QPushButton:
    made = QPushButton(words.replace("&", "&&"))
    made.clicked.connect(lambda: _guarded(action))
    return made


def choice(*options: str) -> QComboBox:
    """A drop-down list that a long name cannot widen."""
    made = QComboBox()
    made.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    made.setMinimumContentsLength(8)
    made.addItems(options)
    return made


def resolution() -> QDoubleSpinBox:
    """µm/px, or 0 for the file's own."""
    made = QDoubleSpinBox()
    made.setDecimals(4)
    made.setSingleStep(0.25)
    made.setSuffix(" µm/px")
    made.setSpecialValueText("the file's own")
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
    made.activated.connect(lambda: _guarded(action))


def row(*widgets: QWidget) -> QWidget:
    holder = QWidget()
    layout = QHBoxLayout(holder)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return holder


def stack(panel: QWidget, *widgets: QWidget, margin: int = 6) -> QVBoxLayout:
    layout = QVBoxLayout(panel)
    layout.setContentsMargins(margin, margin, margin, margin)
    layout.setSpacing(5)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def pixmap(rgb: np.ndarray) -> QPixmap:
    height, width = rgb.shape[:2]
    return QPixmap.fromImage(
        QImage(rgb.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888).copy()
    )


def icon(picture: QPixmap) -> QIcon:
    """An icon that keeps its colours when it is selected."""
    made = QIcon(picture)
    made.addPixmap(picture, QIcon.Mode.Selected)
    return made


def swatch(colour: Colour) -> QIcon:
    square = QPixmap(14, 14)
    square.fill(QColor(*colour))
    return icon(square)


class PathField(QWidget):
    """A path to type or browse for: a folder, or a table that matches `files`."""

    def __init__(self, purpose: str, path: Path | None = None, files: str = "") -> None:
        super().__init__()
        self._purpose, self._files = purpose, files
        self.line = QLineEdit(str(path or ""))
        buttons = [button("Table…", self._browse_files)] if files else []
        stack(self, row(self.line, *buttons, button("Folder…", self._browse_folders)), margin=0)

    @property
    def path(self) -> Path | None:
        typed = self.line.text().strip()
        return Path(typed).expanduser().absolute() if typed else None

    def require(self) -> Path:
        if self.path is None:
            raise UsageError(f"{self._purpose}.")
        return self.path

    def suggest(self, path: Path) -> None:
        """Fill it in, unless the user has."""
        if not self.line.isModified():
            self.line.setText(str(path))

    def _browse_files(self) -> None:
        self._take(QFileDialog.getOpenFileName(self, self._purpose, "", self._files)[0])

    def _browse_folders(self) -> None:
        self._take(QFileDialog.getExistingDirectory(self, self._purpose, self.line.text()))

    def _take(self, chosen: str) -> None:
        if chosen:
            self.line.setText(chosen)
            self.line.setModified(True)


def _guarded(action: Callable[[], object]) -> None:
    with plain_errors():
        action()
