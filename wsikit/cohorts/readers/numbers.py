"""Read a column of numbers as labs write them, and refuse one with two meanings."""

import math
import re
import unicodedata
from collections.abc import Iterable

from wsikit.cohorts.labels import label_key, may_mean_missing
from wsikit.errors import WsikitError

_UNKNOWN = {"unknown", "not reported", "not available", "missing", "none", "."}
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def is_missing(text: str) -> bool:
    return not text or may_mean_missing(text) or label_key(text) in _UNKNOWN


def read_numbers(texts: Iterable[str], where: str, mend: str) -> dict[str, float]:
    """One column's cells. Whether `1,250` holds a decimal comma is settled by the other cells."""
    plain = {text: _plain(text) for text in texts}
    cells = {text: cell.removesuffix("%").strip() for text, cell in plain.items()}
    commas = [text for text, cell in cells.items() if "," in cell]
    is_decimal = any(not _THOUSANDS.fullmatch(cells[text]) for text in commas)
    has_points = any("." in cell or cell.count(",") > 1 for cell in cells.values())
    numbers = {
        text: _float(cell.replace(",", "." if is_decimal else "")) for text, cell in cells.items()
    }
    if bad := sorted(text for text, number in numbers.items() if not math.isfinite(number)):
        shown = ", ".join(f"'{text:.40}'" for text in bad[:4])
        raise WsikitError(f"{where} must hold numbers, and holds {shown}. {mend}")
    # Among whole numbers, as days are, `1.250` may be a thousand and more.
    points = [text for text, cell in cells.items() if "." in cell]
    may_group = all(_THOUSANDS.fullmatch(cells[text].replace(".", ",")) for text in points)
    may_group &= not any("," in cells[text] for text in points)
    is_among_whole = 3 * sum(cell.isdigit() for cell in cells.values()) > len(cells)
    doubtful = points if may_group and (is_decimal or is_among_whole) else []
    if doubtful := doubtful or (commas if is_decimal == has_points else []):
        raise WsikitError(
            f"{where} holds '{min(doubtful)}', whose mark may stand for decimals or thousands. "
            "Write the column with no thousands separator, or with another number of decimals."
        )
    if len({cell.endswith("%") for text, cell in plain.items() if numbers[text]}) > 1:
        raise WsikitError(f"{where} has a % sign in some cells only. Write them all in one unit.")
    return numbers


def looks_numeric(text: str) -> bool:
    return math.isfinite(_float(_plain(text).removesuffix("%").replace(",", ".", 1)))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    return re.sub(r"(?<=\d) (?=\d{3}\b)", "", text)


def _float(text: str) -> float:
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return math.nan
