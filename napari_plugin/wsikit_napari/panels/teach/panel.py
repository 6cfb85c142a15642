"""The Teach panel: the classes, the painting tools and their keys, and the pages below them."""

from functools import partial

import numpy as np
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QProgressBar, QSlider, QTabWidget, QWidget

from wsikit.errors import UsageError
from wsikit_napari.canvas.pointer import (
    BLACK,
    ERASER_COLOUR,
    MAX_RADIUS_PX,
    MIN_RADIUS_PX,
    PAINTING_KEYS,
    RADIUS_STEP_PX,
    Pointer,
    Tool,
)
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import canvas_of
from wsikit_napari.panels.teach.classes import CLASS_KEYS, ClassTable
from wsikit_napari.panels.teach.clusters import ClusterNaming
from wsikit_napari.panels.teach.model import SaveModel
from wsikit_napari.panels.teach.project import ProjectBar
from wsikit_napari.panels.teach.setup import Setup
from wsikit_napari.panels.teach.slides import SlideList
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.panels.teach.suggestions import Suggestions
from wsikit_napari.qt.jobs import time_left
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import (
    guarded,
    row,
    short_label,
    shortcut,
    stack,
    text,
    tool_button,
)


class TeachPanel(QWidget):
    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__()
        self._pointer = pointer
        self._last_error = ""
        state = TeachState(stage, self)
        self.state = state
        self.project = ProjectBar(state)
        self.setup = Setup(state)
        self.classes = ClassTable(state)
        self.suggestions = Suggestions(state)
        self.clusters = ClusterNaming(state)
        self.slides = SlideList(state)
        self.model = SaveModel(state)
        self.parts = QTabWidget()
        self.parts.addTab(self.suggestions, "Check spots")
        self.parts.addTab(self.clusters, "Clusters")
        self.parts.addTab(self.slides, "Examples")
        self.parts.addTab(self.model, "Save")
        self.reading = QProgressBar()
        self.hint = text(style="font-weight: bold")
        self.tools = {
            tool: tool_button(tool, key, partial(self.use, tool))
            for tool, key in PAINTING_KEYS.items()
        }
        self.brush = QSlider(Qt.Orientation.Horizontal)
        self.brush.setRange(MIN_RADIUS_PX, MAX_RADIUS_PX)
        self._workspace = QWidget()
        """All but the setup. It is shown while the open slide is one that is being taught."""
        self._lay_out()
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
            signal.connect(self._show_hint)
        state.ticked.connect(self._follow_reading)
        self._follow_state()
        self._follow_pointer()

    def use(self, tool: Tool) -> None:
        """Take up a tool. One that draws lets go of the chosen tile, so no key labels it unseen."""
        state = self.state
        if tool != "move":
            state.choose_tile(None)
        if tool == "eraser":
            colour = ERASER_COLOUR
        elif state.session is not None and state.label is not None:
            colour = state.session.colours[state.label]
        else:
            colour = BLACK
        self._pointer.use(tool, colour)

    def pick_class(self, name: str) -> None:
        """Make a class the one that is painted."""
        self.state.label = name
        self.use("outline" if self._pointer.tool == "outline" else "brush")
        self.classes.refresh()
        if not self.classes.name.hasFocus():
            canvas_of(self.state.stage.viewer).setFocus()

    def apply(self, points: np.ndarray, radius: float) -> None:
        """Turn a stroke, in level-0 pixels, into examples."""
        tool = self._pointer.tool
        slide = self.state.require_slide()
        if tool == "eraser":
            slide.paint(points, radius, None)
        elif self.state.label is None:
            raise UsageError("Add a class, or choose one in the list, before you paint.")
        elif tool == "outline":
            slide.outline(points, self.state.label)
        else:
            slide.paint(points, radius, self.state.label)
        self.state.edited()

    def showEvent(self, event: QEvent) -> None:
        self.state.set_shown(True)

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self.state.choose_tile(None)
            self.state.set_shown(False)
            self._pointer.use("move")

    def _lay_out(self) -> None:
        workspace = stack(
            self._workspace,
            self.hint,
            self.classes,
            row(*self.tools.values()),
            row(short_label("Brush size"), self.brush),
            self.reading,
            self.parts,
            margin=0,
        )
        workspace.setStretchFactor(self.parts, 1)
        layout = stack(self, self.project, self.setup, self._workspace)
        # The workspace takes all the spare room. While it is hidden, the stretch below does.
        layout.setStretchFactor(self._workspace, 1000)
        layout.addStretch(1)

    def _add_keys(self) -> None:
        bind = partial(shortcut, self._workspace)
        for tool, key in PAINTING_KEYS.items():
            bind(key, partial(self.use, tool))
        for index, key in enumerate(CLASS_KEYS):
            bind(key, partial(self._on_class_key, index))
        bind("[", lambda: self._pointer.resize(self._pointer.radius_px - RADIUS_STEP_PX))
        bind("]", lambda: self._pointer.resize(self._pointer.radius_px + RADIUS_STEP_PX))
        bind("Esc", lambda: self.state.choose_tile(None))
        bind("N", self.suggestions.next_unsure)
        bind("A", self.suggestions.accept)

    def _on_class_key(self, index: int) -> None:
        """Give the chosen tile that class, or with no tile chosen take it up for painting."""
        classes = self.state.require_session().classes
        if index >= len(classes):
            return
        if self.state.tile is None:
            self.pick_class(classes[index])
        else:
            self.suggestions.label_tile(classes[index])

    def _on_stroke(self, points: np.ndarray, radius: float) -> None:
        if self._workspace.isVisible():
            guarded(self, partial(self.apply, points, radius))

    def _on_click(self, x: float, y: float) -> None:
        if self._workspace.isVisible() and self.state.slide is not None:
            self.state.choose_tile(self.state.slide.tile_at(x, y))

    def _follow_tile(self) -> None:
        if self.state.tile is not None:
            self._pointer.use("move")

    def _follow_pointer(self) -> None:
        for tool, push_button in self.tools.items():
            push_button.setChecked(tool == self._pointer.tool)
        self.brush.setValue(self._pointer.radius_px)

    def _follow_state(self) -> None:
        slide = self.state.slide
        if slide is None:
            self._workspace.hide()
            if self.isVisible():
                self._pointer.use("move")
        elif self._workspace.isHidden():
            self._open_workspace()
        self._follow_reading()

    def _open_workspace(self) -> None:
        self._workspace.show()
        if self.parts.currentWidget() is self.model:
            self.parts.setCurrentWidget(self.suggestions)
        if not self.state.require_session().classes:
            self.classes.name.setFocus()

    def _follow_reading(self) -> None:
        if self.state.session is None:
            return
        done, total, seconds_left, error = self.state.session.status()
        self.reading.setVisible(done < total)
        self.reading.setRange(0, max(total, 1))
        self.reading.setValue(done)
        self.reading.setFormat(
            f"Reading the tissue: {done / max(total, 1):.0%}{time_left(seconds_left)}"
        )
        if error and error != self._last_error:
            tell(self, error)
        self._last_error = error or ""

    def _show_hint(self) -> None:
        self.hint.setText(self._next_step())

    def _next_step(self) -> str:
        state = self.state
        if state.session is None or not state.session.classes:
            return "Name a class, then paint a few examples of it."
        answer = state.answer()
        if answer is not None:
            return f"This spot: {answer.label} {answer.probability:.2f}. Press A to agree."
        if state.map is None:
            return state.missing or "The map is on its way."
        return "Choose a class, and paint where the map is wrong."
