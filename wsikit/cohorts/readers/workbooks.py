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
    """Real sheets pack about tenfold. One that packs far better is there to fill the memory."""
    with zipfile.ZipFile(_file(path)) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > min(MAX_UNPACKED_BYTES, MAX_PACKING * path.stat().st_size):
        raise WsikitError(
            f"{path} unpacks to {unpacked / 2**20:,.1f} MiB. The limit is "
            f"{MAX_UNPACKED_BYTES >> 20} MiB, and {MAX_PACKING} times its size. Save it as CSV."
        )


def _rows(sheet: Any, width: int | None) -> Iterator[list[str]]:
    """A cell that is merged downwards, such as a patient's over their slides, fills its rows."""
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
        filling |= {at: (row[at], last) for at, last in merges.get(line, ()) if at < len(row)}
        for at, (text, last) in filling.items():
            if line <= last and any(row):
                row += [""] * (at + 1 - len(row))
                row[at] = text
        yield row


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By their first row, the index of each merged range's first column, and its last row."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as xml:  # Only a workbook that is loaded whole lists its merges.
        ranges = re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml.read())
    merges = defaultdict(list)
    for column, first, _, last in (range_boundaries(each.decode()) for each in ranges):
        merges[first].append((column - 1, last))
    return merges


def _as_shown(cell: Any) -> str:
    """The id `007` may be stored as the number 7 with the format `000`."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return str(value)
    if digits := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format or ""):
        shown = f"{value:0{len(digits[0])}.{len(digits[1] or '')}f}"
        if float(shown) == value:
            return shown
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _file(path: Path) -> Path | io.BytesIO:
    return io.BytesIO(path.read_bytes()) if is_url(path) else path
