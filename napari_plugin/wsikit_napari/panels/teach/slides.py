"""Where the examples come from: the slides, their patients, and outlines drawn elsewhere."""

from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QLineEdit, QTreeWidgetItem, QWidget

from wsikit.interface.progress import Progress
from wsikit.projects.earlier import all_earlier_strokes
from wsikit.results.marks.records import Review
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import (
    MenuEntries,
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
_OUTLINE_TYPES = "QuPath, ASAP or ImageScope (*.geojson *.json *.xml *.gz *.zip)"


class SlideList(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self.table = table("Slide", "Patient", "Examples")
        self.table.itemClicked.connect(self._open_slide)
        self.patient = QLineEdit()
        self.patient.editingFinished.connect(lambda: guarded(self, self._name_patient))
        self.earlier = menu_button("Add strokes from an earlier version", self._earlier_slides)
        self.job_bar = JobBar()
        patient_field = form(("This slide's patient", self.patient))
        actions = row(
            button("Import outlines…", self._import_outlines),
            button("Leave this slide out", self._remove_slide),
        )
        layout = stack(
            self, self.table, patient_field, actions, self.earlier, text(_ABOUT), self.job_bar
        )
        layout.addStretch(1)
        self.job_bar.busy.connect(self.earlier.setDisabled)
        self.job_bar.busy.connect(state.edited)  # Also if the job fails after adding some slides.
        state.changed.connect(self._refresh)
        state.began.connect(lambda: self.earlier.setVisible(any(all_earlier_strokes())))

    def _refresh(self) -> None:
        session = self._state.session
        shown = self._state.slide
        if session is None or shown is None:
            return
        rows = []
        for slide in session.slides:
            examples = (slide.labels() >= 0).sum()
            rows.append(table_row(None, slide.name, slide.patient or "", f"{examples:,}"))
        fill_table(self.table, rows, session.slides.index(shown))
        self.patient.setText(shown.patient or "")

    def _open_slide(self, item: QTreeWidgetItem) -> None:
        slides = self._state.require_session().slides
        self._state.open(slides[self.table.indexOfTopLevelItem(item)])

    def _earlier_slides(self) -> MenuEntries:
        reviews = self._state.require_session().other_painted_slides()
        if not reviews:
            return {"No other slide has strokes of these classes": lambda: None}
        entries: MenuEntries = {}
        if len(reviews) > 1:
            entries[f"All {len(reviews)}"] = partial(self._add_slides, reviews)
        for review in reviews:
            entries[review.source.path] = partial(self._add_slides, [review])
        return entries

    def _add_slides(self, reviews: list[Review]) -> None:
        session = self._state.require_session()

        def work(progress: Progress) -> None:
            for done, review in enumerate(reviews):
                progress.advance("Slides", done, len(reviews))
                session.add_painted_slide(review)

        self.job_bar.run(work, lambda _: None, "Finding the tissue…")

    def _name_patient(self) -> None:
        if self.patient.isModified() and self._state.slide is not None:
            self._state.slide.patient = self.patient.text().strip() or None
            self._state.edited()

    def _import_outlines(self) -> None:
        slide = self._state.require_slide()
        folder = str(slide.path.parent)
        chosen, _ = QFileDialog.getOpenFileName(self, "Import outlines", folder, _OUTLINE_TYPES)
        if chosen:
            slide.import_outlines(Path(chosen), partial(tell, self))
            self._state.edited()

    def _remove_slide(self) -> None:
        self._state.require_session().remove_slide(self._state.require_slide())
        self._state.follow_scene()
