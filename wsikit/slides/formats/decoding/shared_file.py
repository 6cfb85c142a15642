"""A local or remote file that many threads read pieces of at once."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from wsikit.slides.formats.decoding import damage
from wsikit.slides.remote.paths import RemotePath
from wsikit.slides.remote.ranges import RemoteFile


class SharedFile:
    """A file that many threads read at once. `filled` is its size less any closing zeros."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        self.filled = damage.filled_length(path)
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        if os.name != "nt":
            return os.pread(self._file.fileno(), length, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Take a hint that these (offset, length) are read next. A local file needs none."""

    def close(self) -> None:
        self._file.close()


class _RemoteSharedFile(RemoteFile, SharedFile):
    def __init__(self, path: RemotePath) -> None:
        RemoteFile.__init__(self, path, path.url, path.stat())
        self.size = self.status.st_size
        self.filled = damage.filled_length(path)


def shared_file(path: Path) -> SharedFile:
    """Open a local or a remote file for many threads to read."""
    return _RemoteSharedFile(path) if isinstance(path, RemotePath) else SharedFile(path)
