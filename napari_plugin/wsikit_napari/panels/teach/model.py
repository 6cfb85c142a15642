"""Save what has been taught as an ordinary model, and say how far it has been checked."""

from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QLineEdit, QWidget

from wsikit.errors import UsageError
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.job_bar import JobBar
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


class SaveModel(QWidget):
    saved = Signal(object)

    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state, self._session = state, state.session
        self.name, self.organ = QLineEdit("my-model"), QLineEdit()
        self.organ.setPlaceholderText("such as breast, frozen section")
        self.out = FolderField("Choose a folder for the model", Path.home() / "wsikit-models")
        self.save_button = main_button("Save the model", self.save)
        finish = button("Finish teaching", partial(state.begin, None))
        finish.setToolTip("Your examples are kept with their slides.")
        self.score, self.job = text(), JobBar()
        fields = form(("Name", self.name), ("Tissue", self.organ), ("Save under", self.out))
        stack(self, fields, row(self.save_button, finish), self.score, self.job).addStretch(1)
        self.job.busy.connect(self.save_button.parentWidget().setDisabled)
        state.changed.connect(self._follow)

    def save(self) -> None:
        session, _ = self._state.require()
        name, root = self.name.text().strip(), self.out.require()
        if not name or Path(name).name != name:
            raise UsageError("Give the model a name, with no slash in it.")
        # Each round gets a folder of its own, since results name the model that made them.
        names = chain([name], (f"{name}-{number}" for number in count(2)))
        folder = next(root / it for it in names if not (root / it).exists())
        save = partial(session.save, folder, organ=self.organ.text().strip() or None)
        self.job.run(
            lambda progress: save(progress=progress), self._announce, "Scoring and saving…"
        )

    def _announce(self, saved: Any) -> None:
        self.score.setStyleSheet("" if saved.validated else WARNING_STYLE)
        self.score.setText(saved.describe())
        self.job.note.setText(f"Saved as {saved.folder.name}, and chosen under Classify.")
        self.saved.emit(saved.folder)

    def _follow(self) -> None:
        """The last model's tissue must not end up in the next one's card."""
        if self._state.session is not self._session:
            self._session = self._state.session
            for each in (self.organ, self.score, self.job.note):
                each.clear()
