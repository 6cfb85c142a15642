"""Where wsikit keeps what it can compute again, and the user's own work, which it cannot."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def cache_root() -> Path:
    return Path(os.environ.get("WSIKIT_CACHE") or user_cache_path("wsikit"))


def cache_dir(kind: str) -> Path:
    """Return the folder for one kind of cached file, in `WSIKIT_CACHE` or the user's cache."""
    folder = cache_root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def home_dir(kind: str) -> Path:
    """Return a folder that is never pruned, under `WSIKIT_HOME` or the user's data folder.

    Reading must work for a user who can write nowhere, so it is made only when it is written to.
    """
    return Path(os.environ.get("WSIKIT_HOME") or user_data_path("wsikit", appauthor=False)) / kind


def prune(folder: Path, pattern: str, keep_bytes: int) -> None:
    for file in stalest(folder, pattern, keep_bytes):
        file.unlink(missing_ok=True)


def stalest(folder: Path, pattern: str, keep_bytes: int) -> Iterator[Path]:
    """Yield the files or folders touched longest ago, until the rest fit. The newest stays."""
    found = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):  # Another run prunes too.
            files = filter(Path.is_file, (path, *path.rglob("*")))
            size = sum(file.stat().st_size for file in files)
            found.append((path.stat().st_mtime_ns, size, path))
    excess = sum(size for _, size, _ in found) - keep_bytes
    for _, size, path in sorted(found)[:-1]:
        if excess > 0:
            yield path
            excess -= size


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file's content, by which the cache and cards name it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
