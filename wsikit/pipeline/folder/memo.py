"""Keep what was worked out for each input, so that a folder's tables are quick to write again."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsikit.files.atomic import replacing


class Memo:
    """JSON values by key, in one file. A file that is lost, or of another `basis`, is empty.

    A key must change whenever its value would, and `basis` whenever all of them would.
    """

    def __init__(self, path: Path, basis: str) -> None:
        self._path = path
        self._basis = basis
        self._stored: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError), path.open(encoding="utf-8") as file:
            if json.loads(file.readline()) == basis:
                self._stored = dict(map(json.loads, file))

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the value that is kept under a key, or else compute it."""
        if key not in self._used:
            self._used[key] = self._stored[key] if key in self._stored else compute()
        return self._used[key]

    def save(self) -> None:
        """Keep the values that were asked for. The caller holds the folder's lock.

        New values are added to the file. It is written anew only if some are no longer wanted.
        """
        added = [key for key in self._used if key not in self._stored]
        if self._stored and len(self._used) - len(added) == len(self._stored):
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(map(self._line, added))
        else:
            with replacing(self._path) as draft, draft.open("w", encoding="utf-8") as file:
                file.write(json.dumps(self._basis) + "\n")
                file.writelines(map(self._line, self._used))
        self._stored = dict(self._used)

    def _line(self, key: str) -> str:
        return json.dumps([key, self._used[key]]) + "\n"
