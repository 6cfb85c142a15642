"""Hidden folders in which stores are built, so that a result is whole or absent."""

import errno
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.slides.discovery import is_result

_SUFFIX = ".wsikit-draft"
_PARTS = "model", "tiles", "heatmap", "thumbnail", "tissue", "artefacts", "explanation"


class Draft:
    """A folder beside `target`. Its lock tells other runs that its writer is still alive."""

    def __init__(self, target: Path) -> None:
        _check_replaceable(target)
        self._target = target
        self.folder = target.with_name(f".{uuid.uuid4().hex}{_SUFFIX}")
        self.store = self.folder / "new"
        target.parent.mkdir(parents=True, exist_ok=True)
        self._lock = _lock_of(self.folder)
        self._lock.acquire()
        self.store.mkdir(parents=True)

    def publish(self) -> None:
        """Rename the store to the target. An earlier result gives way only now."""
        while True:
            _check_replaceable(self._target)
            with suppress(FileNotFoundError):
                self._target.rename(self.folder / uuid.uuid4().hex)
            try:
                self.store.rename(self._target)
            except OSError as error:
                # Another run has just published the same slide.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            else:
                return

    def discard(self) -> None:
        _remove(self.folder, self._lock)


def sweep_drafts(folder: Path) -> None:
    """Delete what killed runs left directly in `folder`. Running writers keep their drafts."""
    for draft in folder.glob(f".*{_SUFFIX}"):
        lock = _lock_of(draft)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            _remove(draft, lock)


def measure_store(store: Path) -> dict[str, int]:
    """Return how much a store holds below its header. A copy that holds less has lost something."""
    files = 0
    chunk_bytes = 0
    for part in _PARTS:
        for folder, _, names in os.walk(store / part):
            chunks = [name for name in names if name.startswith("c.")]
            files += len(chunks) + names.count("zarr.json")
            chunk_bytes += sum(Path(folder, name).stat().st_size for name in chunks)
    return {"stored_files": files, "stored_bytes": chunk_bytes}


def _check_replaceable(target: Path) -> None:
    # Look twice, because a result is gone for an instant while another run replaces it.
    if all(target.exists() and not is_result(target) for _ in range(2)):
        raise WsikitError(
            f"{target} exists and is not a wsikit result, so it is kept. Move it, or change "
            f"{Option('out')}."
        )


def _lock_of(folder: Path) -> FileLock:
    return FileLock(f"{folder}.lock", thread_local=False)


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)
