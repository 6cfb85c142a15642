"""The Teach panel: the classes, the painting tools and their keys, and the parts below them."""

from functools import partial

import numpy as np
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QProgressBar, QSlider, QTabWidget, QWidget

from wsikit.errors import UsageError
from wsikit_napari.panels.teach.classes import KEYS, Classes
from wsikit_napari.panels.teach.clusters import Clusters
from wsikit_napari.panels.teach.model import SaveModel
from wsikit_napari.panels.teach.setup import Setup
from wsikit_napari.panels.teach.slides import SlideList
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.panels.teach.suggestions import Suggestions
from wsikit_napari.qt.job_bar import time_left
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import button, guarded, row, shortcut, stack, text, word
from wsikit_napari.scene.pointer import RADII_PX, Pointer, Tool
from wsikit_napari.scene.stage import Stage
from wsikit_napari.scene.viewport import canvas_of

_TOOLS: dict[Tool, str] = {"move": "M", "brush": "B", "outline": "O", "eraser": "E"}
_ERASER = 255, 255, 255


class TeachPanel(QWidget):
    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__()
        self._pointer = pointer
        self.state = state = TeachState(stage, self)
        self.setup, self.classes = Setup(state), Classes(state)
        self.suggestions, self.clusters = Suggestions(state), Clusters(state)
        self.slides, self.model = SlideList(state), SaveModel(state)
        self.parts = QTabWidget()
        self.parts.addTab(self.suggestions, "Check tiles")
        self.parts.addTab(self.clusters, "Clusters")
        self.parts.addTab(self.slides, "Examples")
        self.parts.addTab(self.model, "Save")
        self.reading, self.hint = QProgressBar(), text(style="font-weight: bold")
        self._error = ""

        self.tools = {it: button(it.capitalize(), partial(self.use, it)) for it in _TOOLS}
        self.brush = QSlider(Qt.Orientation.Horizontal)
        self.brush.setRange(*RADII_PX)
        self.undo_button, self.redo_button = button("Undo", self.undo), button("Redo", self.redo)
        self.undo_button.setToolTip("Ctrl+Z")
        self.redo_button.setToolTip("Ctrl+Shift+Z")
        history = row(word("Brush size"), self.brush, self.undo_button, self.redo_button)
        self._working = QWidget()
        top = self.hint, self.classes, row(*self.tools.values()), history, self.reading
        stack(self._working, *top, self.parts, margin=0).setStretchFactor(self.parts, 1)
        layout = stack(self, self.setup, self._working)
        layout.setStretchFactor(self._working, 1000)
        layout.addStretch(1)

        self._add_keys()
        self.brush.valueChanged.connect(pointer.resize)
        self.classes.picked.connect(self.pick_class)
        pointer.tool_changed.connect(self._follow_pointer)
        pointer.clicked.connect(self._on_click)
        pointer.traced.connect(self._on_stroke)
        state.changed.connect(self._follow_state)
        state.tile_changed.connect(self._follow_tile)
        state.mapped.connect(self._follow_reading)
        for signal in (state.changed, state.mapped, state.tile_changed):
            signal.connect(self._advise)
        state.ticked.connect(self._follow_reading)
        self._follow_state()
        self._follow_pointer()

    def use(self, tool: Tool) -> None:
        """Any tool that draws lets go of the chosen tile, so that a key cannot label it unseen."""
        state = self.state
        colour = (0, 0, 0)
        if tool != "move":
            state.choose_tile(None)
        if state.session is not None and state.label is not None:
            colour = state.session.colours[state.label]
        self._pointer.use(tool, _ERASER if tool == "eraser" else colour)

    def pick_class(self, name: str) -> None:
        self.state.label = name
        self.use("outline" if self._pointer.tool == "outline" else "brush")
        self.classes.refresh()
        if not self.classes.name.hasFocus():
            canvas_of(self.state.stage.viewer).setFocus()

    def apply(self, points: np.ndarray, radius: float) -> None:
        """Turn a stroke, in level-0 pixels, into examples."""
        tool, state = self._pointer.tool, self.state
        _, slide = state.require()
        if tool != "eraser" and state.label is None:
            raise UsageError("Add a class, or choose one in the list, before you paint.")
        label = None if tool == "eraser" else state.label
        if tool == "outline":
            slide.outline(points, label)
        else:
            slide.paint(points, radius, label)
        state.edited()

    def undo(self) -> None:
        self.state.require()[1].undo()
        self.state.edited()

    def redo(self) -> None:
        self.state.require()[1].redo()
        self.state.edited()

    def showEvent(self, event: QEvent) -> None:
        self.state.set_shown(True)

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self.state.choose_tile(None)
            self.state.set_shown(False)
            self._pointer.use("move")

    def _add_keys(self) -> None:
        keyed = partial(shortcut, self._working)
        for tool, key in _TOOLS.items():
            self.tools[tool].setCheckable(True)
            self.tools[tool].setToolTip(f"Key {key}. The right mouse button moves the view.")
            keyed(key, partial(self.use, tool))
        for index, key in enumerate(KEYS):
            keyed(key, partial(self._press_number, index))
        keyed("Ctrl+Z", self.undo)
        for key in ("Ctrl+Shift+Z", "Ctrl+Y"):
            keyed(key, self.redo)
        keyed("[", lambda: self._pointer.resize(self._pointer.radius_px - 4))
        keyed("]", lambda: self._pointer.resize(self._pointer.radius_px + 4))
        keyed("Esc", lambda: self.state.choose_tile(None))
        self.suggestions.add_keys(self._working)

    def _press_number(self, index: int) -> None:
        for name in self.state.require()[0].classes[index : index + 1]:
            if self.state.tile is None:
                self.pick_class(name)
            else:
                self.suggestions.label_tile(name)

    def _on_stroke(self, points: np.ndarray, radius: float) -> None:
        if self._working.isVisible():
            guarded(self, partial(self.apply, points, radius))

    def _on_click(self, x: float, y: float) -> None:
        if self._working.isVisible() and self.state.slide is not None:
            self.state.choose_tile(self.state.slide.tile_at(x, y))

    def _follow_tile(self) -> None:
        if self.state.tile is not None:
            self._pointer.use("move")

    def _follow_pointer(self) -> None:
        for tool, control in self.tools.items():
            control.setChecked(tool == self._pointer.tool)
        self.brush.setValue(self._pointer.radius_px)

    def _follow_state(self) -> None:
        slide = self.state.slide
        is_new = slide is not None and self._working.isHidden()
        self._working.setVisible(slide is not None)
        if is_new and self.parts.currentWidget() is self.model:
            self.parts.setCurrentWidget(self.suggestions)
        if is_new and not self.state.require()[0].classes:
            self.classes.name.setFocus()
        if slide is not None:
            self.undo_button.setEnabled(slide.can_undo)
            self.redo_button.setEnabled(slide.can_redo)
        elif self.isVisible():
            self._pointer.use("move")
        self._follow_reading()

    def _follow_reading(self) -> None:
        if (session := self.state.session) is None:
            return
        done, total, seconds_left, error = session.status()
        self.reading.setVisible(done < total)
        self.reading.setRange(0, max(total, 1))
        self.reading.setValue(done)
        self.reading.setFormat(f"Reading tiles: {done:,} of {total:,}{time_left(seconds_left)}")
        if error and error != self._error:
            tell(self, error)
        self._error = error or ""

    def _advise(self) -> None:
        state = self.state
        if state.session is None or not state.session.classes:
            self.hint.setText("Name a class, then paint a few examples of it.")
        elif answer := state.answer():
            self.hint.setText("This tile: {} {:.2f}. Press A to agree.".format(*answer))
        elif state.map is None:
            self.hint.setText(state.missing or "The map is on its way.")
        else:
            self.hint.setText("Choose a class, and paint where the map is wrong.")
