"""Write CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from wsikit.files.atomic import replacing

# A spreadsheet may trim a cell, and take a full-width sign for the plain one.
_FORMULA = re.compile(r"'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")


@runtime_checkable
class DataFrame(Protocol):
    """A pandas DataFrame, known without importing pandas."""

    @property
    def columns(self) -> Any: ...

    def itertuples(self) -> Any: ...


def escape(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str | Path) and _FORMULA.match(str(cell)) else cell


def unescape(cell: str) -> str:
    """Undo `escape`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a whole table as UTF-8. Pass numbers as numbers; `None` is an empty cell."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape, header))
        writer.writerows(map(escape, row) for row in rows)
