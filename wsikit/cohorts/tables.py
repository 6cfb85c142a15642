"""Read a CSV, TSV or xlsx table as people save it. Every cell stays text."""

import csv
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from wsikit.errors import WsikitError
from wsikit.spreadsheet import unescape

MAX_ROWS = 1_000_000
MAX_BYTES = 512 * 2**20
_HEADER_WITHIN_ROWS = 30
_READABLE = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm"}
_UNREADABLE = {".xls", ".xlsb", ".ods", ".numbers"}
_BLANKS = " \t\r\n\u00a0\u202f\u3000\u200b\ufeff"


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[list[str]]
    """As wide as the header, trimmed, and never empty."""
    lines: list[int]
    """Each row's number, as a spreadsheet shows it."""
    separator: str | None = None


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READABLE | _UNREADABLE and not path.is_dir()


def heading_key(heading: str) -> str:
    """`Slide ID`, `slide_id` and `SlideId` are one heading."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", heading).casefold())


def read_table(path: Path, headings: Iterable[str], advice: str) -> Table:
    """Read the table whose header holds one of `headings`, skipping titles and empty rows."""
    keys = set(map(heading_key, headings))
    if path.suffix.lower() in _UNREADABLE:
        raise WsikitError(f"{path}: {path.suffix} tables cannot be read. Save it as xlsx or CSV.")
    try:
        if path.suffix.lower().startswith(".xls"):
            return _read_workbook(path, keys, advice)
        return _read_text(path, keys, advice)
    except UnicodeError:
        raise WsikitError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or xlsx.") from None
    except csv.Error as error:
        raise WsikitError(f"{path} is not a valid CSV file ({error}). Check its quotes.") from None


def _read_text(path: Path, keys: set[str], advice: str) -> Table:
    _check_size(path, path.stat().st_size)
    readings = {separator: partial(_text_rows, path, separator) for separator in ",;\t|"}
    found = {
        mark: header for mark, rows in readings.items() if (header := _find_header(rows, keys))
    }
    if not found:
        raise _no_header(path, list(readings.values()), advice)
    separator = max(found, key=lambda mark: found[mark][1])
    return _gather(path, readings[separator](strict=True), found[separator][0], separator)


def _text_rows(path: Path, separator: str, strict: bool = False) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict):
            if any("\0" in cell for cell in row):
                raise UnicodeError
            yield [unescape(cell.strip(_BLANKS)) for cell in row]


def _read_workbook(path: Path, keys: set[str], advice: str) -> Table:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
        try:
            sheets = {
                sheet.title: partial(_sheet_rows, sheet)
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
            found = {
                title: header[0]
                for title, rows in sheets.items()
                if (header := _find_header(rows, keys))
            }
            if not found:
                raise _no_header(path, list(sheets.values()), advice)
            if len(found) > 1:
                raise WsikitError(
                    f"{path}: the sheets {', '.join(map(repr, found))} could each be the table. "
                    "Hide all but one, or save each as a file of its own."
                )
            ((title, start),) = found.items()
            return _gather(path, sheets[title](), start)
        finally:
            book.close()
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise WsikitError(
            f"{path} is not a readable workbook ({error}). Save it again, with no password."
        ) from None


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    """A cell that is merged downwards, such as a patient's over their slides, fills its rows."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as xml:  # Only a workbook that is loaded whole lists its merges.
        ranges = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml.read())
    merges = defaultdict(list)
    for column, first, _, last in (range_boundaries(each.decode()) for each in ranges):
        merges[first].append((column - 1, last))
    filling: dict[int, tuple[str, int]] = {}
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be lost.
    for line, cells in enumerate(sheet.iter_rows(), 1):
        row = [_as_shown(cell.value, cell.number_format) for cell in cells]
        filling |= {at: (row[at], last) for at, last in merges.get(line, ()) if at < len(row)}
        for at, (text, last) in filling.items():
            if line <= last and any(row):
                row += [""] * (at + 1 - len(row))
                row[at] = text
        yield row


def _as_shown(value: object, number_format: str | None) -> str:
    """A cell's text. The id `007` may be stored as the number 7 with the format `000`."""
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, int | float) and not isinstance(value, bool):
        if digits := re.fullmatch(r"0+(?:\.(0+))?", number_format or ""):
            shown = f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
            if float(shown) == value:
                return shown
        return f"{value:.15g}"
    return str(value).strip(_BLANKS)


def _find_header(
    rows: Callable[[], Iterator[list[str]]], keys: set[str]
) -> tuple[int, tuple[int, int]] | None:
    """The index of the first row with the most known headings, and a score to compare it by."""
    best = None
    for index, row in enumerate(islice(rows(), _HEADER_WITHIN_ROWS)):
        known = len(keys.intersection(map(heading_key, row)))
        filled = sum(map(bool, row))
        if known and (best is None or (known, filled) > best[1]):
            best = index, (known, filled)
    return best


def _gather(
    path: Path, all_rows: Iterator[list[str]], start: int, separator: str | None = None
) -> Table:
    numbered = islice(enumerate(all_rows, 1), start, None)
    _, header = next(numbered)
    rows, lines = [], []
    for line, row in numbered:
        if line > MAX_ROWS + start + 1:
            raise WsikitError(f"{path} has more than {MAX_ROWS:,} rows, the limit. Split it up.")
        if separator and any(row[len(header) :]):
            raise WsikitError(
                f"{path}, row {line}: more cells than the header has. "
                "Give every column a heading, and quote cells that hold the separator."
            )
        row = row[: len(header)] + [""] * (len(header) - len(row))
        if any(row) and row != header:
            rows.append(row)
            lines.append(line)
    if not rows:
        raise WsikitError(f"{path} has a header and no rows.")
    return Table(path, header, rows, lines, separator)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise WsikitError(f"{path} holds over {MAX_BYTES >> 20} MiB, the limit. Split it up.")


def _no_header(
    path: Path, readings: Sequence[Callable[[], Iterator[list[str]]]], advice: str
) -> WsikitError:
    top = [row for rows in readings for row in islice(rows(), _HEADER_WITHIN_ROWS)]
    widest = max(top, key=lambda row: sum(map(bool, row)), default=[])
    seen = ", ".join(cell[:30] for cell in widest[:12] if cell)
    return WsikitError(f"{path}: {advice} It has: {seen}." if seen else f"{path} is empty.")
