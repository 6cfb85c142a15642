"""The chosen tile: as scanned, in the colours that the model saw, and where the model looked."""

from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QCheckBox, QFrame, QGridLayout, QLabel

from wsikit.pipeline import replay
from wsikit.results.pictures.blending import painted_maps
from wsikit.results.pictures.captions import channel_title
from wsikit.slides.geometry import Box
from wsikit_napari.panels.wording import format_measure
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import pixmap, text
from wsikit_napari.scene.stage import Stage
from wsikit_napari.scene.viewport import canvas_of

_SIDE_PX = 116
Picture = tuple[np.ndarray | None, str]  # or, with no pixels, the reason


class TileView(QFrame):
    """It lies in the canvas's corner while a tile is chosen."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(canvas_of(stage.viewer))
        self._stage = stage
        self._tile: int | None = None
        self._jobs: dict[QLabel, Job] = {}
        self.caption = text(style="font-weight: bold")
        self.scanned, self.normalised, self.attention = pictures = QLabel(), QLabel(), QLabel()
        self.show_normalised, self.show_attention = QCheckBox("Normalised"), QCheckBox("Attention")
        grid = QGridLayout(self)
        grid.setContentsMargins(6, 4, 6, 4)
        grid.setSpacing(3)
        grid.addWidget(self.caption, 0, 0, 1, 3)
        titles = text("As scanned"), self.show_normalised, self.show_attention
        for column, (picture, title) in enumerate(zip(pictures, titles, strict=True)):
            picture.setFixedSize(_SIDE_PX, _SIDE_PX)
            picture.setWordWrap(True)
            picture.setAlignment(Qt.AlignmentFlag.AlignCenter)
            picture.setStyleSheet("background: rgba(128, 128, 128, 40); font-size: 8pt")
            grid.addWidget(picture, 1, column)
            grid.addWidget(title, 2, column)
        self.show_normalised.toggled.connect(self._show)
        self.show_attention.toggled.connect(self._show)
        self.parentWidget().installEventFilter(self)
        self.setCursor(Qt.CursorShape.ArrowCursor)
        # A click here must not reach the slide below.
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.hide()

    def show_tile(self, tile: int | None) -> None:
        self._tile = tile
        self._show()
        self.setVisible(tile is not None)
        self._move_to_corner()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._move_to_corner()
        return False

    def _move_to_corner(self) -> None:
        self.adjustSize()
        self.move(8, self.parentWidget().height() - self.height() - 8)

    def _show(self) -> None:
        scene, result, tile = self._stage.scene, self._stage.result, self._tile
        for job in self._jobs.values():
            job.cancel()
        for picture in (self.scanned, self.normalised, self.attention):
            picture.clear()
        if scene is None or result is None or tile is None:
            return
        if not result.readable[tile]:
            self.caption.setText("This tile is unreadable")
            return
        box = Box(*result.grid.select([tile]).boxes_level0[0])
        values = result.values[tile]
        highest = np.argsort(-values)[:2]
        titles = [channel_title(result, name) for name in result.channels]
        best = (f"{titles[i]} {format_measure(result, values[i])}" for i in highest)
        is_cluster = result.header.kind == "clusters"
        found = result.channels[highest[0]] if is_cluster else ", ".join(best)
        doubt = " (unfamiliar tissue)" * result.header.is_unfamiliar
        self.caption.setText(f"This tile: {found}{doubt}")
        pixels = scene.picture(box, _SIDE_PX)
        self.scanned.setPixmap(pixmap(pixels))

        def normalise() -> Picture:
            stain = result.header.stain
            if stain is None or not (stain.fit or stain.lab):
                reason = (stain and stain.unfitted_because) or "it was turned off"
                return None, f"Not normalised: {reason}"
            icc = scene.card is not None and scene.card.preprocessing.icc
            return replay.normalised(result, scene.picture(box, _SIDE_PX, icc=icc)), "Normalised"

        def explain() -> Picture:
            if scene.slide is None:
                return None, "Locate the slide first"
            if scene.card is None:
                return None, "Only a classifier has one"
            method, placed = replay.explain_tile(result, scene.slide, tile)
            return np.asarray(painted_maps(Image.fromarray(pixels), box, placed)), method

        self._make(self.normalised, self.show_normalised, normalise)
        self._make(self.attention, self.show_attention, explain)

    def _make(self, picture: QLabel, switch: QCheckBox, work: Callable[[], Picture]) -> None:
        if not switch.isChecked():
            return
        picture.setText("Working…")
        job = self._jobs[picture] = Job(lambda _: work())
        job.returned.connect(partial(self._place, picture, switch))
        job.failed.connect(lambda _: switch.setChecked(False))
        job.failed.connect(partial(tell, self))
        self.destroyed.connect(job.cancel)
        job.start()

    def _place(self, picture: QLabel, switch: QCheckBox, made: Picture) -> None:
        pixels, words = made
        if pixels is None:
            picture.setText(words)
        else:
            picture.setPixmap(pixmap(pixels))
            switch.setText(words if words == "Grad-CAM" else words.split()[0].capitalize())
            picture.setToolTip(words)
