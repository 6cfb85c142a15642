"""Find nuclei in a field or a slide, read their count, and move the threshold."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from qtpy.QtCore import QSignalBlocker, Qt, Signal
from qtpy.QtWidgets import QSlider, QWidget

from wsikit.cohorts.inputs import sample_of
from wsikit.errors import UsageError
from wsikit.interface.progress import Progress
from wsikit.models.card import NUCLEI_UNET
from wsikit.models.loading import load_model
from wsikit.pipeline.folder.state import folder_for
from wsikit.results.nuclei.table import Nuclei
from wsikit.slides.slide import Slide
from wsikit.viewing.nuclei import (
    KeptThresholds,
    count_line,
    countable_classes,
    field_in_view,
    hot_spot_of,
    try_field,
)
from wsikit.viewing.wording import result_title, result_warnings
from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.panels.nuclei.clicks import ClickTools
from wsikit_napari.panels.regions import RegionButtons
from wsikit_napari.panels.result import WHERE_TO_TEACH
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.widgets import (
    WARNING_STYLE,
    button,
    choice,
    column,
    form,
    heading,
    main_button,
    row,
    short_label,
    stack,
    text,
)

_STAINS = {"as its colours say": None, "H&E": "he", "haematoxylin with DAB": "dab"}
_STEPS_PER_DENSITY = 100
_BEFORE_ANY = "Outline every nucleus in H&E, or score an immunostain such as Ki67."
_OF_A_FIELD = "This is of the framed field alone, and is not saved."
_NOT_KEPT = "This threshold is not kept yet, so the map and the tables do not follow it."


class NucleiPanel(QWidget):
    stored = Signal(object)
    """The result that has just been made, as a list of one path."""

    def __init__(self, stage: Stage, pointer: Pointer, results_root: Callable[[], Path]) -> None:
        super().__init__()
        self._stage = stage
        self._pointer = pointer
        self._results_root = results_root
        self._is_trial = False
        self._moved_threshold: float | None = None
        self.count = text(style="font-size: 12pt; font-weight: bold")
        self.about = text()
        self.warning = text(style=WARNING_STYLE)
        self.threshold = QSlider(Qt.Orientation.Horizontal)
        self.threshold.setRange(1, _STEPS_PER_DENSITY)
        self.threshold.setToolTip("The mean optical density of DAB in a positive nucleus.")
        self._threshold_text = short_label("")
        self.keep = button("Keep", self._keep_threshold)
        self._threshold_row = row(self._threshold_text, self.threshold, self.keep)
        self.hot_spot = button("", self._go_to_hot_spot)
        self.clicks = ClickTools(stage, pointer)
        self.stain = choice(*_STAINS)
        self.within = choice()
        run_region = button("Count in the region", partial(self.run, in_region=True))
        self.regions = RegionButtons(stage, pointer, run_region)
        self._controls = column(
            heading("Find nuclei"),
            form(("Stain", self.stain), ("Count in", self.within)),
            row(button("Try this field", self._try), main_button("Count the slide", self.run)),
            self.regions,
        )
        self.job_bar = JobBar()
        answer = self.count, self.about, self.warning, self._threshold_row, self.hot_spot
        stack(self, *answer, self.clicks, self._controls, self.job_bar).addStretch(1)

        self.threshold.valueChanged.connect(self._move_threshold)
        self.job_bar.busy.connect(self._controls.setDisabled)
        stage.scene_changed.connect(self._follow_scene)
        stage.result_edited.connect(self._show_result)
        self._follow_scene()

    def run(self, in_region: bool = False) -> None:
        """Count and store the open slide's nuclei, or only those of the regions drawn on it."""
        slide = self._slide()
        sample = replace(sample_of(slide), name=slide.path.name)
        region = self.regions.shape() if in_region else None
        stain = _STAINS[self.stain.currentText()]
        within = self.within.currentData()
        out = folder_for(
            self._results_root(),
            load_model(NUCLEI_UNET),
            region,
            given_mpp=sample.mpp,
            assume_stain=stain,
            within=within,
        )
        shown = self._stage.nuclei
        is_chosen = shown is not None and (self._moved_threshold or not self._is_trial)
        thresholds = shown.thresholds if shown is not None and is_chosen else None

        def work(progress: Progress) -> Path:
            from wsikit.pipeline.nuclei import find_nuclei

            [found] = find_nuclei(
                sample,
                out,
                region=region,
                within=within,
                thresholds=thresholds,
                assume_stain=stain,
                workers=0,
                progress=progress,
            )
            return found.open().path  # It raises the slide's error, if that failed.

        def show(store: Path) -> None:
            self.stored.emit([store])
            self.job_bar.note.setText(f"Saved as {store}")
            if self._is_open(slide):
                self._stage.open(store)

        self._pointer.use("move")
        self.job_bar.run(work, show, "Finding the tissue…")

    def _slide(self) -> Slide:
        if self._stage.scene is None or self._stage.scene.slide is None:
            raise UsageError("Open a slide first, or locate the one that has moved.")
        return self._stage.scene.slide

    def _is_open(self, slide: Slide) -> bool:
        return self._stage.scene is not None and self._stage.scene.slide is slide

    def _try(self) -> None:
        slide = self._slide()
        field = field_in_view(slide, self._stage.viewport.box)

        def show(nuclei: Nuclei) -> None:
            if self._is_open(slide):
                self._is_trial = True
                self._stage.choose(field)
                self._stage.zoom_to_nuclei()
                self._show(nuclei)

        work = partial(try_field, slide, field, _STAINS[self.stain.currentText()])
        self.job_bar.run(work, show, "Finding this field's nuclei…")

    def _follow_scene(self) -> None:
        """List where nuclei can be counted: in all the tissue, or in a class of the open map."""
        self.within.clear()
        self.within.addItem("all the tissue")
        for name, within in countable_classes(self._stage.result).items():
            self.within.addItem(f"the map's {name}", within)
        self._moved_threshold = None
        self._show_result()

    def _show_result(self) -> None:
        result = self._stage.result
        self._is_trial = False
        self._show(result.nuclei if result is not None and result.kind.has_nuclei else None)

    def _move_threshold(self, steps: int) -> None:
        self._moved_threshold = steps / _STEPS_PER_DENSITY
        if self._is_trial:
            self._show(self._stage.nuclei)
        else:
            self._show_result()

    def _keep_threshold(self) -> None:
        assert self._stage.nuclei is not None
        self.clicks.queue.add(KeptThresholds(self._stage.nuclei.thresholds))

    def _go_to_hot_spot(self) -> None:
        assert self._stage.result is not None
        hot_spot = hot_spot_of(self._stage.result)
        assert hot_spot is not None
        self._stage.centre_on(hot_spot.centre_level0)
        self._stage.zoom_to_nuclei()

    def _show(self, nuclei: Nuclei | None) -> None:
        """Put nuclei on the stage, under the threshold that the user has moved, if any."""
        if nuclei is not None and nuclei.is_dab and self._moved_threshold:
            nuclei = nuclei.with_first_threshold(self._moved_threshold)
        if nuclei is not None or self._stage.nuclei is not None:
            self._stage.show_nuclei(nuclei)
        self._threshold_row.setVisible(nuclei is not None and nuclei.is_dab)
        self.clicks.follow(None if self._is_trial else nuclei)
        self.warning.clear()
        self.hot_spot.hide()
        if nuclei is None:
            self.count.setText("No nuclei yet")
            self.about.setText(_BEFORE_ANY)
            return
        self._threshold_text.setText(f"Positive from {nuclei.thresholds[0]:.2f}")
        with QSignalBlocker(self.threshold):
            self.threshold.setValue(round(nuclei.thresholds[0] * _STEPS_PER_DENSITY))
        self.count.setText(count_line(nuclei))
        self.keep.setVisible(not self._is_trial)
        if self._is_trial:
            self.about.setText(_OF_A_FIELD)
        else:
            self._describe_result(nuclei)

    def _describe_result(self, nuclei: Nuclei) -> None:
        result = self._stage.result
        assert result is not None
        if result.header.unreadable_tiles:
            self.count.setText(result_title(result))
        is_kept = nuclei.thresholds == result.nuclei.thresholds
        self.keep.setEnabled(not is_kept)
        self.about.setText("" if is_kept else _NOT_KEPT)
        hot_spot = hot_spot_of(result)
        if hot_spot is not None and is_kept:
            self.hot_spot.setText(hot_spot.words)
            self.hot_spot.show()
        self.warning.setText(" ".join(result_warnings(result.header, WHERE_TO_TEACH)))
