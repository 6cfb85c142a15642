"""The sheets of an xlsx workbook, with each cell as the text that it shows."""

import io
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from wsikit.errors import WsikitError
from wsikit.slides.remote.paths import is_url

MAX_UNPACKED_BYTES = 512 * 2**20
MAX_PACKING = 100
_EXCEL_ROWS = 2**20

Sheet = Callable[[int | None], Iterator[list[str]]]
"""Gives every row from the top, cut to a width if one is given."""


@contextmanager
def visible_sheets(path: Path) -> Iterator[dict[str, Sheet]]:
    import openpyxl

    try:
        _require_modest(path)
        book = openpyxl.load_workbook(_file(path), read_only=True, data_only=True, keep_links=False)
        with closing(book):
            yield {
                sheet.title: partial(_rows, sheet)
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        OSError,
        OverflowError,
        RuntimeError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise WsikitError(
            f"{path} is not a readable workbook ({cause}). Save it again, with no password."
        ) from None


def _require_modest(path: Path) -> None:
    """Refuse a workbook that would fill the memory. Real sheets pack about tenfold."""
    with zipfile.ZipFile(_file(path)) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > min(MAX_UNPACKED_BYTES, MAX_PACKING * path.stat().st_size):
        raise WsikitError(
            f"{path} unpacks to {unpacked / 2**20:,.1f} MiB. The limit is "
            f"{MAX_UNPACKED_BYTES >> 20} MiB, and {MAX_PACKING} times its size. Save it as CSV."
        )


def _rows(sheet: Any, width: int | None) -> Iterator[list[str]]:
    """Yield a sheet's rows. A cell that is merged downwards, as a patient's may be, fills each."""
    merges = _merges(sheet)
    filling: dict[int, tuple[str, int]] = {}
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be lost.
    previous = None
    for line, cells in enumerate(sheet.iter_rows(max_col=width), 1):
        if line > _EXCEL_ROWS:
            raise ValueError(f"it has more than the {_EXCEL_ROWS:,} rows that a sheet can hold")
        # openpyxl gives one tuple again and again for the rows that a sheet skips.
        row = [] if cells is previous else [_as_shown(cell) for cell in cells]
        previous = cells
        for column, last_line in merges.get(line, ()):
            if column < len(row):
                filling[column] = row[column], last_line
        for column, (text, last_line) in filling.items():
            if line <= last_line and any(row):
                row += [""] * (column + 1 - len(row))
                row[column] = text
        yield row


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return the first column's index and the last row of each merged range, by its first row."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as xml:  # Only a workbook that is loaded whole lists its merges.
        ranges = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml.read())
    merges = defaultdict(list)
    for merged_range in ranges:
        column, first, _, last = range_boundaries(merged_range.decode())
        merges[first].append((column - 1, last))
    return merges


def _as_shown(cell: Any) -> str:
    """Return the text that a cell shows. The id `007` may be the number 7 in the format `000`."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return str(value)
    zeros = re.fullmatch(r"0+(?:\.(?P<decimals>0+))?", cell.number_format or "")
    if zeros:
        width = len(zeros[0])
        decimals = len(zeros["decimals"] or "")
        shown = f"{value:0{width}.{decimals}f}"
        if float(shown) == value:
            return shown
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _file(path: Path) -> Path | io.BytesIO:
    return io.BytesIO(path.read_bytes()) if is_url(path) else path
