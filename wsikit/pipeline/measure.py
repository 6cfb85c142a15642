"""One table of areas, ratios, foci and margins, for the slides and patients of a results folder."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import label_key
from wsikit.errors import UsageError, WsikitError
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.vocabulary import names_cancer
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.state import PATIENTS, SUMMARY, Folder
from wsikit.pipeline.summary import (
    Row,
    area_units,
    require_marker,
    rows_by_name,
    significant,
    waiting_rows,
)
from wsikit.planning.selection import PathLike
from wsikit.results.exports.writers import write_file
from wsikit.results.measures import Measures, measure_map

if TYPE_CHECKING:
    import pandas as pd

# With no disease class, and no more classes of tissue than this, every pair is measured.
_FEW_CLASSES = 4
_LONGEST_MM = 20
_FIRST_COLUMNS = "level", "slide", "patient", "slides", "status", "flags"

Pair = tuple[int, int]


@public
def measure(
    results: PathLike,
    out: PathLike | None = None,
    *,
    ratio: str | Iterable[str] = (),
    near: str | Iterable[str] = (),
    distance_mm: float = 0.5,
    min_focus_mm: float = 0.0,
    level: str | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> "pd.DataFrame":
    """Measure the maps of a results folder, for each slide and each patient. No slide is read.

    docs/measures.md defines the columns. They are blank for a slide that failed, is `partial` or
    is of unfamiliar tissue, and for its patient.

    Parameters
    ----------
    results : path-like
        The `out` of `classify` or `cluster`.
    out : path-like, optional
        A CSV file to write the table to.
    ratio : str, or several
        `tumor:stroma` asks for the first class's area over the second's. By default, the disease
        class is set against each other tissue class.
    near : str, or several
        `lymphocytes:tumor` asks for the first class within `distance_mm` of the second. By default,
        each tissue class near the disease class.
    distance_mm, min_focus_mm : float
        How far is near, and the least extent of a focus that counts.
    level : {"slide", "patient"}, optional
        Keep those rows only.
    overwrite : bool
        Whether an `out` that holds something else may be replaced.

    Returns
    -------
    pandas.DataFrame
        A row for each slide, and then one for each patient. The column `level` says which.

    Examples
    --------
    >>> table = wsikit.measure("results", ratio="tumor:stroma")
    >>> (table["ratio_tumor_to_stroma"] * table["share_stroma"] - table["share_tumor"]).abs() < 1e-6
    0    True
    dtype: bool
    """
    import pandas as pd

    folder = Folder(Path(results))
    layout = _Layout.of(require_marker(folder), ratio, near, distance_mm)
    _require_usable(folder, out, distance_mm, min_focus_mm, level)
    by_name = rows_by_name(folder, layout.marker)
    rows = [*by_name.values(), *waiting_rows(folder, by_name)]
    centres = {centre for _, centre in layout.near}
    slides = []
    for row in rows:
        slides.append(_measured(row, centres, distance_mm, min_focus_mm))
        progress.advance("Measuring", len(slides), len(rows))
    blank = tuple(f"{slide.row.title}: {slide.status}" for slide in slides if not slide.measures)
    if blank:
        progress.note(str(Finding("note", f"Left {count(len(blank), 'slide')} blank.", blank)))

    patients = _by_patient(slides)
    if level == "patient" and not patients:
        raise UsageError(f"{results} names no patient. Classify a table with a patient column.")
    units = area_units(rows)
    lines = []
    if level != "patient":
        lines += [layout.line("slide", [slide], units) for slide in slides]
    if level != "slide":
        lines += [layout.line("patient", their_slides, units) for their_slides in patients]
    figure_columns = list(dict(layout.figures(None, None, units)))
    columns = [*_FIRST_COLUMNS, *figure_columns]
    if out is not None:
        cells = [list(line.values()) for line in lines]
        write_file(Path(out), partial(write_csv, header=columns, rows=cells), overwrite)
    return pd.DataFrame(lines, columns=columns).astype(dict.fromkeys(figure_columns, float))


@dataclass(frozen=True)
class _Slide:
    row: Row
    status: str
    measures: Measures | None = None


def _measured(row: Row, centres: set[int], distance_mm: float, min_focus_mm: float) -> _Slide:
    """Return a slide with its measures, or with the status that says why it has none."""
    if row.header is None or row.went_wrong:
        return _Slide(row, row.status)
    if row.header.is_unfamiliar:
        return _Slide(row, "unfamiliar")
    try:
        return _Slide(row, row.status, measure_map(row.open(), centres, distance_mm, min_focus_mm))
    except UsageError:
        raise
    except WsikitError:
        return _Slide(row, "damaged")


def _by_patient(slides: Sequence[_Slide]) -> list[list[_Slide]]:
    """Return each patient's slides, in the order of the patients' ids."""
    patients = defaultdict(list)
    for slide in slides:
        if slide.row.patient:
            patients[label_key(slide.row.patient)].append(slide)
    return [patients[key] for key in sorted(patients)]


def _joint_status(slides: Sequence[_Slide], units: set[str]) -> str:
    """Return `ok` or `no_tissue`, or else the first reason why slides cannot be added up."""
    for slide in slides:
        if slide.measures is None:
            return slide.status
    if len(units) > 1:
        return "mixed units"
    return "ok" if any(slide.status == "ok" for slide in slides) else "no_tissue"


@dataclass(frozen=True)
class _Layout:
    """The table's columns."""

    marker: Marker
    tissue: list[int]
    ratios: list[Pair]
    near: list[Pair]
    distance_mm: float

    @classmethod
    def of(
        cls, marker: Marker, ratio: str | Iterable[str], near: str | Iterable[str], distance: float
    ) -> "_Layout":
        if not marker.output_kind.has_classes or not marker.tile_px:
            raise UsageError(
                f"{marker.model} made no map of classes to measure. Give the {Option('out')} of "
                "`wsikit classify` with a model of tiles, or of `wsikit cluster`."
            )
        names = marker.classes
        tissue = [
            index for index, name in enumerate(names) if name not in marker.non_tissue_classes
        ]
        disease = [index for index in tissue if names[index] == marker.positive_class]
        if not disease:
            disease = [index for index in tissue if names_cancer(names[index])]
        if not disease and len(tissue) <= _FEW_CLASSES:
            disease = tissue
        usual = [(first, second) for first in disease for second in tissue if first != second]
        ratios = _pairs(ratio, Option("ratio"), names) or usual
        nearby = _pairs(near, Option("near"), names) or [(second, first) for first, second in usual]
        return cls(marker, tissue, ratios, nearby, distance)

    def line(self, level: str, slides: Sequence[_Slide], units: Sequence[str]) -> dict[str, object]:
        """Return the line of one slide, or of a patient's slides, by column."""
        headers = [slide.row.header for slide in slides if slide.row.header]
        their_units: set[str] = {header.area_unit for header in headers}
        status = _joint_status(slides, their_units)
        flags = dict.fromkeys(flag for header in headers for flag in header.flags)
        line: dict[str, object] = {
            "level": level,
            "slide": slides[0].row.title if level == "slide" else None,
            "patient": slides[0].row.patient,
            "slides": len(slides),
            "status": status,
            "flags": "; ".join(flags),
        }
        measures = None
        unit = None
        if status in ("ok", "no_tissue"):
            measures = Measures.joined([slide.measures for slide in slides if slide.measures])
            [unit] = their_units
        for column, figure in self.figures(measures, unit, units):
            line[column] = _cell(column, figure)
        return line

    def figures(
        self, measures: Measures | None, unit: str | None, units: Sequence[str]
    ) -> Iterator[tuple[str, float]]:
        """Yield each column with its figure, which is NaN if it is unknown or has no meaning."""
        names = self.marker.classes
        measures = measures or Measures.unknown(len(names))
        areas = measures.areas
        for column_unit in units:
            for name, area in zip(names, areas, strict=True):
                yield f"area_{column_unit}_{name}", area if column_unit == unit else math.nan
        for index in self.tissue:
            yield f"share_{names[index]}", _over(areas[index], areas[self.tissue].sum())
        for first, second in self.ratios:
            yield f"ratio_{names[first]}_to_{names[second]}", _over(areas[first], areas[second])
        for index in self.tissue:
            yield f"foci_{names[index]}", measures.foci[index]
        for index in self.tissue:
            yield f"largest_focus_mm_{names[index]}", measures.largest_mm[index]
        distance = f"{self.distance_mm:g}mm"
        for index, centre in self.near:
            close = measures.near[centre]
            margin = sum(close[other] for other in self.tissue if other != centre)
            name = names[index]
            yield f"{name}_within_{distance}_of_{names[centre]}", _over(close[index], areas[index])
            yield f"{name}_in_{distance}_margin_of_{names[centre]}", _over(close[index], margin)


def _over(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.nan


def _cell(column: str, figure: float) -> float | None:
    if math.isnan(figure):
        return None
    return int(figure) if column.startswith("foci_") else significant(figure)


def _pairs(texts: str | Iterable[str], option: Option, classes: Sequence[str]) -> list[Pair]:
    """Return the indices of the two classes in each text. A cluster may go by its number."""
    known = {label_key(name).removeprefix("cluster "): index for index, name in enumerate(classes)}
    known |= {label_key(name): index for index, name in enumerate(classes)}
    pairs = []
    for text in [texts] if isinstance(texts, str) else texts:
        pair = _read_pair(text, known)
        if pair is None:
            raise UsageError(
                f"{option} takes two different classes with a colon between them, not '{text}'. "
                f"The classes are: {', '.join(classes)}."
            )
        pairs.append(pair)
    return list(dict.fromkeys(pairs))


def _read_pair(text: str, known: dict[str, int]) -> Pair | None:
    """Return two different classes from a text. A class may hold a colon, so each is tried."""
    for position, sign in enumerate(text):
        if sign in ":/":
            first = known.get(label_key(text[:position]))
            second = known.get(label_key(text[position + 1 :]))
            if first is not None and second is not None and first != second:
                return first, second
    return None


def _require_usable(
    folder: Folder, out: PathLike | None, distance_mm: float, min_focus_mm: float, level: str | None
) -> None:
    if level not in (None, "slide", "patient"):
        raise UsageError(f"{Option('level')} takes slide or patient, not '{level}'.")
    if not (0 < distance_mm <= _LONGEST_MM and 0 <= min_focus_mm <= _LONGEST_MM):
        raise UsageError(
            f"{Option('distance_mm')} and {Option('min_focus_mm')} are in millimetres, from 0 to "
            f"{_LONGEST_MM}."
        )
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise UsageError(f"{Option('out')} names a file that ends in .csv, and {out} does not.")
    taken = [(folder.path / name).resolve() for name in (SUMMARY, PATIENTS)]
    if out and Path(out).resolve() in taken:
        raise UsageError(
            f"{out} is the results folder's own table. Choose another {Option('out')}."
        )
