"""Where wsikit keeps what it can compute again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir(kind: str) -> Path:
    """The folder for one kind of cached file, under `WSIKIT_CACHE` or the user's cache folder."""
    folder = Path(os.environ.get("WSIKIT_CACHE") or user_cache_path("wsikit")) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder
