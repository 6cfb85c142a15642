"""What an audit of labelled data has to tell the user."""

from collections.abc import Iterable, Sequence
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


def slide_notes(noted: Iterable[tuple[str, Sequence[str]]]) -> list[Finding]:
    """Return one warning with the notes of each (file's name, notes), or none if none has any."""
    by_file: dict[str, list[str]] = {}
    for name, notes in noted:
        for note in notes:
            known = by_file.setdefault(name, [])
            if note not in known:
                known.append(note)
    if not by_file:
        return []
    message = f"Something was left out or overruled in {count(len(by_file), 'file')}."
    items = tuple(f"{name}: {' '.join(notes)}" for name, notes in by_file.items())
    return [Finding("warning", message, items)]


def refuse_errors(findings: Iterable[Finding]) -> None:
    errors = [finding for finding in findings if finding.level == "error"]
    if errors:
        cut = any(len(error.items) > _SHOWN for error in errors)
        lines = [*map(str, errors), *(["`wsikit check --all` lists them all."] if cut else [])]
        raise WsikitError("\n".join(lines))
