"""Save what has been taught as an ordinary model, and say how far it has been checked."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QLineEdit, QWidget

from wsikit.errors import UsageError
from wsikit.interface.progress import Progress
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.widgets import (
    WARNING_STYLE,
    FolderField,
    button,
    form,
    main_button,
    row,
    stack,
    text,
)

if TYPE_CHECKING:
    from wsikit.teaching.saving import Saved


class SaveModel(QWidget):
    saved = Signal(object)
    """The folder of the model that was saved."""

    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self._last_session = state.session
        self.name = QLineEdit("my-model")
        self.organ = QLineEdit()
        self.organ.setPlaceholderText("such as breast, frozen section")
        self.out = FolderField("Choose a folder for the model", Path.home() / "wsikit-models")
        self.save_button = main_button("Save the model", self.save)
        finish_button = button("Finish teaching", partial(state.begin, None))
        finish_button.setToolTip("Your examples are kept with their slides.")
        self.score = text()
        self.job_bar = JobBar()
        fields = form(("Name", self.name), ("Tissue", self.organ), ("Save under", self.out))
        actions = row(self.save_button, finish_button)
        stack(self, fields, actions, self.score, self.job_bar).addStretch(1)
        self.job_bar.busy.connect(actions.setDisabled)
        state.changed.connect(self._follow_state)

    def save(self) -> None:
        session = self._state.require_session()
        name = self.name.text().strip()
        root = self.out.require()
        if not name or Path(name).name != name:
            raise UsageError("Give the model a name, with no slash in it.")
        # Each round gets a folder of its own, since results name the model that made them.
        folder = _unused_folder(root, name)
        organ = self.organ.text().strip() or None

        def work(progress: Progress) -> "Saved":
            return session.save(folder, organ=organ, progress=progress)

        self.job_bar.run(work, self._announce, "Scoring and saving…")

    def _announce(self, saved: "Saved") -> None:
        self.score.setStyleSheet("" if saved.validated else WARNING_STYLE)
        self.score.setText(saved.describe())
        self.job_bar.note.setText(f"Saved as {saved.folder.name}, and chosen under Classify.")
        self.saved.emit(saved.folder)

    def _follow_state(self) -> None:
        """Clear the page for a new session, so that its card never gets the last one's tissue."""
        if self._state.session is not self._last_session:
            self._last_session = self._state.session
            self.organ.clear()
            self.score.clear()
            self.job_bar.note.clear()


def _unused_folder(root: Path, name: str) -> Path:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not in `root`."""
    folder = root / name
    number = 1
    while folder.exists():
        number += 1
        folder = root / f"{name}-{number}"
    return folder
