"""What a server's answer says, in the forms that real servers give it."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

# The standard asks for the unit, and some archives leave it out.
_CONTENT_RANGE = re.compile(r"(?:bytes[ =:]*)?(\d+) *- *\d+(?: */ *(?:(\d+)|\*))?", re.IGNORECASE)
_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<((!doctype )?html|head|body|script)\b",
    re.IGNORECASE,
)
# The margin that RFC 7232, section 2.2.2, asks for before such a date is trusted.
_LEAST_AGE_S = 60


class SentPart(NamedTuple):
    """Where an answer's bytes start in the file, and the file's size if it is stated."""

    start: int
    file_size: int | None


def stated_part(headers: Mapping[str, str]) -> SentPart | None:
    """Return the part of the file that `Content-Range` names, or None if it names none."""
    found = _CONTENT_RANGE.fullmatch(headers.get("content-range", "").strip())
    if found is None:
        return None
    return SentPart(int(found[1]), int(found[2]) if found[2] else None)


def is_web_page(body: bytes) -> bool:
    """Return whether an answer is HTML, as a portal's is once its session has run out."""
    return _PAGE.match(body) is not None


def last_change(headers: Mapping[str, str]) -> str:
    """Return `Last-Modified`, or nothing where it may only be the time of the request."""
    text = headers.get("last-modified", "")
    changed = _timestamp(text)
    if changed is None or _server_time(headers) - changed < _LEAST_AGE_S:
        return ""
    return text


def asked_pause_s(headers: Mapping[str, str]) -> float:
    """Return the wait that `Retry-After` asks for, in seconds or as a date, or else 0."""
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    until = _timestamp(text)
    if until is None:
        return 0
    return max(until - _server_time(headers), 0)


def _server_time(headers: Mapping[str, str]) -> float:
    return _timestamp(headers.get("date", "")) or time.time()


def _timestamp(text: str) -> float | None:
    fields = parsedate_tz(text)
    if fields is None:
        return None
    try:
        return mktime_tz(fields)
    except (ValueError, OverflowError):
        return None
