"""The errors that wsikit raises on purpose. A message names the file, the cause and the mend."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

LOGIN = r"(?:[^/?#\s]*@|[^/?#:@\[\s]*:(?!\d+(?:[/?#\s]|$))[^@\s]*@)"
"""The `user:password@` of a URL. A password may hold a slash, and a port is no password."""
SESSION = r"(?i:;(?:[\w.-]*(?:sess(?:ion)?[_-]?id|session|token)|sid)=[^;/?#\s]*|/\(S\(\w+\)\))"
"""A session that a server keeps in a URL's path, as Java's `;jsessionid=` or ASP.NET's `(S())`."""
_URL = re.compile(rf"\b([a-z][a-z0-9+]{{1,15}}:/+){LOGIN}?([^\s?]*)(?:\?\S*)?", re.IGNORECASE)


class WsikitError(Exception):
    """An input cannot be handled. Subclasses take one message, so that they pickle.

    Examples
    --------
    >>> try:
    ...     wsikit.classify("lost.svs", "tiny-model")
    ... except wsikit.WsikitError as error:
    ...     print(error)
    lost.svs: no such file or folder.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(message) if isinstance(message, str) else message)


class UsageError(WsikitError):
    """The call itself is wrong, and no work was done."""


class StorageError(WsikitError):
    """A remote file could not be fetched. That says nothing of the file, so it is never damage."""


class MissingExtraError(UsageError):
    """An optional dependency is not installed."""


def missing_extra(extra: str, purpose: str) -> MissingExtraError:
    return MissingExtraError(
        f"{purpose} needs the '{extra}' extra. In a clone of wsikit, run: pip install '.[{extra}]'"
    )


def redacted(text: str) -> str:
    """The text without the password, session and query of any URL, which may be credentials."""
    if ":/" not in text:
        return text
    return _URL.sub(lambda url: url[1] + re.sub(SESSION, "", url[2]), text)


def suggest(unknown: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = list(known)
    nearest = get_close_matches(unknown, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
