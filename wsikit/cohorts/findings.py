"""What an audit of labelled data has to tell the user."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from wsikit.errors import WsikitError

_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    """A sentence, and the files or patients that it is about.

    An `error` stops training and evaluation. A `warning` bears on the figures. A `note` does not.
    """

    level: Literal["error", "warning", "note"]
    message: str
    items: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.items:
            return self.message
        more = f"; and {len(self.items) - _SHOWN:,} more" if len(self.items) > _SHOWN else ""
        return f"{self.message} [{'; '.join(self.items[:_SHOWN])}{more}]"


def count(number: int, noun: str) -> str:
    """`1 image`, `2 images`."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def refuse_errors(findings: Iterable[Finding]) -> None:
    errors = [finding for finding in findings if finding.level == "error"]
    if errors:
        cut = any(len(error.items) > _SHOWN for error in errors)
        lines = [*map(str, errors), *(["`wsikit check --all` lists them all."] if cut else [])]
        raise WsikitError("\n".join(lines))
