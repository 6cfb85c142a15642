"""What a viewer measures: rulers and outlines on any slide, and a map's figures inside them."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from wsikit.files.atomic import replacing
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.measure.columns import MeasureColumns
from wsikit.pipeline.measure.lines import PART_HEADINGS, Measured, part_line
from wsikit.pipeline.measure.parts import SlidePart, measure_part
from wsikit.pipeline.summary import Row
from wsikit.results.colours import Colour
from wsikit.results.measures.hot_spots import HotSpot
from wsikit.results.measures.sizes import MapMeasurer, MeasureOptions, Measures
from wsikit.results.pictures.key import map_colours
from wsikit.results.store import Result
from wsikit.results.units import format_area, format_measure
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Mpp
from wsikit.viewing.maps import classifier_card
from wsikit.viewing.wording import format_share

WHOLE_SLIDE = "Whole slide"
_WITHOUT_FIGURES = {
    "missing": "This core is missing.",
    "not classified": "This reaches beyond the part of the slide that was classified.",
    "no_tissue": "There is no tissue here.",
    "unexamined": "None of the tissue here was examined.",
}


def ruler_length(ends_level0: np.ndarray, mpp: Mpp | None) -> str:
    """Return the distance between two points with its unit, to three digits."""
    offset = np.subtract(ends_level0[-1], ends_level0[0])
    if mpp is None:
        return f"{np.hypot(*offset):,.0f} px"
    return f"{_three_digits(np.hypot(*(offset * mpp)) / 1000)} mm"


def outline_area(shape: shapely.Geometry, mpp: Mpp | None) -> str:
    """Return all the area inside a shape with its unit, glass included, to three digits."""
    if mpp is None:
        return f"{shape.area:,.0f} px²"
    return f"{_three_digits(shape.area * math.prod(mpp) / 1e6)} mm²"


def _three_digits(size: float) -> str:
    return np.format_float_positional(size, 3, unique=False, fractional=False).rstrip(".")


def save_outlines(path: Path, parts: Sequence[SlidePart], bounds: Box) -> None:
    """Write parts as QuPath's GeoJSON, which counts from the corner of the scanned `bounds`.

    They are cut to those bounds, since a file that reaches beyond its slide is taken for another's.
    """
    scanned = shapely.box(bounds.x, bounds.y, bounds.x + bounds.width, bounds.y + bounds.height)
    features = []
    for part in parts:
        on_slide = part.shape
        if not scanned.covers(on_slide):
            # The buffer drops the lines that are left where a shape only touches the edge.
            on_slide = (on_slide & scanned).buffer(0)
        if on_slide.is_empty:
            continue
        properties: dict[str, object] = {"objectType": "annotation", "name": part.name}
        if part.label is not None:
            properties["classification"] = {"name": part.label}
        shape = shapely.transform(on_slide, lambda points: points - bounds[:2])
        geometry = shape.__geo_interface__
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    with replacing(path) as draft:
        document = {"type": "FeatureCollection", "features": features}
        draft.write_text(json.dumps(document), encoding="utf-8")


def why_unmeasured(result: Result | None) -> str | None:
    """Return why a slide's tissue gets no figures, or None if it does."""
    if result is None:
        return "Classify the slide to measure its tissue too."
    if result.header.is_unfamiliar:
        return "The model does not know this tissue, so its map is not measured."
    if result.status == "partial":
        return "Some of the slide could not be read, so its map is not measured."
    if not result.kind.has_classes or result.header.tiles < 2:
        return "This result has no map of classes to measure."
    return None


class FigureRow(NamedTuple):
    """A line of a viewer's table, as it is printed."""

    colour: Colour | None
    name: str
    figures: tuple[str, ...]


class Surveyor:
    """Measures one result's map for a viewer, and remembers what it has measured."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self.map = result.map
        self.colours = map_colours(result)
        self._measurer = MapMeasurer(self.map)
        self._known: dict[tuple[SlidePart | None, str, float], Measured] = {}
        source = result.header.source
        self._row = Row(source.name, Path(source.path), None, source.patient, header=result.header)

    @property
    def tissue_classes(self) -> list[str]:
        return [name for name in self.map.classes if name not in self.map.non_tissue_classes]

    @property
    def first_class(self) -> str:
        """The class of disease, or else the first class of tissue."""
        card = classifier_card(self.result)
        columns = self._columns(card.positive_class if card else None, MeasureOptions())
        return self.map.classes[columns.ratios[0][0]] if columns.ratios else self.tissue_classes[0]

    def survey(
        self,
        parts: Sequence[SlidePart],
        chosen: str,
        hot_spot_mm: float,
        progress: Progress = SILENT,
    ) -> "Survey":
        """Return the figures of the whole slide and of each part, for one class above all."""
        columns = self._columns(chosen, MeasureOptions(hot_spot_mm=hot_spot_mm))
        measured: list[Measured] = []
        for part in (None, *parts):
            progress.advance("Measuring", len(measured), len(parts) + 1)
            key = part, chosen, hot_spot_mm
            if key not in self._known:
                self._known[key] = self._measure(part, columns)
            measured.append(self._known[key])
        return Survey(measured, columns, columns.classes.index(chosen), self.colours)

    def _columns(self, chosen: str | None, options: MeasureOptions) -> MeasureColumns:
        return MeasureColumns.usual(self.map.classes, self.map.non_tissue_classes, chosen, options)

    def _measure(self, part: SlidePart | None, columns: MeasureColumns) -> Measured:
        header = self.result.header
        whole = Measured(self._row, header.status, header.flags)
        if part is None:
            measures = self._measurer.measure(columns.options, columns.centres)
            return replace(whole, measures=measures)
        # Measuring prepares a shape, and two threads may not use a prepared shape at once.
        copied = part._replace(shape=copy.copy(part.shape))
        measure = partial(self._measurer.measure, columns.options, columns.centres)
        status, part_measures = measure_part(header.source, measure, copied)
        return replace(whole, status=status, measures=part_measures, part=part)


@dataclass(frozen=True)
class Survey:
    """The figures of a slide at index 0, and of its parts after that, as a viewer prints them."""

    measured: Sequence[Measured]
    columns: MeasureColumns
    chosen: int
    """The class whose ratios, margin and hot spot are shown."""
    colours: dict[str, Colour]

    def overview(self, index: int) -> tuple[str, str, str]:
        """Return the area of tissue, and the chosen class's share of it and of its hot spot."""
        measured = self.measured[index]
        if measured.measures is None:
            return measured.status, "", ""
        spot = measured.measures.hot_spots.get(self.chosen)
        return (
            self._area(measured.measures.tissue_area),
            _share(measured.measures.share(self.chosen)),
            _share(spot.share) if spot else "",
        )

    def class_rows(self, index: int) -> list[FigureRow]:
        """Return each class that is there, with its area, share, foci and largest focus."""
        measures = self.measured[index].measures
        if measures is None:
            return []
        rows = []
        for label in self._present(measures):
            largest_mm = measures.largest_mm[label]
            figures = (
                self._area(measures.areas[label]),
                _share(measures.share(label)),
                f"{measures.foci[label]:,.0f}",
                f"{format_measure(largest_mm)} mm" if largest_mm > 0 else "",
            )
            rows.append(self._row(label, figures))
        if measures.unexamined:
            rows.append(FigureRow(None, "not examined", (self._area(measures.unexamined),)))
        return rows

    def ratio_rows(self, index: int) -> list[FigureRow]:
        """Return each other class, with the chosen class's ratio to it and its share of margin."""
        measures = self.measured[index].measures
        if measures is None:
            return []
        rows = []
        for label in self._present(measures):
            if label != self.chosen:
                ratio = format_measure(measures.ratio(self.chosen, label))
                in_margin = _share(measures.share_of_margin(label, self.chosen))
                rows.append(self._row(label, (ratio, in_margin)))
        return rows

    def hot_spot(self, index: int) -> HotSpot | None:
        """Return the chosen class's hot spot, if it has one with a place."""
        measures = self.measured[index].measures
        spot = measures.hot_spots.get(self.chosen) if measures else None
        return spot if spot and not math.isnan(spot.x) else None

    def remark(self, index: int) -> str:
        """Return why there are no figures or no hot spot, or else nothing."""
        measured = self.measured[index]
        if measured.status in _WITHOUT_FIGURES:
            return _WITHOUT_FIGURES[measured.status]
        if self._unit == "px":
            return "The slide has no resolution, so there are no lengths and no hot spots."
        if measured.measures and not measured.measures.hot_spots:
            return "No field of this size is half tissue here. Try a smaller hot spot."
        return ""

    def save(self, path: Path) -> None:
        """Write every figure as a CSV file with the columns of `measure`."""
        lines = []
        for measured in self.measured:
            level = measured.part.level if measured.part else "slide"
            lines.append(part_line(level, measured, self.columns, [self._unit]))
        headings = [*PART_HEADINGS, *self.columns.cells(None, None, [self._unit])]
        write_csv(path, headings, [[line[heading] for heading in headings] for line in lines])

    @property
    def _unit(self) -> str:
        header = self.measured[0].row.header
        assert header is not None
        return header.area_unit

    def _area(self, area: float) -> str:
        return format_area(area, self._unit)

    def _present(self, measures: Measures) -> list[int]:
        return [label for label in self.columns.tissue if measures.areas[label]]

    def _row(self, label: int, figures: tuple[str, ...]) -> FigureRow:
        name = self.columns.classes[label]
        return FigureRow(self.colours[name], name, figures)


def _share(share: float) -> str:
    return "" if math.isnan(share) else format_share(share)
