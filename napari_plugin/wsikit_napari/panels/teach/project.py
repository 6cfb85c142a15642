"""The open project's name, with the buttons that undo and redo anything in it."""

from functools import partial

from qtpy.QtWidgets import QWidget

from wsikit.projects.project import Step
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.widgets import ElidedLabel, button, row, shortcut, stack, text


class ProjectBar(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.title = ElidedLabel()
        self.title.setToolTip("The open project")
        self.undo_button = button("Undo", self.undo)
        self.redo_button = button("Redo", self.redo)
        self.undo_button.setToolTip("Ctrl+Z")
        self.redo_button.setToolTip("Ctrl+Shift+Z")
        close_button = button("Close project", partial(state.begin, None))
        close_button.setToolTip("Everything in it is saved already.")
        self.note = text()
        bar = row(self.title, self.undo_button, self.redo_button, close_button)
        bar.layout().setStretchFactor(self.title, 1)
        stack(self, bar, self.note, margin=0)
        shortcut(self, "Ctrl+Z", self.undo)
        shortcut(self, "Ctrl+Shift+Z", self.redo)
        shortcut(self, "Ctrl+Y", self.redo)
        state.changed.connect(self._follow_state)
        self._follow_state()

    def undo(self) -> None:
        if self._state.session is not None:
            self._show("Undone", self._state.session.undo())

    def redo(self) -> None:
        if self._state.session is not None:
            self._show("Redone", self._state.session.redo())

    def _show(self, outcome: str, step: Step | None) -> None:
        """Turn to the slide that a step changed, so that nothing changes unseen."""
        state = self._state
        if step is None or state.session is None:
            return
        changed = [slide for slide in state.session.slides if slide.fingerprint in step.slides]
        if changed and state.slide not in changed:
            state.open(changed[0])
        state.edited()
        self.note.setText(f"{outcome}: {step.description}.")

    def _follow_state(self) -> None:
        session = self._state.session
        self.setVisible(session is not None)
        self.note.clear()
        if session is not None:
            self.title.setText(session.project.name)
            self.undo_button.setEnabled(session.project.to_undo() is not None)
            self.redo_button.setEnabled(session.project.to_redo() is not None)
