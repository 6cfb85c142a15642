"""The buttons with which a panel has the user draw regions, and runs inside them."""

import numpy as np
import shapely
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QPushButton, QWidget

from wsikit.tiling.annotation_files.outlines import polygon
from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import button, row, stack


class RegionButtons(QWidget):
    """Draw, `run` and Clear. The regions last while these are on show."""

    def __init__(self, stage: Stage, pointer: Pointer, run: QPushButton) -> None:
        super().__init__()
        self._stage = stage
        self._pointer = pointer
        self._run = run
        self.draw = button("Draw a region", self._toggle_drawing)
        self.draw.setCheckable(True)
        self._clear = button("Clear", lambda: stage.set_regions([]))
        stack(self, row(self.draw, run, self._clear), margin=0)

        pointer.traced.connect(self._add_region)
        pointer.tool_changed.connect(self._follow_stage)
        stage.marks_changed.connect(self._follow_stage)
        stage.scene_changed.connect(self._follow_stage)
        self._follow_stage()

    def shape(self) -> shapely.Geometry:
        """Return all that is drawn, in level-0 pixels."""
        return shapely.union_all([polygon(points) for points in self._stage.regions])

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self._pointer.use("move")
            self._stage.set_regions([])

    def _toggle_drawing(self) -> None:
        self._pointer.use("outline" if self.draw.isChecked() else "move")

    def _add_region(self, points: np.ndarray) -> None:
        if not self.isVisible():
            return
        if len(points) > 2 and polygon(points).area > 0:
            self._stage.set_regions([*self._stage.regions, points])
            tell(self, "")
        else:
            tell(self, "Hold the button down, and trace right round the region.")

    def _follow_stage(self) -> None:
        self.draw.setChecked(self._pointer.tool == "outline")
        self.draw.setEnabled(bool(self._stage.scene and self._stage.scene.slide))
        for control in (self._run, self._clear):
            control.setEnabled(bool(self._stage.regions))
