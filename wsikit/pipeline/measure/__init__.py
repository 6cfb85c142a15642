"""One table of areas, ratios, foci and margins, for the slides and patients of a results folder."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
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
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.state import PATIENTS, SUMMARY, Folder
from wsikit.pipeline.measure.columns import MeasureColumns
from wsikit.pipeline.summary import Row, area_units, require_marker, rows_by_name, waiting_rows
from wsikit.planning.selection import PathLike
from wsikit.results.exports.writers import write_file
from wsikit.results.maps.tissue_map import MAP_VERSION
from wsikit.results.measures.sizes import MapMeasurer, MeasureOptions, Measures

if TYPE_CHECKING:
    import pandas as pd

_FIRST_COLUMNS = "level", "slide", "patient", "slides", "status", "flags"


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
    marker = _require_map(folder)
    options = MeasureOptions(distance_mm, min_focus_mm)
    _require_usable(folder, out, level)
    by_name = rows_by_name(folder, marker)
    rows = [*by_name.values(), *waiting_rows(folder, by_name)]
    classes = _classes(marker, rows)
    usual = MeasureColumns.usual(classes, marker.non_tissue_classes, marker.positive_class, options)
    columns = usual.with_pairs(ratio, near)
    slides = []
    for row in rows:
        slides.append(_measured(row, columns))
        progress.advance("Measuring", len(slides), len(rows))
    _tell_of(slides, folder, progress)

    patients = _by_patient(slides)
    if level == "patient" and not patients:
        raise UsageError(f"{results} names no patient. Classify a table with a patient column.")
    units = area_units(rows)
    lines = []
    if level != "patient":
        lines += [_line("slide", [slide], columns, units) for slide in slides]
    if level != "slide":
        lines += [_line("patient", their_slides, columns, units) for their_slides in patients]
    figure_headings = list(columns.cells(None, None, units))
    headings = [*_FIRST_COLUMNS, *figure_headings]
    if out is not None:
        cells = [list(line.values()) for line in lines]
        write_file(Path(out), partial(write_csv, header=headings, rows=cells), overwrite)
    return pd.DataFrame(lines, columns=headings).astype(dict.fromkeys(figure_headings, float))


@dataclass(frozen=True)
class _Slide:
    row: Row
    status: str
    flags: Sequence[str]
    measures: Measures | None = None


def _require_map(folder: Folder) -> Marker:
    """Return the marker of a folder whose results have maps of classes."""
    marker = require_marker(folder)
    if not marker.output_kind.has_classes or not marker.tile_px:
        raise UsageError(
            f"{marker.model} made no map of classes to measure. Give the {Option('out')} of "
            "`wsikit classify` with a model of tiles, or of `wsikit cluster`."
        )
    return marker


def _classes(marker: Marker, rows: Sequence[Row]) -> list[str]:
    """Return the model's classes, and then those that only the user's marks have."""
    classes = list(marker.classes)
    for row in rows:
        with suppress(WsikitError):  # Its row will say so.
            for name in row.open().header.areas:
                if name.casefold() not in map(str.casefold, classes):
                    classes.append(name)
    return classes


def _measured(row: Row, columns: MeasureColumns) -> _Slide:
    """Return a slide with its measures, or with the status that says why it has none."""
    flags = row.header.flags if row.header else []
    if row.header is None or row.went_wrong:
        return _Slide(row, row.status, flags)
    if row.header.is_unfamiliar:
        return _Slide(row, "unfamiliar", flags)
    try:
        result = row.open()
        measurer = MapMeasurer(result.map, columns.classes)
    except WsikitError:
        return _Slide(row, "damaged", flags)
    measures = measurer.measure(columns.options, columns.centres)
    return _Slide(row, result.status, result.header.flags, measures)


def _tell_of(slides: Sequence[_Slide], folder: Folder, progress: Progress) -> None:
    """Note the slides that have no measures, and a summary that would not agree with them."""
    blank = tuple(f"{slide.row.title}: {slide.status}" for slide in slides if not slide.measures)
    if blank:
        progress.note(str(Finding("note", f"Left {count(len(blank), 'slide')} blank.", blank)))
    headers = [slide.row.header for slide in slides if slide.row.header]
    if any(header.map_version < MAP_VERSION for header in headers):
        progress.note(
            f"The areas in {SUMMARY} are those of an earlier wsikit, and differ from these. "
            f"Renew them with `wsikit aggregate {folder.path}`."
        )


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


def _line(
    level: str, slides: Sequence[_Slide], columns: MeasureColumns, units: Sequence[str]
) -> dict[str, object]:
    """Return the line of one slide, or of a patient's slides, by column."""
    their_units: set[str] = {slide.row.header.area_unit for slide in slides if slide.row.header}
    status = _joint_status(slides, their_units)
    flags = dict.fromkeys(flag for slide in slides for flag in slide.flags)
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
    return line | columns.cells(measures, unit, units)


def _require_usable(folder: Folder, out: PathLike | None, level: str | None) -> None:
    if level not in (None, "slide", "patient"):
        raise UsageError(f"{Option('level')} takes slide or patient, not '{level}'.")
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise UsageError(f"{Option('out')} names a file that ends in .csv, and {out} does not.")
    taken = [(folder.path / name).resolve() for name in (SUMMARY, PATIENTS)]
    if out and Path(out).resolve() in taken:
        raise UsageError(
            f"{out} is the results folder's own table. Choose another {Option('out')}."
        )
