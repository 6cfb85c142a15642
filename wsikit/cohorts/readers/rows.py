"""Turn a table's rows into samples."""

import math
import re
import unicodedata
from pathlib import Path

from wsikit.cohorts.labels import is_placeholder, is_spreadsheet_error
from wsikit.cohorts.readers.columns import HEADINGS, REGION, Columns
from wsikit.cohorts.readers.paths import FileIndex, locate
from wsikit.cohorts.readers.tables import Table, read_table
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.credentials import redacted
from wsikit.slides.geometry import Box
from wsikit.slides.remote.paths import shown

_NO_PATHS = "no column names the files. Call it 'path' or 'slide_id'."
_NEVER_IDS = ("annotation", "mpp", *REGION)
_IDS = ("patient", "slide", "site")
_FINEST_MPP = 0.001
_COARSEST_MPP = 100
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1b]")


def open_listing(path: Path | Table, columns: Columns) -> Table:
    """Read a table that lists files."""
    headings = [name for role in HEADINGS for name in (*columns.headings(role), *HEADINGS[role])]
    return read_table(path, headings, _NO_PATHS)


def to_samples(table: Table, columns: Columns, index: FileIndex | None = None) -> list[Sample]:
    """Return one sample for each row, whether or not its file exists."""
    roles = columns.locate(table)
    if "path" not in roles:
        raise WsikitError(f"{table.path}: {_NO_PATHS} It has: {', '.join(table.header[:12])}.")
    columns.require_unambiguous(table)
    headed = [column for column, heading in enumerate(table.header) if heading]
    others = [column for column in headed if column not in roles.values()]
    folder = table.path.parent
    source = str(table.path)
    numeric = [roles[role] for role in ("mpp", *REGION) if role in roles]
    numeric_cells = (row[column] for row in table.rows for column in numeric)
    decimal_comma = table.separator == ";" or any("," in cell for cell in numeric_cells)
    samples = []
    for line, row in zip(table.lines, table.rows, strict=True):
        where = f"{table.path}, row {line}"
        cells = _filled_cells(row, roles, where)
        if "path" not in cells:
            raise WsikitError(f"{where} names no file. Fill in its path, or delete the row.")
        name = cells["path"]
        samples.append(
            Sample(
                path=(index and index.find(name)) or locate(name, folder),
                name=shown(name),
                label=cells.get("label"),
                patient=cells.get("patient"),
                slide=cells.get("slide"),
                site=cells.get("site"),
                split=cells.get("split"),
                annotation=locate(cells["annotation"], folder) if "annotation" in cells else None,
                mpp=_resolution(cells["mpp"], where) if "mpp" in cells else None,
                region=_region(cells, where, decimal_comma),
                extra={table.header[column]: redacted(row[column]) for column in others},
                source=source,
            )
        )
    return samples


def _filled_cells(row: list[str], roles: dict[str, int], where: str) -> dict[str, str]:
    cells = {}
    for role, column in roles.items():
        text = row[column]
        if _CONTROL.search(text):
            raise WsikitError(
                f"{where}: the {role} {redacted(text)!r:.60} holds a control character. "
                "Remove it, or save the table as 'CSV UTF-8' or xlsx."
            )
        # A failed lookup is no blank: the row has a value, which is not here.
        if role in (*_IDS, *_NEVER_IDS) and is_spreadsheet_error(text):
            raise WsikitError(
                f"{where}: the {role} is {text}, a formula's error. Mend it, or leave it empty."
            )
        is_slide_name = role == "slide" and column == roles.get("path")
        if role in _IDS and not is_slide_name and is_blank_id(text):
            continue
        if text and not (role in _NEVER_IDS and is_placeholder(text)):
            cells[role] = text if role in ("path", "annotation") else redacted(text)
    return cells


def is_blank_id(text: str) -> bool:
    """Return whether a cell names no patient, slide or site. `NA` may be initials or a code."""
    return not text or (is_placeholder(text) and text.upper() != "NA")


def _number(text: str) -> float:
    """Return the number, or NaN. It may have a decimal comma, spaces or full-width digits."""
    plain = re.sub(r"(?<=\d) (?=\d{3}\b)", "", unicodedata.normalize("NFKC", text))
    try:
        return float(plain.replace(",", "."))
    except ValueError:
        return math.nan


def _resolution(text: str, where: str) -> float:
    mpp = _number(text)
    if not _FINEST_MPP <= mpp <= _COARSEST_MPP:
        raise WsikitError(
            f"{where}: mpp is '{text}'. Write µm per pixel, such as 0.5, or leave it empty."
        )
    return mpp


def _region(cells: dict[str, str], where: str, decimal_comma: bool) -> Box | None:
    if not any(edge in cells for edge in REGION):
        return None
    thousands = "[.,]" if decimal_comma else ","
    for edge in REGION:
        text = cells.get(edge, "")
        if re.fullmatch(rf"-?[1-9]\d?\d?{thousands}\d\d\d", unicodedata.normalize("NFKC", text)):
            raise WsikitError(
                f"{where}: {edge} is '{text}', which may hold a decimal or a thousands separator. "
                "Write it with no thousands separator, or with another number of decimals."
            )
        if not math.isfinite(_number(text)) or (edge in REGION[2:] and _number(text) <= 0):
            raise WsikitError(
                f"{where}: {edge} is {repr(text) if text else 'missing'}. A region needs "
                f"{', '.join(REGION)} in level-0 pixels, with a size above 0."
            )
    return Box(*(_number(cells[edge]) for edge in REGION))
