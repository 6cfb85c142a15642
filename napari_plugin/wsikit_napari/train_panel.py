"""Train the open result's model again, with the reviewer's corrections."""

import itertools
from functools import partial
from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QWidget

from wsikit.errors import UsageError
from wsikit_napari.parts import JobBar, PathField, button, form, resolution, stack, text
from wsikit_napari.running import retrain
from wsikit_napari.session import Session

_ABOUT = (
    "Train the open result's model again, with the same settings, on its original data and your "
    "corrections. With no original data it learns only the classes that you corrected. "
    "Judge the new model on slides that you did not correct."
)


class TrainPanel(QWidget):
    trained = Signal(str)

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.original = PathField("Choose the original data", files="Tables (*.csv *.tsv *.xlsx)")
        self.mpp = resolution()
        self.mpp.setToolTip("For the original images that state no resolution.")
        self.corrected = PathField("Choose the results folder that holds the corrections")
        self.out = PathField("Choose an empty folder for the new model")
        self.run_button = button("Train", self.run)
        self.job = JobBar()
        fields = form(
            ("Original data", self.original),
            ("Its resolution", self.mpp),
            ("Corrections in", self.corrected),
            ("New model", self.out),
        )
        stack(self, text(_ABOUT), fields, self.run_button, self.job).addStretch(1)
        self.job.busy.connect(self.run_button.setDisabled)
        session.scene_changed.connect(self._suggest)

    def run(self) -> None:
        result = self._session.result
        if result is None:
            raise UsageError("Open a result that you have corrected first.")
        paths = self.original.path, self.corrected.require(), self.out.require()
        self.job.run(partial(retrain, result, *paths, self.mpp.value() or None), self._announce)

    def _announce(self, folder: Path) -> None:
        self.job.note.setText(f"Its figures are in {folder / 'report.html'}")
        self.trained.emit(str(folder))

    def _suggest(self) -> None:
        result = self._session.result
        if result is None:
            return
        if self.original.path is None:
            mpp = result.card.training.get("mpp")
            self.mpp.setValue(mpp if isinstance(mpp, int | float) else 0)
        self.corrected.suggest(result.path.parent)
        folders = (Path.home() / "wsikit-models" / f"corrected-{n}" for n in itertools.count(1))
        self.out.suggest(next(folder for folder in folders if not folder.exists()))
