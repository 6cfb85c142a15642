"""Keep the secrets that a URL may hold out of every message and file."""

import re

LOGIN = r"(?:[^/?#\s]*@|[^/?#:@\[\s]*:(?!\d+(?:[/?#\s]|$))[^@\s]*@)"
"""The `user:password@` of a URL. A password may hold a slash, and a port is no password."""
_SESSION_NAME = r"[\w.-]*(?:sess(?:ion)?[_-]?id|session|token)|sid"
SESSION = rf"(?i:(?:;|%3B)(?:{_SESSION_NAME})(?:=|%3D)[^;/?#\s]*|/\(S\(\w+\)\))"
"""A session that a server keeps in a URL's path, as Java's `;jsessionid=` or ASP.NET's `(S())`."""
_URL = re.compile(
    rf"\b(?P<scheme>[a-z][a-z0-9+]{{1,15}}:/+){LOGIN}?(?P<location>[^\s?]*)(?:\?\S*)?",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """Return the text without the password, session and query of any URL in it."""
    if ":/" not in text:
        return text
    return _URL.sub(_without_secrets, text)


def _without_secrets(url: re.Match[str]) -> str:
    return url["scheme"] + re.sub(SESSION, "", url["location"])
