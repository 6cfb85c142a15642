"""Run a model on the open slide, or inside a drawn shape."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import shapely
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QSpinBox, QWidget

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.models.card import StainMethod
from wsikit.models.loading import bundled_names, load_model
from wsikit.pipeline.folder.naming import folder_for
from wsikit.progress import Progress
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.grid import MAX_TILE_PX
from wsikit_napari.qt.job_bar import JobBar
from wsikit_napari.qt.jobs import plain_errors
from wsikit_napari.qt.widgets import PathField, button, choice, form, resolution, row, stack, text
from wsikit_napari.scene.regions import drawn_outlines, start_drawing
from wsikit_napari.scene.session import Session

_OWN = "the model's own"


class ClassifyPanel(QWidget):
    finished = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.model = choice()
        for name in bundled_names():
            self.model.addItem(name, name)
        self.about = text()
        self.tile_px, self.overlap_px, self.mpp = QSpinBox(), QSpinBox(), resolution()
        for box in (self.tile_px, self.overlap_px):
            box.setRange(0, MAX_TILE_PX)
            box.setSingleStep(25)
            box.setSuffix(" px")
        self.tile_px.setSpecialValueText(_OWN)
        self.stain = choice(_OWN, *get_args(StainMethod))
        self.rule = choice(_OWN, "focus", "mean", "vote", "max", "top-10", "largest-area")
        self.rule.setEditable(True)
        self.rule.setToolTip("Or type a rule such as area:tumor:0.5mm2.")
        self.out = PathField("Choose a folder for the results", Path.home() / "wsikit-results")
        self.run_slide = button("Classify the whole slide", self.run)
        self.run_region = button("Classify the drawn region", partial(self.run, region=True))
        self.job = JobBar()

        self._controls = QWidget()
        settings = form(
            ("Tile size", self.tile_px),
            ("Overlap", self.overlap_px),
            ("Stain", self.stain),
            ("Slide rule", self.rule),
            ("Resolution (mpp)", self.mpp),
            ("Save under", self.out),
        )
        models = form(("Model", row(self.model, button("Folder…", self._choose_model))))
        regions = row(button("Draw", partial(start_drawing, session)), self.run_region)
        stack(self._controls, models, self.about, settings, self.run_slide, regions, margin=0)
        stack(self, self._controls, self.job).addStretch(1)

        self.job.busy.connect(self._controls.setDisabled)
        self.model.currentIndexChanged.connect(self._describe_model)
        session.scene_changed.connect(self._follow_scene)
        self._describe_model()

    def use_model(self, folder: str) -> None:
        self.model.addItem(load_model(Path(folder)).name, str(Path(folder).absolute()))
        self.model.setCurrentIndex(self.model.count() - 1)

    def run(self, region: bool = False) -> None:
        scene = self._session.scene
        if scene is None or scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        if self.model.currentData() is None:
            raise UsageError("Choose a model first.")
        outlines = drawn_outlines(self._session) if region else []
        stain, rule = self.stain.currentText(), self.rule.currentText().strip()
        model, root = load_model(self.model.currentData()), self.out.require()
        sample = Sample(scene.slide.path, scene.slide.path.name, mpp=self.mpp.value() or None)
        shape = shapely.union_all([polygon(it) for it in outlines]) if region else None
        options: dict[str, Any] = {
            "tile_px": self.tile_px.value() or None,
            "overlap_px": self.overlap_px.value(),
            "stain": None if stain == _OWN else stain,
            "rule": None if rule in (_OWN, "") else rule,
        }

        def work(progress: Progress) -> Path:
            from wsikit.pipeline.classify import classify

            out = folder_for(root, model, shape, mpp=sample.mpp, **options)
            (row,) = classify(sample, model, out, region=shape, progress=progress, **options)
            return row.open().path

        def show(store: Path) -> None:
            self.job.note.setText(f"Saved as {store}")
            # Whoever has moved on to another slide meanwhile is left there.
            if self._session.scene is scene and self._session.open(store):
                self.finished.emit()

        self.job.run(work, show)

    def _follow_scene(self) -> None:
        """A resolution that was typed for one slide must not overrule the next one's."""
        scene = self._session.scene
        given = scene and scene.slide and scene.mpp != scene.slide.mpp and scene.mpp
        self.mpp.setValue(given[0] if given else 0)

    def _choose_model(self) -> None:
        if chosen := QFileDialog.getExistingDirectory(self, "Choose a model folder"):
            self.use_model(chosen)

    def _describe_model(self) -> None:
        self.about.clear()
        if self.model.currentData() is not None:
            with plain_errors():
                card = load_model(self.model.currentData()).card
                self.about.setText(f"{card.describe()}. Classes: {', '.join(card.classes)}.")
