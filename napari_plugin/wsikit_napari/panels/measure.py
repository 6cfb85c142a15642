"""Measure the open slide: a ruler, outlines, an array's cores, ratios and hot spots."""

from functools import partial
from pathlib import Path

import numpy as np
import shapely
from qtpy.QtCore import QEvent, QSignalBlocker, Qt
from qtpy.QtWidgets import QDoubleSpinBox, QFileDialog, QTreeWidget, QWidget
from shapely import affinity

from wsikit.pipeline.measure.parts import SlidePart, extras_warning, outlined_parts, parts_on
from wsikit.results.measures.cores import CoreState, find_cores
from wsikit.results.measures.sizes import LONGEST_MM
from wsikit.results.store import Result
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.annotations import SlideFrame
from wsikit.viewing.measuring import (
    WHOLE_SLIDE,
    FigureRow,
    Survey,
    Surveyor,
    outline_area,
    ruler_length,
    save_outlines,
    why_unmeasured,
)
from wsikit.viewing.scene import Scene
from wsikit.viewing.wording import result_warnings
from wsikit_napari.canvas.gauges import ABSENT, CHOSEN, HOT, WHITE, Gauge, Gauges
from wsikit_napari.canvas.pointer import Pointer, Tool
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.panels.result import WHERE_TO_TEACH
from wsikit_napari.qt.jobs import BackgroundJob
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import (
    WARNING_STYLE,
    button,
    choice,
    column,
    fill_table,
    heading,
    row,
    short_label,
    shortcut,
    stack,
    table,
    table_row,
    text,
    tool_button,
)

_TOOL_KEYS: dict[Tool, str] = {"move": "M", "ruler": "R", "outline": "O"}
_FIRST_HOT_SPOT_MM = 1.0
_LEAST_HOT_SPOT_MM = 0.1
_FIELDS_IN_VIEW = 1.5
_MOST_ROWS_SHOWN = 8
_OUTLINE_FILES = "Outlines (*.geojson *.json *.xml *.annotations *.ndpa *.gz)"


class MeasurePanel(QWidget):
    """Its rulers and outlines stay until another slide is opened."""

    def __init__(self, stage: Stage, pointer: Pointer, gauges: Gauges) -> None:
        super().__init__()
        self._stage = stage
        self._pointer = pointer
        self._gauges = gauges
        self._slide: str | None = None
        """The fingerprint of the slide that was drawn on."""
        self._drawn: list[SlidePart | shapely.LineString] = []
        """The parts and the rulers, oldest first."""
        self._chosen: SlidePart | None = None
        self._surveyor: Surveyor | None = None
        self._survey: Survey | None = None
        self._job: BackgroundJob | None = None

        self.tools = {
            tool: tool_button(tool, key, partial(pointer.use, tool))
            for tool, key in _TOOL_KEYS.items()
        }
        self.label = choice()
        self.hot_spot_mm = _hot_spot_box()
        self.regions = table("Region", "Tissue", "Share", "Hot spot")
        self.title = heading("")
        self.classes = table("Class", "Area", "Share", "Foci", "Largest")
        self.ratios = table("", "Ratio", "")
        self.remark = text()
        self.warning = text(style=WARNING_STYLE)
        self.note = text()
        self._open_button = button("Open outlines…", self._open_outlines)
        self._cores_button = button("Find cores", self._find_cores)
        self._cores_button.setToolTip("Name and measure the cores of a tissue microarray.")
        self._go_button = button("Go to the hot spot", self._go_to_hot_spot)
        self._table_button = button("Save table…", self._save_table)
        self._outlines_button = button("Save outlines…", self._save_outlines)
        self._lay_out()

        for tool, key in _TOOL_KEYS.items():
            shortcut(self, key, partial(pointer.use, tool))
        shortcut(self, "Ctrl+Z", lambda: self._set_drawn(self._drawn[:-1]))
        self.label.currentIndexChanged.connect(self._refresh)
        self.hot_spot_mm.valueChanged.connect(self._refresh)
        self.regions.currentItemChanged.connect(self._pick_region)
        pointer.traced.connect(self._add_stroke)
        pointer.clicked.connect(self._on_click)
        pointer.tool_changed.connect(self._follow_pointer)
        stage.scene_changed.connect(self._refresh)
        stage.result_edited.connect(self._refresh)

    @property
    def parts(self) -> list[SlidePart]:
        return [drawn for drawn in self._drawn if isinstance(drawn, SlidePart)]

    def showEvent(self, event: QEvent) -> None:
        self._gauges.show()
        self._follow_pointer()
        self._refresh()

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self._gauges.hide()
            self._pointer.use("move")

    def _lay_out(self) -> None:
        self._settings = row(
            short_label("Class"), self.label, short_label("Hot spot"), self.hot_spot_mm
        )
        self._settings.layout().setStretchFactor(self.label, 1)
        self._figures = column(self.title, self.classes, self.ratios, self._go_button)
        self._workspace = column(
            row(*self.tools.values(), button("Clear", lambda: self._set_drawn([]))),
            row(self._open_button, self._cores_button),
            self._settings,
            self.regions,
            self._figures,
            row(self._table_button, self._outlines_button),
        )
        stack(self, self.warning, self._workspace, self.remark, self.note).addStretch(1)

    def _set_drawn(self, drawn: list[SlidePart | shapely.LineString]) -> None:
        self._drawn = drawn
        if self._chosen not in self.parts:
            self._chosen = None
        self.note.clear()
        self._refresh()

    def _add_stroke(self, points: np.ndarray) -> None:
        if not self.isVisible():
            return
        if self._pointer.tool == "ruler":
            ruler = shapely.LineString(points[[0, -1]])
            if ruler.length:
                self._set_drawn([*self._drawn, ruler])
            return
        shape = polygon(points)
        if not shape.area:
            tell(self, "Hold the button down, and trace right round the region.")
            return
        self._chosen = SlidePart(f"outline {len(self.parts) + 1}", shape)
        self._set_drawn([*self._drawn, self._chosen])

    def _open_outlines(self) -> None:
        scene = self._require_scene()
        chosen, _ = QFileDialog.getOpenFileName(self, "Open outlines", "", _OUTLINE_FILES)
        if not chosen:
            return
        if scene.slide is not None:
            parts, notes = parts_on(SlideFrame.of(scene.slide), Path(chosen))
        else:
            parts, notes = outlined_parts(Path(chosen), self._require_result().header.source)
        self._replace_parts(parts)
        self.note.setText(" ".join(notes))

    def _find_cores(self) -> None:
        result = self._require_result()
        cores = find_cores(result.map, Path(result.header.source.name).name)
        self._replace_parts([SlidePart.of_core(core) for core in cores])
        extras = sum(core.state == CoreState.OFF_GRID for core in cores)
        warning = extras_warning(extras) if extras else ""
        self.note.setText(f"Compare the names with your array's plan. {warning}".strip())

    def _replace_parts(self, parts: list[SlidePart]) -> None:
        """Put in these parts in place of the others. Rulers stay."""
        rulers = [drawn for drawn in self._drawn if not isinstance(drawn, SlidePart)]
        self._pointer.use("move")
        self._set_drawn([*rulers, *parts])

    def _refresh(self) -> None:
        """Show what is drawn, and start to measure it. A hidden tab waits until it is shown."""
        if not self.isVisible():
            return
        self._follow_scene()
        self._survey = None
        if self._job is not None:
            self._job.cancel()
        if self._surveyor is not None:
            asked = self.parts, self.label.currentText(), self.hot_spot_mm.value()
            self._job = BackgroundJob(partial(self._surveyor.survey, *asked))
            self._job.returned.connect(self._take_survey)
            self._job.failed.connect(partial(tell, self))
            self.destroyed.connect(self._job.cancel)
            self._job.start()
        self._show_regions()

    def _follow_scene(self) -> None:
        """Drop another slide's drawings, and take up the map that is now on show."""
        scene = self._stage.scene
        result = self._stage.result
        slide = _fingerprint(scene) if scene else None
        if slide != self._slide:
            self._slide = slide
            self._drawn = []
            self._chosen = None
            self.note.clear()
        if result is None or why_unmeasured(result):
            self._surveyor = None
        elif self._surveyor is None or self._surveyor.map is not result.map:
            self._surveyor = Surveyor(result)
            self._offer_classes(self._surveyor)
        warnings = result_warnings(result.header, WHERE_TO_TEACH) if result else []
        self.warning.setText(" ".join(warnings) if self._surveyor else "")
        self._workspace.setEnabled(scene is not None)
        self._settings.setVisible(self._surveyor is not None)
        self._cores_button.setEnabled(self._surveyor is not None)

    def _offer_classes(self, surveyor: Surveyor) -> None:
        names = surveyor.tissue_classes
        last = self.label.currentText()
        with QSignalBlocker(self.label):
            self.label.clear()
            self.label.addItems(names)
            self.label.setCurrentIndex(names.index(last if last in names else surveyor.first_class))

    def _take_survey(self, survey: Survey) -> None:
        self._survey = survey
        self._show_regions()

    def _show_regions(self) -> None:
        names = [WHOLE_SLIDE, *(part.title for part in self.parts)]
        rows = []
        for index, name in enumerate(names):
            figures = self._survey.overview(index) if self._survey else ("…",)
            rows.append(table_row(None, name, *figures))
        fill_table(self.regions, rows, self._index)
        _scroll_beyond(self.regions, _MOST_ROWS_SHOWN)
        self.regions.setVisible(self._surveyor is not None)
        self._table_button.setEnabled(self._survey is not None)
        self._outlines_button.setEnabled(bool(self.parts))
        self._show_chosen()

    def _show_chosen(self) -> None:
        survey = self._survey
        index = self._index
        self._gauges.set_gauges(self._drawn_gauges() + self._hot_spot_gauges())
        self._figures.setVisible(survey is not None)
        if survey is None:
            has_scene = self._stage.scene is not None
            reason = why_unmeasured(self._stage.result) if has_scene else "Open a slide first."
            self.remark.setText(reason or "Measuring…")
            return
        self.title.setText(self._chosen.title if self._chosen else WHOLE_SLIDE)
        margin = f"Of {survey.columns.options.distance_mm:g} mm margin"
        self.ratios.setHeaderLabels([f"{self.label.currentText()} against", "Ratio", margin])
        _fill(self.classes, survey.class_rows(index))
        _fill(self.ratios, survey.ratio_rows(index))
        self._go_button.setVisible(survey.hot_spot(index) is not None)
        self.remark.setText(survey.remark(index))

    def _drawn_gauges(self) -> list[Gauge]:
        """Return the parts, the chosen one last so that it lies on top, and then the rulers."""
        mpp = self._stage.scene.mpp if self._stage.scene else None
        gauges = []
        for part in sorted(self.parts, key=lambda part: part is self._chosen):
            caption = part.name if part.core else f"{part.name}: {outline_area(part.shape, mpp)}"
            colour = ABSENT if part.is_missing else WHITE
            if part is self._chosen:
                colour = CHOSEN
            gauges.append(Gauge(part.shape, caption, colour, is_core=part.core is not None))
        for drawn in self._drawn:
            if not isinstance(drawn, SlidePart):
                gauges.append(Gauge(drawn, ruler_length(shapely.get_coordinates(drawn), mpp)))
        return gauges

    def _hot_spot_gauges(self) -> list[Gauge]:
        spot = self._survey.hot_spot(self._index) if self._survey else None
        mpp = self._stage.scene.mpp if self._stage.scene else None
        if self._survey is None or spot is None or mpp is None:
            return []
        radii_level0 = np.divide(self.hot_spot_mm.value() * 1000 / 2, mpp)
        field = affinity.scale(shapely.Point(spot.x, spot.y).buffer(1), *radii_level0)
        _, _, share = self._survey.overview(self._index)
        return [Gauge(field, f"hot spot: {share} {self.label.currentText()}", HOT)]

    @property
    def _index(self) -> int:
        """The chosen row of the regions, of which the first is the whole slide."""
        return [None, *self.parts].index(self._chosen)

    def _pick_region(self) -> None:
        self._chosen = [None, *self.parts][max(self.regions.currentIndex().row(), 0)]
        self._show_chosen()

    def _on_click(self, x: float, y: float) -> None:
        """Choose the smallest part under a click, or else the whole slide."""
        if self.isVisible():
            under = [part for part in self.parts if shapely.intersects_xy(part.shape, x, y)]
            self._chosen = min(under, key=lambda part: part.shape.area, default=None)
            self._show_regions()

    def _follow_pointer(self) -> None:
        for tool, push_button in self.tools.items():
            push_button.setChecked(tool == self._pointer.tool)

    def _go_to_hot_spot(self) -> None:
        for gauge in self._hot_spot_gauges():
            stage = self._stage
            width_um = _FIELDS_IN_VIEW * self.hot_spot_mm.value() * 1000
            stage.centre_on(shapely.get_coordinates(gauge.shape.centroid)[0])
            stage.viewer.scene.camera.zoom = min(stage.viewport.size_px) / width_um

    def _save_table(self) -> None:
        survey = self._survey
        path = self._ask_where("Save the table", "measures.csv")
        if survey is not None and path is not None:
            survey.save(path)
            self.note.setText(f"Saved as {path}")

    def _save_outlines(self) -> None:
        path = self._ask_where("Save the outlines", "outlines.geojson")
        if path is not None:
            save_outlines(path, self.parts, self._require_scene().bounds)
            self.note.setText(f"Saved as {path}")

    def _ask_where(self, purpose: str, ending: str) -> Path | None:
        """Return the file that the user chooses. The dialog asks before it replaces one."""
        suggested = Path.home() / f"{Path(self._require_scene().name).stem}-{ending}"
        chosen, _ = QFileDialog.getSaveFileName(
            self, purpose, str(suggested), f"*{suggested.suffix}"
        )
        return Path(chosen) if chosen else None

    def _require_scene(self) -> Scene:
        assert self._stage.scene is not None
        return self._stage.scene

    def _require_result(self) -> Result:
        assert self._stage.result is not None
        return self._stage.result


def _fingerprint(scene: Scene) -> str | None:
    return scene.result.header.source.fingerprint if scene.result else scene.fingerprint


def _hot_spot_box() -> QDoubleSpinBox:
    box = QDoubleSpinBox()
    box.setRange(_LEAST_HOT_SPOT_MM, LONGEST_MM)
    box.setSingleStep(_LEAST_HOT_SPOT_MM)
    box.setValue(_FIRST_HOT_SPOT_MM)
    box.setSuffix(" mm")
    box.setKeyboardTracking(False)
    box.setToolTip("The diameter of the field that holds the most of the class.")
    return box


def _fill(tree: QTreeWidget, rows: list[FigureRow]) -> None:
    fill_table(tree, [table_row(line.colour, line.name, *line.figures) for line in rows])
    tree.setVisible(bool(rows))


def _scroll_beyond(tree: QTreeWidget, most_rows: int) -> None:
    """Shorten a filled table that has more rows than this, and scroll it to its current one."""
    hidden_rows = tree.topLevelItemCount() - most_rows
    if hidden_rows > 0:
        row_px = tree.topLevelItem(0).sizeHint(0).height()
        tree.setFixedHeight(tree.maximumHeight() - hidden_rows * row_px)
        tree.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        tree.scrollToItem(tree.currentItem())
