"""Where the examples come from: the slides, their patients, and outlines drawn elsewhere."""

from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QLineEdit, QTreeWidgetItem, QWidget

from wsikit_napari.panels.teach.lesson import Lesson
from wsikit_napari.qt.widgets import (
    button,
    fill_table,
    form,
    guarded,
    row,
    stack,
    table,
    table_row,
    text,
)

_ABOUT = "Open another slide to add it. Name the patients, so that the model can be scored."
_OUTLINES = "QuPath, ASAP or ImageScope (*.geojson *.json *.xml *.gz *.zip)"


class Sources(QWidget):
    def __init__(self, lesson: Lesson) -> None:
        super().__init__()
        self._lesson = lesson
        self.slides = table("Slide", "Patient", "Examples")
        self.slides.itemClicked.connect(self._open)
        self.patient = QLineEdit()
        self.patient.editingFinished.connect(lambda: guarded(self, self._name_patient))
        actions = row(
            button("Import outlines…", self._import), button("Leave this slide out", self._remove)
        )
        patient = form(("This slide's patient", self.patient))
        stack(self, self.slides, patient, actions, text(_ABOUT)).addStretch(1)
        lesson.changed.connect(self._refresh)

    def _refresh(self) -> None:
        session, slide = self._lesson.session, self._lesson.slide
        if session is None or slide is None:
            return
        rows = [
            table_row(None, it.name, it.patient or "", f"{(it.labels() >= 0).sum():,}")
            for it in session.slides
        ]
        fill_table(self.slides, rows, session.slides.index(slide))
        self.patient.setText(slide.patient or "")

    def _open(self, item: QTreeWidgetItem) -> None:
        session, _ = self._lesson.require()
        self._lesson.open(session.slides[self.slides.indexOfTopLevelItem(item)])

    def _name_patient(self) -> None:
        if self.patient.isModified() and self._lesson.slide is not None:
            self._lesson.slide.patient = self.patient.text().strip() or None
            self._lesson.edited()

    def _import(self) -> None:
        _, slide = self._lesson.require()
        folder = str(slide.path.parent)
        chosen, _ = QFileDialog.getOpenFileName(self, "Import outlines", folder, _OUTLINES)
        if chosen:
            slide.import_outlines(Path(chosen))
            self._lesson.edited()

    def _remove(self) -> None:
        """Its examples stay with it."""
        session, slide = self._lesson.require()
        session.remove_slide(slide)
        self._lesson.follow_scene()
