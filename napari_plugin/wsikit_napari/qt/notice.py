"""Say what went wrong over the slide, where the user is looking, until it has been read."""

from collections.abc import Iterator
from contextlib import contextmanager

from napari.utils.notifications import show_error
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QLabel, QWidget

from wsikit.errors import WsikitError
from wsikit.interface.messages import as_flag, spell

_WIDTH_PX = 520
_STYLE = "background: #FFE9B3; color: #222; border: 2px solid #E69F00; padding: 8px"
_BOXES = {
    "mpp": "the Resolution box",
    "tile_px": "Tile size",
    "overlap_px": "Overlap",
    "stain": "Stain (under More settings)",
    "rule": "Slide rule",
    "region": "region",
    "hot_spot_mm": "Hot spot",
    "model": "Model",
    "out": "output folder",
    # The viewer never replaces a result.
    "overwrite": "a new output folder",
}
"""What the panels call each of the library's options."""


def in_panel_words(message: object) -> str:
    """Return a message or an error with its options called as the panels call them."""
    return spell(message, _as_box)


def _as_box(keyword: str, literal: str) -> str:
    if keyword not in _BOXES:
        return as_flag(keyword, literal)
    if literal in ("", "True"):
        return _BOXES[keyword]
    return f"{_BOXES[keyword]} set to {literal}"


class Notice(QLabel):
    """A message over the canvas. napari's own are cut short, fade away, and are animated."""

    def __init__(self, canvas: QWidget) -> None:
        super().__init__(canvas)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setStyleSheet(_STYLE)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setToolTip("Click to close.")
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        canvas.installEventFilter(self)
        self.hide()

    def say(self, message: str) -> None:
        """Show a message. An empty one takes the last one away."""
        self.setText(in_panel_words(message))
        self.setVisible(bool(message))
        self._place()

    def mousePressEvent(self, event: QEvent) -> None:
        self.say("")

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._place()
        return False

    def _place(self) -> None:
        room = self.parentWidget().width()
        width = min(_WIDTH_PX, room)
        self.setGeometry((room - width) // 2, 10, width, self.heightForWidth(width))
        self.raise_()


def tell(source: QObject | None, message: str) -> None:
    """Show a message in the window that `source` belongs to."""
    while source is not None and source.findChild(Notice) is None:
        source = source.parent()
    if source is not None:
        source.findChild(Notice).say(message)
    elif message:
        show_error(in_panel_words(message))


@contextmanager
def plain_errors(source: QObject | None) -> Iterator[None]:
    """Show what the user can mend as a message with no traceback."""
    try:
        yield
    except (WsikitError, OSError) as error:
        tell(source, str(error))
