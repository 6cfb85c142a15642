"""One table of areas, ratios, foci and margins, for the slides and patients of a results folder."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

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
from wsikit.pipeline.summary import Row, require_marker, row_of, rows_by_name, significant
from wsikit.planning.selection import PathLike
from wsikit.results.exports.writers import write_file
from wsikit.results.maps.measures import Measures, measure_map

if TYPE_CHECKING:
    import pandas as pd

_FEW_CLASSES = 4
_FIRST = "level", "slide", "patient", "slides", "status", "flags"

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
    by_name, entries = rows_by_name(folder, layout.marker), folder.entries()
    waiting = (row_of(entries[name], folder.path, 0) for name in sorted(entries.keys() - by_name))
    slides, rows = [], [*by_name.values(), *waiting]
    for row in rows:
        slides.append(_measured(row, {at for _, at in layout.near}, distance_mm, min_focus_mm))
        progress.advance("Measuring", len(slides), len(rows))
    if blank := tuple(f"{it.row.title}: {it.status}" for it in slides if it.measures is None):
        progress.note(str(Finding("note", f"Left {count(len(blank), 'slide')} blank.", blank)))

    patients = defaultdict(list)
    for slide in (each for each in slides if each.row.patient):
        patients[label_key(str(slide.row.patient))].append(slide)
    if level == "patient" and not patients:
        raise UsageError(f"{results} names no patient. Classify a table with a patient column.")
    groups = [("slide", [each]) for each in slides]
    groups += [("patient", own) for _, own in sorted(patients.items())]
    units = sorted({row.header.area_unit for row in rows if row.header}) or ["mm2"]
    lines = [layout.line(kind, own, units) for kind, own in groups if level in (None, kind)]
    columns = [*_FIRST, *dict(layout.figures(None, None, units))]
    if out is not None:
        cells = [list(line.values()) for line in lines]
        write_file(Path(out), partial(write_csv, header=columns, rows=cells), overwrite)
    return pd.DataFrame(lines, columns=columns).astype(dict.fromkeys(columns[len(_FIRST) :], float))


@dataclass(frozen=True)
class _Slide:
    row: Row
    status: str
    measures: Measures | None = None


def _measured(row: Row, centres: set[int], distance_mm: float, min_focus_mm: float) -> _Slide:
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
        tissue = [at for at, name in enumerate(names) if name not in marker.non_tissue_classes]
        disease = [at for at in tissue if names[at] == marker.positive_class]
        disease = disease or [at for at in tissue if names_cancer(names[at])]
        disease = disease or tissue * (len(tissue) <= _FEW_CLASSES)
        usual = [(first, second) for first in disease for second in tissue if first != second]
        ratios = _pairs(ratio, Option("ratio"), names) or usual
        nearby = _pairs(near, Option("near"), names) or [(second, first) for first, second in usual]
        return cls(marker, tissue, ratios, nearby, distance)

    def line(self, level: str, slides: Sequence[_Slide], units: Sequence[str]) -> dict[str, object]:
        headers = [each.row.header for each in slides if each.row.header]
        measured = [each.measures for each in slides if each.measures]
        own_units = {header.area_unit for header in headers}
        faults = [each.status for each in slides if each.measures is None]
        faults += ["mixed units"] * (len(own_units) > 1)
        status = next(
            iter(faults), "ok" if any(it.status == "ok" for it in slides) else "no_tissue"
        )
        flags = "; ".join(dict.fromkeys(flag for header in headers for flag in header.flags))
        first = slides[0].row
        facts = level, first.title if level == "slide" else None, first.patient, len(slides)
        found, unit = (None, None) if faults else (Measures.joined(measured), own_units.pop())
        figures = {
            name: None
            if math.isnan(it)
            else int(it)
            if name.startswith("foci_")
            else significant(it)
            for name, it in self.figures(found, unit, units)
        }
        return {**dict(zip(_FIRST, (*facts, status, flags), strict=True)), **figures}

    def figures(
        self, found: Measures | None, unit: str | None, units: Sequence[str]
    ) -> Iterator[tuple[str, float]]:
        """Each column with its figure. NaN stands for one that is unknown or has no meaning."""
        names, tissue = self.marker.classes, self.tissue
        unknown = np.full(len(names), np.nan)
        found = found or Measures(unknown, unknown, unknown, np.tile(unknown, (len(names), 1)))
        areas, within = found.areas, f"{self.distance_mm:g}mm"
        for each in units:
            for name, area in zip(names, areas if each == unit else unknown, strict=True):
                yield f"area_{each}_{name}", area
        yield from ((f"share_{names[at]}", _over(areas[at], areas[tissue].sum())) for at in tissue)
        for first, second in self.ratios:
            yield f"ratio_{names[first]}_to_{names[second]}", _over(areas[first], areas[second])
        yield from ((f"foci_{names[at]}", found.foci[at]) for at in tissue)
        yield from ((f"largest_focus_mm_{names[at]}", found.largest_mm[at]) for at in tissue)
        for at, centre in self.near:
            close = found.near[centre]
            margin = sum(close[each] for each in tissue if each != centre)
            yield f"{names[at]}_within_{within}_of_{names[centre]}", _over(close[at], areas[at])
            yield f"{names[at]}_in_{within}_margin_of_{names[centre]}", _over(close[at], margin)


def _over(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.nan


def _pairs(texts: str | Iterable[str], option: Option, classes: Sequence[str]) -> list[Pair]:
    """A class may hold a colon too, so each is tried. A cluster may go by its number."""
    known = {label_key(name).removeprefix("cluster "): at for at, name in enumerate(classes)}
    known |= {label_key(name): at for at, name in enumerate(classes)}
    pairs = []
    for text in [texts] if isinstance(texts, str) else texts:
        cuts = ((text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign in ":/")
        found = [(known.get(label_key(a), -1), known.get(label_key(b), -1)) for a, b in cuts]
        if not (valid := [pair for pair in found if -1 not in pair and pair[0] != pair[1]]):
            raise UsageError(
                f"{option} takes two different classes with a colon between them, not '{text}'. "
                f"The classes are: {', '.join(classes)}."
            )
        pairs.append(valid[0])
    return list(dict.fromkeys(pairs))


def _require_usable(
    folder: Folder, out: PathLike | None, distance_mm: float, min_focus_mm: float, level: str | None
) -> None:
    if level not in (None, "slide", "patient"):
        raise UsageError(f"{Option('level')} takes slide or patient, not '{level}'.")
    if not (0 < distance_mm <= 20 and 0 <= min_focus_mm <= 20):
        raise UsageError(
            f"{Option('distance_mm')} and {Option('min_focus_mm')} are in millimetres, from 0 to "
            "20."
        )
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise UsageError(f"{Option('out')} names a file that ends in .csv, and {out} does not.")
    if out and Path(out).resolve() in ((folder.path / it).resolve() for it in (SUMMARY, PATIENTS)):
        raise UsageError(
            f"{out} is the results folder's own table. Choose another {Option('out')}."
        )
