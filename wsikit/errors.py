"""The errors that wsikit raises on purpose. A message names the file, the cause and the mend."""

from collections.abc import Iterable
from difflib import get_close_matches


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


def suggest(unknown: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = list(known)
    nearest = get_close_matches(unknown, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
