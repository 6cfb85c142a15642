"""Save what has been taught as an ordinary model, and say how far it has been checked."""

import re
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
    form,
    main_button,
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
        self.name = QLineEdit()
        self.organ = QLineEdit()
        self.organ.setPlaceholderText("such as breast, frozen section")
        self.out = FolderField("Choose a folder for the model", Path.home() / "wsikit-models")
        self.save_button = main_button("Save the model", self.save)
        self.score = text()
        self.job_bar = JobBar()
        fields = form(("Name", self.name), ("Tissue", self.organ), ("Save under", self.out))
        stack(self, fields, self.save_button, self.score, self.job_bar).addStretch(1)
        self.job_bar.busy.connect(self.save_button.setDisabled)
        state.began.connect(self._follow_project)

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

    def _follow_project(self) -> None:
        """Fill the page from the open project, so that its card never gets another's tissue."""
        session = self._state.session
        self.score.clear()
        self.job_bar.note.clear()
        if session is not None:
            words = re.findall(r"\w+", session.project.name.lower())
            self.name.setText("-".join(words) or "my-model")
            self.organ.setText(session.project.contents.organ or "")


def _unused_folder(root: Path, name: str) -> Path:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not in `root`."""
    folder = root / name
    number = 1
    while folder.exists():
        number += 1
        folder = root / f"{name}-{number}"
    return folder
