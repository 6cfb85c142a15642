"""Where wsikit keeps what it can compute again, and the user's own work, which it cannot."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def cache_root() -> Path:
    return Path(os.environ.get("WSIKIT_CACHE") or user_cache_path("wsikit"))


def cache_dir(kind: str) -> Path:
    """The folder for one kind of cached file, under `WSIKIT_CACHE` or the user's cache folder."""
    folder = cache_root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def home_dir(kind: str) -> Path:
    """A folder that is never pruned, under `WSIKIT_HOME` or the user's data folder.

    Reading must work for a user who can write nowhere, so it is made only when it is written to.
    """
    return Path(os.environ.get("WSIKIT_HOME") or user_data_path("wsikit", appauthor=False)) / kind


def prune(folder: Path, pattern: str, keep_bytes: int) -> None:
    """Delete the files that were touched longest ago, until the rest fit. The newest stays."""
    files = []
    for file in folder.glob(pattern):
        with suppress(FileNotFoundError):  # Another run prunes too.
            status = file.stat()
            files.append((status.st_mtime_ns, status.st_size, file))
    excess = sum(size for _, size, _ in files) - keep_bytes
    for _, size, file in sorted(files)[:-1]:
        if excess > 0:
            file.unlink(missing_ok=True)
            excess -= size
