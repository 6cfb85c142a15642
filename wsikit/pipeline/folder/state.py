"""A results folder: its marker, its ledger, and the locks by which runs share it."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from wsikit.errors import UsageError, WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.documents import read_json, refuse_newer
from wsikit.interface.messages import Option
from wsikit.pipeline.folder.ledger import Entry, append_entries, read_ledger
from wsikit.pipeline.folder.marker import FORMAT_VERSION, Marker, other_settings
from wsikit.slides.discovery import RUN_MARKER, is_zarr

SUMMARY, REPORT, PATIENTS = "summary.csv", "report.html", "patient-labels.csv"


class Folder:
    """Reading needs no lock and writes nothing. Hold `lock` to change the marker or the ledger."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.private = self.path / ".wsikit"
        self._ledger = self.private / "ledger.jsonl"
        self.lock = FileLock(self.private / "lock")

    def marker(self) -> Marker | None:
        """The model and settings that the folder belongs to, if it has had a run."""
        file = self.path / RUN_MARKER
        if not file.exists():
            return None
        marker = read_json(file)
        refuse_newer(file, marker, FORMAT_VERSION)
        try:
            return Marker.model_validate(marker)
        except ValidationError:
            raise WsikitError(
                f"{file} is damaged. Restore it, or use a new {Option('out')}."
            ) from None

    def mark(self, marker: Marker) -> None:
        if marker != self.marker():
            with replacing(self.path / RUN_MARKER) as draft:
                draft.write_text(marker.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def require_usable(self) -> None:
        """Refuse a folder in which a run would replace the user's own files."""
        if self.path.exists() and (not self.path.is_dir() or is_zarr(self.path)):
            raise UsageError(
                f"{Option('out', self.path)} is a file or a Zarr store. Name a folder."
            )
        theirs = [name for name in (SUMMARY, REPORT, PATIENTS) if (self.path / name).exists()]
        if theirs and self.marker() is None:
            raise UsageError(
                f"{self.path} holds a {theirs[0]} that a run would replace. Move it, or use a new "
                f"{Option('out')}."
            )

    def entries(self) -> dict[str, Entry]:
        return read_ledger(self._ledger, self.path)

    def record(self, entries: Iterable[Entry]) -> None:
        with self.lock:
            append_entries(self._ledger, entries)

    def require_free_for(self, marker: Marker) -> None:
        """A run with other settings owns the folder before it has any result. Hold `lock`."""
        difference = (self.marker() or marker).differences(marker)
        if self.is_in_use() and difference:
            raise other_settings(self.path, difference)

    def is_in_use(self) -> bool:
        """Whether a run is alive here. Hold `lock`."""
        for file in self.private.glob("run-*"):
            try:
                with FileLock(file, blocking=False):
                    pass
            except Timeout:
                return True
            file.unlink(missing_ok=True)
        return False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Show other runs that this one is alive. Enter it while holding `lock`."""
        file = self.private / f"run-{uuid.uuid4().hex}"
        try:
            with FileLock(file):
                yield
        finally:
            file.unlink(missing_ok=True)


@contextmanager
def disk_faults(folder: Folder) -> Iterator[None]:
    """A full disk is no slide's fault, so it ends the run and fails no row."""
    try:
        yield
    except OSError as error:
        raise WsikitError(
            f"{folder.path} cannot be written: {error.strerror or error}. Finished slides are "
            "kept: mend that, and run the command again."
        ) from error
