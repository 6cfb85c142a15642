"""Where the user left off, and what they last did with each slide.

None of this is their work, so a file that cannot be read or written is passed over.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import home_dir
from wsikit.files.documents import Record, read_json

RecordT = TypeVar("RecordT", bound=Record)


class SlideMemory(Record):
    """What was last done with one slide."""

    mpp: float | None = None
    """The resolution that it was taught at."""
    result: str | None = None
    """The result of it that was last on show."""
    project: str | None = None


class LastPlace(Record):
    """What the viewer last showed."""

    path: str | None = None
    """A slide, a result or a folder of results."""
    mpp: float | None = None
    """The resolution that the user typed for the slide."""
    project: str | None = None
    tab: str | None = None
    centre_level0: tuple[float, float] | None = None
    zoom: float | None = None


def recall_slide(fingerprint: str) -> SlideMemory:
    """Return what was last done with the slide of this fingerprint."""
    return _read(SlideMemory, _slide_path(fingerprint))


def note_slide(fingerprint: str, **facts: str | float | None) -> None:
    """Change some fields of a slide's `SlideMemory`."""
    known = recall_slide(fingerprint)
    changed = known.model_copy(update=facts)
    if changed != known:
        _write(changed, _slide_path(fingerprint))


def recall_place() -> LastPlace:
    """Return what the viewer last showed."""
    return _read(LastPlace, _place_path())


def note_place(place: LastPlace) -> None:
    """Keep what the viewer shows, for the next time that it starts."""
    _write(place, _place_path())


def _slide_path(fingerprint: str) -> Path:
    # A fingerprint may come from a stranger's result, so it never names a file itself.
    name = hashlib.sha256(fingerprint.encode()).hexdigest()[:32]
    return home_dir("viewer") / "slides" / f"{name}.json"


def _place_path() -> Path:
    return home_dir("viewer") / "place.json"


def _read(kind: type[RecordT], path: Path) -> RecordT:
    try:
        return kind.checked(read_json(path), path)
    except WsikitError:
        return kind()


def _write(record: Record, path: Path) -> None:
    with suppress(WsikitError, OSError), replacing(path) as draft:
        draft.write_text(record.model_dump_json(), encoding="utf-8")
