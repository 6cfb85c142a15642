"""Run a model on the open slide, inside a drawn region, or on a folder of slides."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import shapely
from qtpy.QtCore import QSignalBlocker, Signal
from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox, QFileDialog, QSpinBox, QWidget

from wsikit.cohorts.inputs import sample_of
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.progress import Progress
from wsikit.models.card import StainMethod
from wsikit.models.loading import bundled_cards, bundled_names, load_model
from wsikit.models.vocabulary import organ_of
from wsikit.pipeline.folder.state import folder_for
from wsikit.results.wording import NO_TISSUE_CHECK
from wsikit.teaching.rounds import remember_model, saved_models
from wsikit.tiling.grid import MAX_TILE_PX
from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.panels.regions import RegionButtons
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.notice import in_panel_words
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

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_MODELS_OWN = "the model's own"
_OTHER_ORGAN = "another organ"
_ASK_FOR_ORGAN = "A model knows only the organ that it was trained on. Choose the slide's organ."
_NO_MODEL = "No model comes with wsikit for other organs. Make your own under Teach."


class _Classified(NamedTuple):
    out: Path
    rows: "list[Row]"


class _Settings(QWidget):
    """The options under More settings."""

    def __init__(self) -> None:
        super().__init__()
        self.tile_px = _pixels_box()
        self.overlap_px = _pixels_box()
        self.mpp = QDoubleSpinBox()
        self.mpp.setDecimals(4)
        self.mpp.setSingleStep(0.25)
        self.mpp.setSuffix(" µm/px")
        self.mpp.setSpecialValueText("unknown")
        self.mpp.setToolTip("For the slides of a folder whose files state none.")
        self.stain = choice(_MODELS_OWN, *get_args(StainMethod))
        self.rule = choice(_MODELS_OWN, "focus", "mean", "vote", "max", "top-10", "largest-area")
        self.rule.setEditable(True)
        self.rule.setToolTip("Or type a rule such as area:tumor:0.5mm2.")
        fields = form(
            ("Tile size", self.tile_px),
            ("Overlap", self.overlap_px),
            ("Stain", self.stain),
            ("Slide rule", self.rule),
            ("Resolution, if unstated", self.mpp),
        )
        self.assume_organ = QCheckBox("Assume the organ")
        self.assume_organ.setToolTip("Label even the slides that look unfamiliar, with a flag.")
        stack(self, fields, self.assume_organ, margin=0)

    def keywords(self) -> dict[str, Any]:
        """Return the settings as arguments of `classify`."""
        stain = self.stain.currentText()
        rule = self.rule.currentText().strip()
        return {
            "tile_px": self.tile_px.value() or None,
            "overlap_px": self.overlap_px.value() or None,
            "stain": None if stain == _MODELS_OWN else stain,
            "rule": None if rule in (_MODELS_OWN, "") else rule,
            "mpp": self.mpp.value() or None,
        }


class ClassifyPanel(QWidget):
    classified_slide = Signal()
    stored = Signal(object)
    """The results that have just been made, as a list of paths."""
    classified_folder = Signal(object)
    """The folder of results."""

    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        super().__init__()
        self._stage = stage
        self._pointer = pointer
        self._own_models = {str(folder): folder.name for folder in saved_models()}
        """Each name, by its folder."""
        self._last_slide: str | None = None
        organs = sorted({organ_of(card.organ) for card in bundled_cards()})
        self.organ = choice(*organs, _OTHER_ORGAN)
        self.organ.setCurrentIndex(-1)
        self.organ.setPlaceholderText("Choose the slide's organ")
        self.model = choice()
        self.about = text()
        self.run_slide = main_button("Classify the whole slide", self.run)
        self.run_region = button("Classify the region", partial(self.run, in_region=True))
        self.regions = RegionButtons(stage, pointer, self.run_region)
        self.out = FolderField("Choose a folder for the results", Path.home() / "wsikit-results")
        self.more = QCheckBox("More settings")
        self.settings = _Settings()
        self.job_bar = JobBar()

        model_row = row(self.model, button("Other…", self._choose_model))
        model_row.layout().setStretchFactor(self.model, 1)
        self._controls = QWidget()
        stack(
            self._controls,
            form(("Organ", self.organ), ("Model", model_row)),
            self.about,
            heading("Run it"),
            self.run_slide,
            self.regions,
            button("Classify a folder of slides…", self._choose_slides),
            form(("Save under", self.out)),
            self.more,
            self.settings,
            margin=0,
        )
        stack(self, self._controls, self.job_bar).addStretch(1)

        shortcut(self, "Ctrl+Z", lambda: stage.set_regions(stage.regions[:-1]))
        self.settings.hide()
        self.more.toggled.connect(self.settings.setVisible)
        self.job_bar.busy.connect(self._controls.setDisabled)
        self.organ.currentIndexChanged.connect(lambda: self._list_models())
        self.model.currentIndexChanged.connect(self._describe_model)
        stage.scene_changed.connect(self._follow_stage)
        stage.scene_changed.connect(self._ask_again)
        self._list_models()
        self._follow_stage()

    def use_model(self, folder: Path) -> None:
        """Choose a model folder, which joins the list if it is new."""
        path = str(folder.absolute())
        self._own_models[path] = load_model(folder).name
        self._list_models(path)

    def run(self, in_region: bool = False) -> None:
        """Classify the open slide, or only the regions that are drawn on it."""
        scene = self._stage.scene
        if scene is None or scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        region = self.regions.shape() if in_region else None
        sample = replace(sample_of(scene.slide), name=scene.slide.path.name)

        def show(classified: _Classified) -> None:
            store = classified.rows[0].result
            self.job_bar.note.setText(f"Saved as {store}")
            # Whoever has moved on to another slide meanwhile is left there.
            shown = self._stage.scene
            is_still_open = shown is not None and shown.pyramid is scene.pyramid
            if store and is_still_open and self._stage.open(store):
                self.classified_slide.emit()

        self._start(sample, region, show)

    def run_folder(self, folder: Path) -> None:
        """Classify every slide in a folder."""

        def show(classified: _Classified) -> None:
            self.job_bar.note.setText(f"Saved in {classified.out}")
            self.classified_folder.emit(classified.out)

        self._start(folder, None, show)

    def _start(
        self,
        inputs: Sample | Path,
        region: shapely.Geometry | None,
        show: Callable[[_Classified], None],
    ) -> None:
        if self.model.currentData() is None:
            raise UsageError(self.about.text())
        model = load_model(self.model.currentData())
        root = self.out.require()
        keywords = self.settings.keywords()
        if isinstance(inputs, Sample):
            out = folder_for(root, model, region, given_mpp=inputs.mpp, **keywords)
        else:
            out = folder_for(root, model, region, folder=inputs, **keywords)
        # This one is left out of the folder's name, since finished results follow it.
        keywords["assume_organ"] = self.settings.assume_organ.isChecked()

        def work(progress: Progress) -> _Classified:
            from wsikit.pipeline.classify import classify

            # A worker process would run a user's script again, and open a window of its own.
            rows = classify(
                inputs, model, out, region=region, workers=0, progress=progress, **keywords
            )
            if isinstance(inputs, Sample):
                rows[0].open()  # Raises the slide's error, if it failed.
            return _Classified(out, rows)

        def finish(classified: _Classified) -> None:
            self.stored.emit([row.result for row in classified.rows if row.result])
            show(classified)

        self._pointer.use("move")
        self.job_bar.run(work, finish, "Finding the tissue…")

    def _list_models(self, own_folder: str | None = None) -> None:
        """List the organ's bundled models and the user's. Choose this one, or a bundled one."""
        with QSignalBlocker(self.model):
            self.model.clear()
            for name, card in zip(bundled_names(), bundled_cards(), strict=True):
                if organ_of(card.organ) == self.organ.currentText():
                    self.model.addItem(name, name)
            first_bundled = 0 if self.model.count() else -1
            for path, name in self._own_models.items():
                self.model.addItem(f"{name} (yours)", path)
            self.model.setCurrentIndex(
                self.model.findData(own_folder) if own_folder else first_bundled
            )
        self._describe_model()

    def _ask_again(self) -> None:
        """Ask for the organ of each new slide. A model of the user's own stays chosen."""
        slide = self._stage.scene.fingerprint if self._stage.scene else None
        if slide is None:
            return
        if self._last_slide not in (None, slide):
            chosen = self.model.currentData()
            self.organ.setCurrentIndex(-1)
            self._list_models(chosen if chosen in self._own_models else None)
        self._last_slide = slide

    def _follow_stage(self) -> None:
        self.run_slide.setEnabled(bool(self._stage.scene and self._stage.scene.slide))

    def _choose_slides(self) -> None:
        chosen = QFileDialog.getExistingDirectory(self, "Choose a folder of slides")
        if chosen:
            self.run_folder(Path(chosen))

    def _choose_model(self) -> None:
        chosen = QFileDialog.getExistingDirectory(self, "Choose a model folder")
        if chosen:
            self.use_model(Path(chosen))
            remember_model(Path(chosen))

    def _describe_model(self) -> None:
        if self.model.currentData() is None:
            self.about.setText(_ASK_FOR_ORGAN if self.organ.currentIndex() < 0 else _NO_MODEL)
            return
        try:
            card = load_model(self.model.currentData()).card
        except WsikitError as error:
            self.about.setText(in_panel_words(error))
            return
        caveat = "" if card.figures.validated else "It is not validated. "
        if not card.tissue_check:
            caveat += f"{NO_TISSUE_CHECK} "
        self.about.setText(
            f"Trained on {card.organ}, and only for that. Classes: {', '.join(card.classes)}.\n"
            f"{caveat}For other tissue, make your own model under Teach."
        )


def _pixels_box() -> QSpinBox:
    box = QSpinBox()
    box.setRange(0, MAX_TILE_PX)
    box.setSingleStep(25)
    box.setSuffix(" px")
    box.setSpecialValueText(_MODELS_OWN)
    return box
