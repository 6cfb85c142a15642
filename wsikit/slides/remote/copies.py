"""A bounded cache of the remote slides whose readers need a local file."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wsikit.errors import StorageError, UsageError
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir, cache_root
from wsikit.slides.remote import transfers
from wsikit.slides.remote.paths import RemotePath

LIMIT_VARIABLE = "WSIKIT_REMOTE_CACHE_GB"
DEFAULT_LIMIT_GB = 20
_PIECE_BYTES = 2**21


class LocalCopy:
    """A slide's files on disk. No process deletes them until this is closed or dropped."""

    def __init__(self, slide: RemotePath, files: Sequence[RemotePath]) -> None:
        names = [file.relative_to(slide.parent) for file in files]
        if any(part == ".." or "\\" in part for name in names for part in name.parts):
            raise StorageError(f"{slide} has a part whose name no file can have. Rename it.")
        size = sum(file.stat().st_size for file in files)
        key = repr([(str(file), _identity(file)) for file in files])
        root = cache_dir("remote")
        folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
        self.path = folder / "files" / slide.name
        self._in_use = FileLock(folder / f"{uuid.uuid4().hex}.use", thread_local=False)
        try:
            with FileLock(root / "lock"):
                folder.mkdir(exist_ok=True)
                self._in_use.acquire()
                (folder / "size").write_text(str(size))
                _prune(root)
            with FileLock(folder / "lock"):  # Of several workers, one downloads.
                for file, name in zip(files, names, strict=True):
                    target = folder / "files" / name
                    if not target.exists():
                        _download(file, target)
        except OSError as error:
            raise StorageError(
                f"{slide} cannot be copied to {root}: {error.strerror}. "
                "Set WSIKIT_CACHE to a folder with room for it."
            ) from error

    def close(self) -> None:
        self._in_use.release()
        with suppress(OSError):
            Path(self._in_use.lock_file).unlink()


def erase_copies(file_names: Collection[str]) -> None:
    """Delete the copies of all slides that have one of these file names."""
    root = cache_root() / "remote"
    if not root.exists():
        return
    with FileLock(root / "lock"):
        for files in root.glob("*/files"):
            if any(file.name in file_names for file in files.iterdir()):
                shutil.rmtree(files.parent)


def _identity(path: RemotePath) -> tuple[int, str]:
    """Return the size and the version, or a hash of samples where the server states no version."""
    status = path.stat()
    if status.version:
        return status.st_size, status.version
    if not status.has_ranges:
        return status.st_size, status.cache_key
    return status.st_size, hashlib.sha256(path.open_ranges().sample()).hexdigest()


def _download(path: RemotePath, target: Path) -> None:
    """Copy a file, in pieces side by side if its server sends ranges."""
    file = path.open_ranges()

    def fetch_piece(start: int) -> bytes:
        return file.fetch(start, start + _PIECE_BYTES)

    with replacing(target) as draft, draft.open("wb") as sink:
        if file.status.has_ranges:
            starts = range(0, file.status.st_size, _PIECE_BYTES)
            # A few at a time, so that memory holds no more than those.
            for first in range(0, len(starts), transfers.CONNECTIONS):
                batch = starts[first : first + transfers.CONNECTIONS]
                sink.writelines(transfers.threads().map(fetch_piece, batch))
        else:
            transfers.stream(path.url, sink)
        file.require_unchanged()


def _prune(root: Path) -> None:
    """Delete the copies that were opened longest ago and are not in use, until the rest fit."""
    size_files = sorted(root.glob("*/size"), key=lambda file: file.stat().st_mtime_ns)
    sizes = [int(file.read_text() or 0) for file in size_files]
    excess = sum(sizes) - _limit_bytes()
    for file, size in zip(size_files, sizes, strict=True):
        folder = file.parent
        if excess > 0 and not any(map(_is_held, folder.glob("*.use"))):
            shutil.rmtree(folder, ignore_errors=True)
            excess -= size


def _is_held(file: Path) -> bool:
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True


def _limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UsageError(f"{LIMIT_VARIABLE} is '{text}'. Set it to a number of gigabytes.")
