"""Run a model on the open slide, inside a drawn region, or on a folder of slides."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import shapely
from qtpy.QtCore import QEvent, QSignalBlocker, Signal
from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox, QFileDialog, QSpinBox, QWidget

from wsikit.cohorts.inputs import sample_of
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.progress import Progress
from wsikit.models.card import StainMethod
from wsikit.models.loading import bundled_cards, bundled_names, load_model
from wsikit.models.vocabulary import organ_of
from wsikit.pipeline.folder.state import folder_for
from wsikit.teaching.rounds import remember_model, saved_models
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.grid import MAX_TILE_PX
from wsikit_napari.qt.job_bar import JobBar
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import (
    FolderField,
    button,
    choice,
    form,
    heading,
    main_button,
    row,
    shortcut,
    stack,
    text,
)
from wsikit_napari.scene.pointer import Pointer
from wsikit_napari.scene.stage import Stage

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_OWN = "the model's own"


class ClassifyPanel(QWidget):
    classified_slide = Signal()
    classified_folder = Signal(object)

    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__()
        self._stage, self._pointer = stage, pointer
        self.model, self.about = choice(), text()
        for name, card in zip(bundled_names(), bundled_cards(), strict=True):
            self.model.addItem(f"{name} ({organ_of(card.organ)})", name)
        for folder in saved_models():
            self.model.addItem(f"{folder.name} (yours)", str(folder))
        self.draw = button("Draw a region", self._toggle_drawing)
        self.draw.setCheckable(True)
        self.run_slide = main_button("Classify the whole slide", self.run)
        self.run_region = button("Classify the region", partial(self.run, region=True))
        self._clear = button("Clear", lambda: stage.set_regions([]))
        self.out = FolderField("Choose a folder for the results", Path.home() / "wsikit-results")
        self.more, settings = QCheckBox("More settings"), self._settings()
        self.job = JobBar()

        self._controls = QWidget()
        stack(
            self._controls,
            heading("Model"),
            row(self.model, button("Other…", self._choose_model)),
            self.about,
            heading("Run it"),
            self.run_slide,
            row(self.draw, self.run_region, self._clear),
            button("Classify a folder of slides…", self._choose_slides),
            form(("Save under", self.out)),
            self.more,
            settings,
            margin=0,
        )
        self.model.parentWidget().layout().setStretchFactor(self.model, 1)
        stack(self, self._controls, self.job).addStretch(1)

        shortcut(self, "Ctrl+Z", lambda: stage.set_regions(stage.regions[:-1]))
        settings.hide()
        self.more.toggled.connect(settings.setVisible)
        self.job.busy.connect(self._controls.setDisabled)
        self.model.currentIndexChanged.connect(self._describe_model)
        pointer.traced.connect(self._add_region)
        pointer.tool_changed.connect(self._follow_stage)
        stage.marks_changed.connect(self._follow_stage)
        stage.scene_changed.connect(self._follow_stage)
        self._describe_model()
        self._follow_stage()

    def use_model(self, folder: Path) -> None:
        name, path = load_model(folder).name, str(folder.absolute())
        with QSignalBlocker(self.model):
            if self.model.findData(path) < 0:
                self.model.addItem(f"{name} (yours)", path)
            self.model.setCurrentIndex(self.model.findData(path))
        self._describe_model()

    def run(self, region: bool = False) -> None:
        scene = self._stage.scene
        if scene is None or scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        shape = shapely.union_all([polygon(it) for it in self._stage.regions]) if region else None
        sample = replace(sample_of(scene.slide), name=scene.slide.path.name)

        def show(answer: "tuple[Path, list[Row]]") -> None:
            store = answer[1][0].result
            self.job.note.setText(f"Saved as {store}")
            # Whoever has moved on to another slide meanwhile is left there.
            if store and self._stage.scene is scene and self._stage.open(store):
                self.classified_slide.emit()

        self._start(sample, shape, show)

    def run_folder(self, folder: Path) -> None:
        def show(answer: "tuple[Path, list[Row]]") -> None:
            self.job.note.setText(f"Saved in {answer[0]}")
            self.classified_folder.emit(answer[0])

        self._start(folder, None, show)

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self._pointer.use("move")
            self._stage.set_regions([])

    def _start(self, inputs: Sample | Path, shape: shapely.Geometry | None, show: Any) -> None:
        model, root = load_model(self.model.currentData()), self.out.require()
        stain, rule = self.stain.currentText(), self.rule.currentText().strip()
        options: dict[str, Any] = {
            "tile_px": self.tile_px.value() or None,
            "overlap_px": self.overlap_px.value(),
            "stain": None if stain == _OWN else stain,
            "rule": None if rule in (_OWN, "") else rule,
            "mpp": self.mpp.value() or None,
        }
        is_one = isinstance(inputs, Sample)
        key = {"given_mpp": inputs.mpp} if isinstance(inputs, Sample) else {"folder": inputs}
        out = folder_for(root, model, shape, **key, **options)

        def work(progress: Progress) -> "tuple[Path, list[Row]]":
            from wsikit.pipeline.classify import classify

            # A worker process would run a user's script again, and open a window of its own.
            rows = classify(
                inputs, model, out, region=shape, workers=0, progress=progress, **options
            )
            if is_one:
                rows[0].open()
            return out, rows

        self._pointer.use("move")
        self.job.run(work, show, "Finding the tissue…")

    def _settings(self) -> QWidget:
        self.tile_px, self.overlap_px, self.mpp = QSpinBox(), QSpinBox(), QDoubleSpinBox()
        for box in (self.tile_px, self.overlap_px):
            box.setRange(0, MAX_TILE_PX)
            box.setSingleStep(25)
            box.setSuffix(" px")
        self.tile_px.setSpecialValueText(_OWN)
        self.mpp.setDecimals(4)
        self.mpp.setSingleStep(0.25)
        self.mpp.setSuffix(" µm/px")
        self.mpp.setSpecialValueText("unknown")
        self.mpp.setToolTip("For the slides of a folder whose files state none.")
        self.stain = choice(_OWN, *get_args(StainMethod))
        self.rule = choice(_OWN, "focus", "mean", "vote", "max", "top-10", "largest-area")
        self.rule.setEditable(True)
        self.rule.setToolTip("Or type a rule such as area:tumor:0.5mm2.")
        return form(
            ("Tile size", self.tile_px),
            ("Overlap", self.overlap_px),
            ("Stain", self.stain),
            ("Slide rule", self.rule),
            ("Resolution, if unstated", self.mpp),
        )

    def _toggle_drawing(self) -> None:
        self._pointer.use("outline" if self.draw.isChecked() else "move")

    def _add_region(self, points: np.ndarray) -> None:
        if not self.isVisible():
            return
        if is_closed := len(points) > 2 and polygon(points).area > 0:
            self._stage.set_regions([*self._stage.regions, points])
        tell(self, "" if is_closed else "Hold the button down, and trace right round the region.")

    def _follow_stage(self) -> None:
        has_slide = bool(self._stage.scene and self._stage.scene.slide)
        self.draw.setChecked(self._pointer.tool == "outline")
        for control in (self.draw, self.run_slide):
            control.setEnabled(has_slide)
        for control in (self.run_region, self._clear):
            control.setEnabled(bool(self._stage.regions))

    def _choose_slides(self) -> None:
        if chosen := QFileDialog.getExistingDirectory(self, "Choose a folder of slides"):
            self.run_folder(Path(chosen))

    def _choose_model(self) -> None:
        if chosen := QFileDialog.getExistingDirectory(self, "Choose a model folder"):
            self.use_model(Path(chosen))
            remember_model(Path(chosen))

    def _describe_model(self) -> None:
        try:
            card = load_model(self.model.currentData()).card
        except WsikitError as error:
            self.about.setText(in_panel_words(error))
            return
        caveat = "It is not validated. " * (card.figures.get("validated") is False)
        self.about.setText(
            f"Trained on {card.organ}, and only for that. Classes: {', '.join(card.classes)}.\n"
            f"{caveat}For other tissue, make your own model under Teach."
        )
