"""Read a column of numbers as labs write them, and refuse one with two meanings."""

import math
import re
import unicodedata
from collections.abc import Iterable

from wsikit.cohorts.labels import label_key, may_mean_missing
from wsikit.errors import WsikitError

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POINTS_AND_DECIMAL_COMMA = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+,\d+")
_CODE = re.compile(r"(-?(9+|8{3,}|7{3,}|99+[78])|-1)([.,]0+)?")
# How far a code lies beyond a column's other values, as a multiple of their range.
_SHORT_CODE_GAP = 3.0
_LONG_CODE_GAP = 0.5
_LONG_CODE = 100
_MANY_VALUES = 5


def is_missing(text: str) -> bool:
    """Return whether a cell that should hold a number or an event holds none."""
    return not text or may_mean_missing(text) or label_key(text) == "none"


def missing_codes(texts: Iterable[str]) -> list[str]:
    """Return the cells such as -999 or 99 that stand apart from a column's other numbers.

    Statistics programs and registries write these for a missing value.
    """
    candidates = {}
    others = set()
    for text in texts:
        number = _float(_plain(text).replace(",", ".", 1))
        if _CODE.fullmatch(_plain(text)):
            candidates[text] = number
        elif math.isfinite(number):
            others.add(number)
    return sorted(text for text, number in candidates.items() if _stands_apart(number, others))


def _stands_apart(code: float, others: set[float]) -> bool:
    is_long = abs(code) > _LONG_CODE
    if len(others) < 2:
        return code < -_LONG_CODE or (is_long and not others)
    lowest = min(others)
    highest = max(others)
    if code < 0 <= lowest and (code < -1 or len(others) >= _MANY_VALUES):
        return True
    gap = max(lowest - code, code - highest)
    if code > 0 and code < lowest:
        return False
    return gap >= (_LONG_CODE_GAP if is_long else _SHORT_CODE_GAP) * (highest - lowest)


def read_numbers(texts: Iterable[str], where: str, mend: str) -> dict[str, float]:
    """Return the number in each cell of one column.

    Whether `1,250` holds a decimal comma is settled by the other cells. `where` names the column
    in a message, and `mend` says what to do about cells that are no numbers.
    """
    plain = {text: _plain(text) for text in texts}
    cells = {text: cell.removesuffix("%").strip() for text, cell in plain.items()}
    commas = [text for text, cell in cells.items() if "," in cell]
    is_decimal = any(not _THOUSANDS.fullmatch(cells[text]) for text in commas)
    numbers = {
        text: _float(cell.replace(",", "." if is_decimal else "")) for text, cell in cells.items()
    }
    bad = sorted(text for text, number in numbers.items() if not math.isfinite(number))
    if bad:
        shown = ", ".join(f"'{text:.40}'" for text in bad[:4])
        raise WsikitError(f"{where} must hold numbers, and holds {shown}. {mend}")
    codes = missing_codes(numbers)
    if codes:
        raise WsikitError(
            f"{where} holds '{codes[0]}', far from its other values, which looks like a code for "
            f"a missing one. Empty those cells. "
            f"If it is a true value, write it as {numbers[codes[0]]:g}e0."
        )
    doubtful = _doubtful_points(cells, is_decimal) or _doubtful_commas(cells, is_decimal)
    if doubtful:
        raise WsikitError(
            f"{where} holds '{min(doubtful)}', whose mark may stand for decimals or thousands. "
            "Write the column with no thousands separator, or with another number of decimals."
        )
    if len({cell.endswith("%") for text, cell in plain.items() if numbers[text]}) > 1:
        raise WsikitError(f"{where} has a % sign in some cells only. Write them all in one unit.")
    return numbers


def _doubtful_points(cells: dict[str, str], has_decimal_comma: bool) -> list[str]:
    """Return the cells such as `1.250`, if their points may as well divide thousands.

    They may beside decimal commas, or where a third of the cells are whole numbers, as days are.
    """
    with_points = [text for text, cell in cells.items() if "." in cell]
    for text in with_points:
        if "," in cells[text] or not _THOUSANDS.fullmatch(cells[text].replace(".", ",")):
            return []
    whole_count = sum(cell.isdigit() for cell in cells.values())
    return with_points if has_decimal_comma or 3 * whole_count > len(cells) else []


def _doubtful_commas(cells: dict[str, str], has_decimal_comma: bool) -> list[str]:
    """Return the cells with a comma, unless the column shows just one meaning for it."""
    has_thousands = any("." in cell or cell.count(",") > 1 for cell in cells.values())
    if has_decimal_comma != has_thousands:
        return []
    return [text for text, cell in cells.items() if "," in cell]


def looks_numeric(text: str) -> bool:
    return math.isfinite(_float(_plain(text).removesuffix("%").replace(",", ".", 1)))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    if _POINTS_AND_DECIMAL_COMMA.fullmatch(text):
        return text.replace(".", "")
    return re.sub(r"(?<=\d) (?=\d{3}\b)", "", text)


def _float(text: str) -> float:
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return math.nan
