"""A project's file: a line of JSON for each step, undo and redo. Lines are only ever added."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import AwareDatetime, Field

from wsikit.errors import WsikitError
from wsikit.files.documents import Strict, refuse_newer
from wsikit.projects.actions import Action
from wsikit.results.marks.records import now

FORMAT_VERSION = 1
_LOCK_TIMEOUT_S = 10
_LEFT_ALONE = "The file is left as it is; restore it from a backup."


class Title(Strict):
    """The first line of the file."""

    format_version: int = FORMAT_VERSION
    name: str


class Entry(Strict):
    """A later line: a step with its actions, or the undoing or redoing of a step."""

    time: AwareDatetime = Field(default_factory=now)
    actions: tuple[Action, ...] = ()
    description: str | None = None
    """What the user did. A step without one is bookkeeping, and is never undone."""
    undo: int | None = None
    """The index of the entry that is taken back."""
    redo: int | None = None


class Journal:
    """Reads and adds to a project's file, which is made when the first entry is added."""

    def __init__(self, path: Path, title: Title) -> None:
        self.path = path
        self.title = title
        self.entries: list[Entry] = []
        self._read_bytes = 0

    def catch_up(self) -> None:
        """Read the entries that have been added since the last call, by anyone."""
        if not self.path.exists():
            return
        with self.path.open("rb") as stream:
            stream.seek(self._read_bytes)
            for line in stream:
                if not line.endswith(b"\n"):
                    return  # It is being written, or a crash cut it short.
                if self._read_bytes:
                    self.entries.append(self._entry_of(line))
                else:
                    self.title = _title_of(line, self.path)
                self._read_bytes += len(line)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other windows and programs out, and read what they have added."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=_LOCK_TIMEOUT_S)
        try:
            with lock:
                self.catch_up()
                yield
        except Timeout:
            raise WsikitError(f"Another program is writing {self.path}. Try again.") from None

    def append(self, entries: Sequence[Entry]) -> None:
        """Add entries, inside `locked`. They are on disk on return."""
        if self._read_bytes and not self.path.exists():
            raise WsikitError(f"{self.path} has been deleted or moved, so nothing was saved.")
        records = list(entries) if self._read_bytes else [self.title, *entries]
        lines = b"".join(_line_of(record) for record in records)
        with self.path.open("ab") as stream:
            stream.truncate(self._read_bytes)  # Drops a line that a crash cut short.
            stream.write(lines)
            stream.flush()
            os.fsync(stream.fileno())
        self.entries.extend(entries)
        self._read_bytes += len(lines)

    def _entry_of(self, line: bytes) -> Entry:
        place = f"{self.path}, line {len(self.entries) + 2}"
        entry = Entry.checked(_parse(line, place), place)
        for index in (entry.undo, entry.redo):
            if index is not None and not 0 <= index < len(self.entries):
                raise WsikitError(f"{place} names a step that is not there. {_LEFT_ALONE}")
        return entry


def read_title(path: Path) -> Title:
    """Return the first line of a project's file, without reading the rest."""
    with path.open("rb") as stream:
        return _title_of(stream.readline(), path)


def _title_of(line: bytes, path: Path) -> Title:
    stored = _parse(line, str(path))
    refuse_newer(path, stored, FORMAT_VERSION)
    return Title.checked(stored, path)


def _line_of(record: Strict) -> bytes:
    return record.model_dump_json().encode() + b"\n"


def _parse(line: bytes, place: str) -> dict[str, Any]:
    try:
        stored = json.loads(line)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict):
        raise WsikitError(f"{place} is damaged. {_LEFT_ALONE}")
    return stored
