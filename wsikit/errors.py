"""The errors that wsikit raises on purpose. A message names the file, the cause and the mend."""

from collections.abc import Iterable
from difflib import get_close_matches

from wsikit.interface.credentials import redacted
from wsikit.interface.messages import Message, template_of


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
        template = redacted(template_of(message))
        super().__init__(Message(template))


class UsageError(WsikitError):
    """The call itself is wrong, and no work was done."""


class StorageError(WsikitError):
    """A remote file could not be fetched. That says nothing of the file, so it is never damage."""


class NoAnswerError(StorageError):
    """Storage was silent, busy or broken, which may hold for all of its files."""


class MissingExtraError(UsageError):
    """An optional dependency is not installed."""


def missing_extra(extra: str, purpose: str) -> MissingExtraError:
    return MissingExtraError(
        f"{purpose} needs the '{extra}' extra. In a clone of wsikit, run: pip install '.[{extra}]'"
    )


def suggest(unknown: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else all of them."""
    names = list(known)
    nearest = get_close_matches(unknown, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."
