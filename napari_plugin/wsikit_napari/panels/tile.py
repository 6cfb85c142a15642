"""The chosen tile: as scanned, in the colours that the model saw, and where the model looked."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QCheckBox, QFrame, QGridLayout, QLabel

from wsikit.viewing.tiles import (
    TilePicture,
    explained_tile,
    normalised_tile,
    tile_box,
    tile_caption,
)
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import canvas_of
from wsikit_napari.qt.jobs import BackgroundJob
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import pixmap, text

_SIDE_PX = 116
_MARGIN_PX = 8


class TileView(QFrame):
    """Three pictures of a tile, which lie in the canvas's corner while one is chosen."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(canvas_of(stage.viewer))
        self._stage = stage
        self._tile: int | None = None
        self._jobs: dict[QLabel, BackgroundJob] = {}
        self.caption = text(style="font-weight: bold")
        self.scanned = _picture_frame()
        self.normalised = _picture_frame()
        self.attention = _picture_frame()
        self.show_normalised = QCheckBox("Normalised")
        self.show_attention = QCheckBox("Attention")

        grid = QGridLayout(self)
        grid.setContentsMargins(6, 4, 6, 4)
        grid.setSpacing(3)
        grid.addWidget(self.caption, 0, 0, 1, 3)
        columns = (
            (self.scanned, text("As scanned")),
            (self.normalised, self.show_normalised),
            (self.attention, self.show_attention),
        )
        for column, (frame, title) in enumerate(columns):
            grid.addWidget(frame, 1, column)
            grid.addWidget(title, 2, column)

        self.show_normalised.toggled.connect(self._refresh)
        self.show_attention.toggled.connect(self._refresh)
        self.parentWidget().installEventFilter(self)
        self.setCursor(Qt.CursorShape.ArrowCursor)
        # A click here must not reach the slide below.
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.hide()

    def show_tile(self, tile: int | None) -> None:
        self._tile = tile
        self._refresh()
        self.setVisible(tile is not None)
        self._move_to_corner()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._move_to_corner()
        return False

    def _move_to_corner(self) -> None:
        self.adjustSize()
        self.move(_MARGIN_PX, self.parentWidget().height() - self.height() - _MARGIN_PX)

    def _refresh(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        for frame in (self.scanned, self.normalised, self.attention):
            frame.clear()
        scene = self._stage.scene
        tile = self._tile
        if scene is None or scene.result is None or tile is None:
            return
        self.caption.setText(tile_caption(scene.result, tile))
        if not scene.result.readable[tile]:
            return
        self.scanned.setPixmap(pixmap(scene.picture(tile_box(scene.result, tile), _SIDE_PX)))
        if self.show_normalised.isChecked():
            normalise = partial(normalised_tile, scene, tile, _SIDE_PX)
            self._start_picture(self.normalised, self.show_normalised, normalise)
        if self.show_attention.isChecked():
            explain = partial(explained_tile, scene, tile, _SIDE_PX)
            self._start_picture(self.attention, self.show_attention, explain)

    def _start_picture(
        self, frame: QLabel, switch: QCheckBox, make: Callable[[], TilePicture]
    ) -> None:
        frame.setText("Working…")
        job = BackgroundJob(lambda _: make())
        self._jobs[frame] = job
        job.returned.connect(partial(self._show_picture, frame, switch))
        job.failed.connect(lambda _: switch.setChecked(False))
        job.failed.connect(partial(tell, self))
        self.destroyed.connect(job.cancel)
        job.start()

    def _show_picture(self, frame: QLabel, switch: QCheckBox, picture: TilePicture) -> None:
        if picture.pixels is None:
            frame.setText(picture.words)
            return
        frame.setPixmap(pixmap(picture.pixels))
        frame.setToolTip(picture.words)
        # There is room under the picture for only the first word of the method's name.
        first_word = picture.words.split()[0]
        switch.setText(first_word[0].upper() + first_word[1:])


def _picture_frame() -> QLabel:
    frame = QLabel()
    frame.setFixedSize(_SIDE_PX, _SIDE_PX)
    frame.setWordWrap(True)
    frame.setAlignment(Qt.AlignmentFlag.AlignCenter)
    frame.setStyleSheet("background: rgba(128, 128, 128, 40); font-size: 8pt")
    return frame
