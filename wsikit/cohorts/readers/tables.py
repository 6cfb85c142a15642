"""Read a CSV, TSV or xlsx table as people save it. Every cell stays text."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, takewhile
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from wsikit.cohorts.readers.paths import existing
from wsikit.cohorts.readers.workbooks import visible_sheets
from wsikit.errors import WsikitError
from wsikit.files.spreadsheet import DataFrame, unescape

MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000
MAX_BYTES = 2**30
MAX_LINE_CHARACTERS = 2**20
_HEADER_WITHIN_ROWS = 30
_SEPARATORS = ",;\t|"
_READABLE = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm"}
_UNREADABLE = {".xls", ".xlsb", ".ods", ".numbers"}
_TOTALS = re.compile(r"(grand )?totals?[\W\d]*", re.IGNORECASE)
_BLANKS = " \t\r\n\u00a0\u202f\u3000\u200b\ufeff"

PathLike = str | os.PathLike[str]
Data = PathLike | DataFrame | Iterable[PathLike | DataFrame]


@dataclass(frozen=True)
class Table:
    path: Path
    """The table's file. A DataFrame gets a name in the working folder, where its paths start."""
    header: list[str]
    rows: list[list[str]]
    """The trimmed cells of each row. A row is as wide as the header, and is never empty."""
    lines: list[int]
    """Each row's number, as a spreadsheet shows it. A DataFrame's count from 0."""
    separator: str = ""
    left_out: tuple[str, ...] = ()
    """The filled rows that are no data, such as titles and totals, in words."""


class _Score(NamedTuple):
    """How likely a row is to be the header: more known headings win, and then more cells."""

    known: int
    filled: int


class _Header(NamedTuple):
    line: int
    cells: list[str]
    score: _Score


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READABLE | _UNREADABLE and not path.is_dir()


def path_or_table(given: PathLike | DataFrame, name: str = "DataFrame") -> Path | Table:
    """Return a path that exists, or a DataFrame's cells as text. A named index is a column."""
    if not isinstance(given, DataFrame):
        return existing(given)
    frame: Any = given
    levels = [level for level in frame.index.names if level not in (None, *frame.columns)]
    frame = frame.reset_index(levels) if levels else frame
    columns = [map(_cell_text, cells.array, cells.isna()) for _, cells in frame.items()]
    header = _Header(0, _cleaned(list(map(str, frame.columns))), _Score(0, 0))
    rows = map(list, zip(*columns, strict=True))
    return _gather(Path(f"<{name}>"), enumerate(rows), header)


def paths_and_tables(data: Data) -> list[Path | Table]:
    """Return `path_or_table` of each source. DataFrames are numbered, to tell their rows apart."""
    if isinstance(data, str | os.PathLike | DataFrame):
        return [path_or_table(data)]
    return [path_or_table(source, f"DataFrame {number}") for number, source in enumerate(data, 1)]


def _cell_text(cell: Any, is_blank: bool) -> str:
    """Return a cell as text. 7.0 becomes 7, since one blank turns a column of ids into floats."""
    if is_blank:
        return ""
    return str(cell).removesuffix(".0") if isinstance(cell, Real) else str(cell)


@lru_cache(maxsize=4096)
def heading_key(heading: str) -> str:
    """Return a key that is equal for `Slide ID`, `slide_id` and `SlideId`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", heading).casefold())


def read_table(path: Path | Table, headings: Iterable[str], advice: str) -> Table:
    """Read the table whose header holds one of `headings`, less titles, empty rows and totals."""
    if isinstance(path, Table):
        return path
    keys = set(map(heading_key, headings))
    if path.suffix.lower() in _UNREADABLE:
        raise WsikitError(f"{path}: {path.suffix} tables cannot be read. Save it as xlsx or CSV.")
    if path.suffix.lower().startswith(".xls"):
        return _read_workbook(path, keys, advice)
    try:
        return _read_text(path, keys, advice)
    except UnicodeError:
        raise WsikitError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or xlsx.") from None
    except csv.Error as error:
        raise WsikitError(f"{path} is not a valid CSV file ({error}). Check its quotes.") from None


def _read_text(path: Path, keys: set[str], advice: str) -> Table:
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path, f"{MAX_BYTES >> 20:,} MiB")
    # Counting first keeps the refusal of a huge table quick and small.
    filled = sum(bool(line.strip(_SEPARATORS + _BLANKS)) for line in _lines(path))
    found = _headers(path, {mark: _text_rows(path, mark) for mark in _SEPARATORS}, keys, advice)
    separator, header = max(found.items(), key=lambda item: item[1].score)
    _require_few_cells(path, filled - 1, header)
    return _gather(path, enumerate(_text_rows(path, separator, strict=True), 1), header, separator)


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")):
            if len(line) > MAX_LINE_CHARACTERS:
                raise _too_large(path, f"{MAX_LINE_CHARACTERS:,} characters in a line")
            if number > MAX_ROWS:
                raise _too_large(path, f"{MAX_ROWS:,} rows")
            yield line


def _text_rows(path: Path, separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(_lines(path), delimiter=separator, skipinitialspace=True, strict=strict)


def _read_workbook(path: Path, keys: set[str], advice: str) -> Table:
    with visible_sheets(path) as sheets:
        found = _headers(path, {title: rows(None) for title, rows in sheets.items()}, keys, advice)
        if len(found) > 1:
            raise WsikitError(
                f"{path}: the sheets {', '.join(map(repr, found))} could each be the table. "
                "Hide all but one, or save each as a file of its own."
            )
        ((title, header),) = found.items()
        return _gather(path, enumerate(sheets[title](len(header.cells)), 1), header)


def _headers(
    path: Path, readings: Mapping[str, Iterator[list[str]]], keys: set[str], advice: str
) -> dict[str, _Header]:
    """Return the best header under each sheet or separator that shows a known heading."""
    best = {}
    for name, rows in readings.items():
        top = enumerate(map(_cleaned, islice(rows, _HEADER_WITHIN_ROWS)), 1)
        headers = [_as_header(line, row, keys) for line, row in top if any(row)]
        if headers:
            best[name] = _best_header(headers)
            _require_one_table(path, headers, best[name])
    found = {name: header for name, header in best.items() if header.score.known}
    if found:
        return found
    if not best:
        raise WsikitError(f"{path} is empty.")
    widest = max(best.values(), key=lambda header: header.score)
    seen = ", ".join(cell[:30] for cell in widest.cells[:12] if cell)
    raise WsikitError(f"{path}: {advice} It has: {seen}.")


def _best_header(rows: list[_Header]) -> _Header:
    """Return the first row with the most known headings.

    cBioPortal describes its columns in rows that start with `#`, above the true headings.
    """
    comments = len(list(takewhile(lambda row: row.cells[0].startswith("#"), rows)))
    if 1 < comments < len(rows) and rows[comments].score.known:
        return rows[comments]
    return max(rows, key=lambda row: row.score)


def _require_one_table(path: Path, rows: list[_Header], header: _Header) -> None:
    """Refuse a table that lies above the header, whose rows would be taken for titles."""
    keys = set(map(heading_key, header.cells))
    above = [row for row in rows if row.line < header.line and not row.cells[0].startswith("#")]
    for row in above[:-1]:
        if row.score.known > 1 and keys.issuperset(map(heading_key, row.cells)):
            raise WsikitError(
                f"{path} has headings in row {row.line}, and others in row {header.line}. "
                "Make it one table, or save each as a file of its own."
            )


def _as_header(line: int, row: list[str], keys: set[str]) -> _Header:
    filled = [index for index, cell in enumerate(row) if cell]
    known = keys.intersection(heading_key(row[index]) for index in filled)
    return _Header(line, row[: filled[-1] + 1], _Score(len(known), len(filled)))


def _gather(
    path: Path, numbered: Iterable[tuple[int, list[str]]], header: _Header, separator: str = ""
) -> Table:
    width = len(header.cells)
    rows, lines, left_out = [], [], []
    numbered = iter(numbered)
    for line, cells in islice(numbered, header.line):
        row = _cleaned(cells)
        if line < header.line and any(row) and not row[0].startswith("#"):
            left_out.append(f"row {line}, above the headings")
    for line, cells in numbered:
        if not any(cells):
            continue
        row = _cleaned(cells)
        if separator == "\t" and any("\n" in cell and "\t" in cell for cell in row):
            raise WsikitError(
                f"{path}, row {line}: a quotation mark is left open, and takes in the next rows. "
                "Close or remove it."
            )
        if any(row[width:]):
            raise WsikitError(
                f"{path}, row {line}: more cells than the header has. "
                "Give every column a heading, and quote cells that hold the separator."
            )
        row = row[:width] + [""] * (width - len(row))
        if any(row) and row != header.cells:
            rows.append(row)
            lines.append(line)
            _require_few_cells(path, len(rows), header)
    if rows and _ends_in_totals(rows):
        left_out.append(f"row {lines[-1]}, of totals")
        del rows[-1], lines[-1]
    if not rows:
        raise WsikitError(f"{path} has a header and no rows.")
    return Table(path, header.cells, rows, lines, separator, tuple(left_out))


def _ends_in_totals(rows: list[list[str]]) -> bool:
    """Return whether the last row is `Total` and numbers. In several rows, that word is a class."""
    cells = list(filter(None, rows[-1]))
    if not _TOTALS.fullmatch(" ".join(cells)):
        return False
    column = rows[-1].index(cells[0])
    return not any(_TOTALS.fullmatch(row[column]) for row in rows[:-1])


def _cleaned(row: list[str]) -> list[str]:
    return [unescape(cell.strip(_BLANKS)) for cell in row]


def _require_few_cells(path: Path, rows: int, header: _Header) -> None:
    if rows * len(header.cells) > MAX_CELLS:
        raise _too_large(path, f"{MAX_CELLS:,} cells")


def _too_large(path: Path, limit: str) -> WsikitError:
    return WsikitError(f"{path} has more than {limit}, the limit. Split it up.")
