"""A row for everything that was ever classified into a folder, and summary.csv."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from wsikit.cohorts.readers.columns import REGION
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.keywords import public
from wsikit.interface.messages import Message, Option, template_of, with_flags
from wsikit.models.card import UNCERTAIN
from wsikit.pipeline.folder.ledger import Entry
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.state import SUMMARY, Folder
from wsikit.results.header import Header, read_header
from wsikit.results.kinds import kind_named
from wsikit.results.marks.history import ResultHistory, digest_of
from wsikit.results.wording import headline, other_flags
from wsikit.slides.geometry import Box
from wsikit.slides.remote.paths import as_path

if TYPE_CHECKING:
    import pandas as pd

    from wsikit.results.store import Result

STATUSES = ("failed", "partial", "no_tissue", "ok")


@dataclass(frozen=True, repr=False)
class Row:
    """What became of one input. A failed one has an `error`, and no `result` or `header`."""

    slide: str
    path: Path
    region: Box | None = None
    patient: str | None = None
    result: Path | None = None
    header: Header | None = None
    error: str | None = None
    waiting_tiles: int | None = None
    """In a dry run, the tiles that would be inferred."""

    def __post_init__(self) -> None:
        if self.error is not None:
            object.__setattr__(self, "error", Message(self.error))

    def __repr__(self) -> str:
        return f"<Row {self.slide!r}: {self.status}, {self.error or self.label or self.value!r}>"

    @property
    def status(self) -> str:
        """`ok`, `no_tissue`, `partial` or `failed`; in a dry run, also `waiting`."""
        if self.waiting_tiles is not None:
            return "waiting"
        return self.header.status if self.header else "failed"

    @property
    def outcome(self) -> str:
        """The `status`, with `ok` told apart as `labelled`, `uncertain` or `withheld`.

        A label is withheld from unfamiliar tissue. Features and scores have none, and stay `ok`.
        """
        if self.status != "ok" or self.header is None or self.label is None:
            return self.status
        if self.header.is_unfamiliar and not self.header.is_labelled_by_marks:
            return "withheld"
        return UNCERTAIN if self.label == UNCERTAIN else "labelled"

    @property
    def answer(self) -> str:
        """The label, or else the outcome that says why there is none."""
        return str(self.label) if self.outcome == "labelled" else self.outcome

    @property
    def went_wrong(self) -> bool:
        return self.status in ("failed", "partial")

    @property
    def label(self) -> str | None:
        return self.header.label if self.header else None

    @property
    def value(self) -> float | None:
        """The score or the risk, from a regression or a survival model."""
        return self.header.value if self.header else None

    @property
    def tiles(self) -> int | None:
        return self.header.tiles if self.header else self.waiting_tiles

    @property
    def notes(self) -> list[str]:
        """What was left out or overruled in reading and tiling the input."""
        return self.header.notes if self.header else []

    @property
    def title(self) -> str:
        return Sample(self.path, self.slide, region=self.region).title

    def describe(self, positive_class: str | None = None) -> str:
        """Return one line with the input's name, and its answer or its error."""
        if self.status == "waiting":
            return f"{self.title}: would run, {self.tiles:,} tiles"
        if self.header is None:
            return Message(f"{self.title}: failed: {template_of(self.error)}")
        line = f"{self.title}: {headline(self.header, positive_class)}"
        flags = other_flags(self.header)
        return f"{line} [{', '.join(flags)}]" if flags else line

    def open(self) -> "Result":
        """Return the stored result. For a failed input, raise its error."""
        from wsikit.results.store import open_result

        if self.result is None:
            raise WsikitError(self.error or f"{self.title} has not been run.")
        return open_result(self.result)


@public
def read_rows(out: str | os.PathLike[str]) -> list[Row]:
    """The rows of a results folder, by path, from its stores as they are now.

    Parameters
    ----------
    out : path-like
        The `out` of `classify` or `embed`.

    Returns
    -------
    list of Row

    Examples
    --------
    >>> [row.status for row in read_rows("results")]
    ['ok']
    """
    folder = Folder(Path(out))
    return list(rows_by_name(folder, require_marker(folder)).values())


@public
def read_summary(out: str | os.PathLike[str]) -> "pd.DataFrame":
    """The table of a results folder, from its stores as they are now.

    Parameters
    ----------
    out : path-like
        The `out` of `classify` or `embed`.

    Returns
    -------
    pandas.DataFrame
        A row for each input, with the columns of summary.csv. Ids stay text, even `007`.

    Examples
    --------
    >>> wsikit.read_summary("results")[["slide", "status"]]
           slide status
    0  slide.svs     ok
    """
    import pandas as pd

    folder = Folder(Path(out))
    marker = require_marker(folder)
    columns, lines = _table(marker, list(rows_by_name(folder, marker).values()))
    numbers = [name for name in columns if name.startswith(("area_", "confidence", "value"))]
    numbers += marker.output_kind.totals
    return pd.DataFrame(lines, columns=columns).astype(dict.fromkeys(numbers, float))


def require_marker(folder: Folder) -> Marker:
    marker = folder.marker()
    if marker is None:
        raise UsageError(
            f"{folder.path} is not a results folder. Name the {Option('out')} of a run."
        )
    return marker


def rows_by_name(folder: Folder, marker: Marker) -> dict[str, Row]:
    """Return a row for each input that has a store or an error. The rest are still waiting."""
    entries = sorted(folder.entries().values(), key=lambda entry: (entry.path, entry.region or ()))
    return {
        entry.name: _stored_row(entry, folder.path, marker)
        for entry in entries
        if entry.error or entry.store(folder.path).exists()
    }


def row_of(entry: Entry, out: Path, outcome: Header | str | int) -> Row:
    """Return an input's row from its header, the reason that it has none, or the tiles to come."""
    row = Row(entry.slide, as_path(entry.path), entry.region, entry.patient)
    if isinstance(outcome, int):
        return replace(row, waiting_tiles=outcome)
    if isinstance(outcome, str):
        return replace(row, error=outcome)
    error = None
    if outcome.unreadable_tiles:
        error = (
            f"{outcome.unreadable_tiles:,} of {outcome.tiles:,} tiles are unreadable. Copy the "
            f"file again, and run it with {Option('overwrite', True)}."
        )
    return replace(row, result=entry.store(out), header=outcome, error=error)


def waiting_rows(folder: Folder, by_name: dict[str, Row]) -> list[Row]:
    """Return a row for each of a folder's inputs that `rows_by_name` left out."""
    entries = folder.entries()
    return [row_of(entries[name], folder.path, 0) for name in sorted(entries.keys() - by_name)]


def write_summary(folder: Folder, marker: Marker, rows: Sequence[Row]) -> None:
    write_csv(folder.path / SUMMARY, *_table(marker, rows))


def _table(marker: Marker, rows: Sequence[Row]) -> tuple[list[str], Iterable[list[object]]]:
    """Return the headings of summary.csv, and its lines."""
    kind = marker.output_kind
    classes = marker.classes if kind.has_classes else []
    # Areas in mm² and in pixels never share a column.
    areas = [(unit, name) for unit in area_units(rows) for name in classes]
    columns = ["slide", "status", "label", "tiles", "result", "error", "model"]
    columns += [f"area_{unit}_{name}" for unit, name in areas]
    columns += ["confidence", "rule", "flags", "patient", "path"]
    if any(row.region for row in rows):
        columns += REGION
    columns += ["organ", "value", "notes", *kind.totals]
    if classes:
        columns += [f"area_{unit}_unexamined" for unit in area_units(rows)]
        marked = sorted({name for row in rows if row.header for name in row.header.areas})
        marked_areas = [f"area_{unit}_{name}" for unit in area_units(rows) for name in marked]
        columns += [column for column in marked_areas if column not in columns]

    def line(row: Row) -> list[object]:
        cells = _cells(row, marker)
        return [cells.get(column) for column in columns]

    return columns, map(line, rows)


def _cells(row: Row, marker: Marker) -> dict[str, object]:
    """Return what a row has for summary.csv, by heading."""
    cells: dict[str, object] = {
        "slide": row.slide,
        "status": row.status,
        "label": row.label,
        "tiles": row.tiles,
        "result": row.result and row.result.name,
        "error": row.error and with_flags(row.error),
        "model": marker.model,
        "patient": row.patient,
        "path": str(row.path),
        "organ": marker.organ,
        "value": significant(row.value),
        "notes": " ".join(row.notes),
    }
    if row.region:
        cells.update(zip(REGION, row.region, strict=True))
    header = row.header
    if header is not None:
        cells["confidence"] = _rounded(header.confidence)
        cells["rule"] = header.rule
        cells["flags"] = "; ".join(header.flags)
        cells[f"area_{header.area_unit}_unexamined"] = _rounded(header.unexamined_area)
        for name, area in header.areas.items():
            cells[f"area_{header.area_unit}_{name}"] = _rounded(area)
        for name in marker.output_kind.totals:
            cells[name] = _rounded(header.totals.get(name))
    return cells


def area_units(rows: Iterable[Row]) -> list[str]:
    """Return the units that the rows' areas are in, and mm² if no row has any."""
    return sorted({row.header.area_unit for row in rows if row.header}) or ["mm2"]


def _stored_row(entry: Entry, out: Path, marker: Marker) -> Row:
    if entry.error:
        return row_of(entry, out, entry.error)
    store = entry.store(out)
    try:
        header = read_header(store)
        if lags_behind_marks(header, store):
            from wsikit.results.store import open_result

            header = open_result(store).header
    except WsikitError as error:
        return row_of(entry, out, str(error))
    is_other_file = header.source.fingerprint != entry.fingerprint
    if is_other_file or marker.changed(header.provenance.settings):
        stale = (
            f"{store.name} is of an earlier file or settings. Replace it with "
            f"{Option('overwrite', True)}."
        )
        return row_of(entry, out, stale)
    return row_of(entry, out, header)


def lags_behind_marks(header: Header, store: Path) -> bool:
    """Return whether a result's corrections have changed since this header was made.

    It refuses a kind of result that this release cannot describe.
    """
    if not kind_named(header.kind, store).gives_probabilities:
        return False
    return digest_of(ResultHistory(header.source, store).read()) != header.marks_digest


def significant(value: float | None) -> float | None:
    """Return a score to seven digits, since it may be in any unit, however small."""
    return None if value is None else float(f"{value:.7g}")


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
