"""Train the open result's model again, with the reviewer's corrections."""

import itertools
from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QLineEdit, QWidget

from wsikit.errors import UsageError
from wsikit.pipeline.replay import model_of
from wsikit.progress import Progress
from wsikit_napari.qt.job_bar import JobBar
from wsikit_napari.qt.widgets import PathField, button, form, resolution, stack, text
from wsikit_napari.scene.session import Session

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
        self.ignored = QLineEdit()
        self.ignored.setPlaceholderText("classes, with commas")
        self.out = PathField("Choose an empty folder for the new model")
        self.run_button = button("Train", self.run)
        self.job = JobBar()
        fields = form(
            ("Original data", self.original),
            ("Its resolution", self.mpp),
            ("Corrections in", self.corrected),
            ("Leave out", self.ignored),
            ("New model", self.out),
        )
        stack(self, text(_ABOUT), fields, self.run_button, self.job).addStretch(1)
        self.job.busy.connect(self.run_button.setDisabled)
        session.scene_changed.connect(self._suggest)

    def run(self) -> None:
        result = self._session.result
        if result is None:
            raise UsageError("Open a result that you have corrected first.")
        corrected, out = self.corrected.require(), self.out.require()
        original, mpp = self.original.path, self.mpp.value() or None
        ignored = [name for name in map(str.strip, self.ignored.text().split(",")) if name]

        def work(progress: Progress) -> Path:
            from wsikit.training.retraining import retrain

            model = model_of(result)
            retrain(
                model,
                corrected,
                out,
                original=original,
                mpp=mpp,
                ignored=ignored,
                progress=progress,
            )
            return out

        self.job.run(work, self._announce)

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
