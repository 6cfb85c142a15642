"""Where the examples come from: the slides, their patients, and outlines drawn elsewhere."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QLineEdit, QTreeWidgetItem, QWidget

from wsikit.interface.progress import Progress
from wsikit.results.corrections.records import Review
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.job_bar import JobBar
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import (
    button,
    fill_table,
    form,
    guarded,
    menu_button,
    row,
    stack,
    table,
    table_row,
    text,
)

_ABOUT = "Open another slide to add it. Name the patients, so that the model can be scored."
_OUTLINES = "QuPath, ASAP or ImageScope (*.geojson *.json *.xml *.gz *.zip)"


class SlideList(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.table = table("Slide", "Patient", "Examples")
        self.table.itemClicked.connect(self._open)
        self.patient = QLineEdit()
        self.patient.editingFinished.connect(lambda: guarded(self, self._name_patient))
        actions = row(
            button("Import outlines…", self._import), button("Leave this slide out", self._remove)
        )
        patient = form(("This slide's patient", self.patient))
        self.earlier, self.job = menu_button("Add a slide painted before", self._earlier), JobBar()
        stack(self, self.table, patient, actions, self.earlier, text(_ABOUT), self.job).addStretch(
            1
        )
        self.job.busy.connect(self.earlier.setDisabled)
        self.job.busy.connect(state.edited)  # Also if it fails after adding some.
        state.changed.connect(self._refresh)

    def _refresh(self) -> None:
        session, slide = self._state.session, self._state.slide
        if session is None or slide is None:
            return
        rows = [
            table_row(None, it.name, it.patient or "", f"{(it.labels() >= 0).sum():,}")
            for it in session.slides
        ]
        fill_table(self.table, rows, session.slides.index(slide))
        self.patient.setText(slide.patient or "")

    def _open(self, item: QTreeWidgetItem) -> None:
        session, _ = self._state.require()
        self._state.open(session.slides[self.table.indexOfTopLevelItem(item)])

    def _earlier(self) -> dict[str, Callable[[], object]]:
        reviews = self._state.require()[0].other_painted_slides()
        if not reviews:
            return {"No other slide has examples of these classes": lambda: None}
        choices = {f"All {len(reviews)}": reviews} if reviews[1:] else {}
        choices |= {it.source.path: [it] for it in reviews}
        return {name: partial(self._add, chosen) for name, chosen in choices.items()}

    def _add(self, reviews: list[Review]) -> None:
        session, _ = self._state.require()

        def work(progress: Progress) -> None:
            for done, review in enumerate(reviews):
                progress.advance("Slides", done, len(reviews))
                session.add_painted_slide(review)

        self.job.run(work, lambda _: None, "Finding the tissue…")

    def _name_patient(self) -> None:
        if self.patient.isModified() and self._state.slide is not None:
            self._state.slide.patient = self.patient.text().strip() or None
            self._state.edited()

    def _import(self) -> None:
        _, slide = self._state.require()
        folder = str(slide.path.parent)
        chosen, _ = QFileDialog.getOpenFileName(self, "Import outlines", folder, _OUTLINES)
        if chosen:
            slide.import_outlines(Path(chosen), partial(tell, self))
            self._state.edited()

    def _remove(self) -> None:
        """Its examples stay with it."""
        session, slide = self._state.require()
        session.remove_slide(slide)
        self._state.follow_scene()
