"""Read a remote file by ranges, merged where they are near and fetched side by side."""

import io
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from wsikit.errors import StorageError
from wsikit.slides.remote import transfers
from wsikit.slides.remote.transfers import RemoteStatus

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Range = tuple[int, int]
"""An offset and a length."""

BATCH_BYTES = 2**24
"""A reader holds the batch that it reads, and the next."""
_MOST_UNREAD_BYTES = 2**27
_LARGEST_GAP_BYTES = 2**13
_LARGEST_REQUEST_BYTES = 2**21
_HEADER_BLOCK_BYTES = 2**15
_KEPT_HEADER_BLOCKS = 256
_SAMPLES = 32
_SAMPLE_BYTES = 16_384


@dataclass(eq=False)
class _Batch:
    """Keys that are fetched together."""

    keys: list[Any]
    size: int = 0
    taken: int = 0
    following: "_Batch | None" = None
    answers: dict[Any, Callable[[], Any]] = field(default_factory=dict)
    """For each key, a function that waits for its value. Empty until the batch is started."""


class ReadAhead(Generic[Key, Value]):
    """Keeps one batch of fetches ahead of each reader.

    `start` begins to fetch a batch of keys, and gives for each a function that waits for it.
    """

    def __init__(self, start: Callable[[list[Key]], dict[Key, Callable[[], Value]]]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._expected: dict[Key, list[_Batch]] = {}
        self._unread: list[_Batch] = []

    def expect(self, keys: Iterable[Key], size_of: Callable[[Key], int]) -> None:
        """Note that these keys are wanted next, in this order. Nothing is fetched yet."""
        batches = [_Batch([])]
        for key in keys:
            if batches[-1].size > BATCH_BYTES:
                following = _Batch([])
                batches[-1].following = following
                batches.append(following)
            batches[-1].keys.append(key)
            batches[-1].size += size_of(key)
        with self._lock:
            for batch in batches:
                for key in batch.keys:
                    self._expected.setdefault(key, []).append(batch)

    def get(self, key: Key) -> Value:
        """Wait for a key's value. This starts its batch, and the batch after that."""
        with self._lock:
            batch = self._expected[key][0] if key in self._expected else _Batch([key])
            for wanted in (batch, batch.following):
                if wanted and not wanted.answers:
                    wanted.answers = self._start(wanted.keys)
                    self._unread.append(wanted)
            self._take(key, batch)
            self._drop_old_batches()
        try:
            return batch.answers[key]()
        except StorageError:
            with self._lock:  # A later read must not meet this failure again.
                self._expected = {}
                self._unread = []
            raise

    def _take(self, key: Key, batch: _Batch) -> None:
        """Count a key of a batch as read, so that it is no longer expected from there."""
        batch.taken += 1
        waiting = self._expected.get(key, [])
        if batch in waiting:
            waiting.remove(batch)
            if not waiting:
                del self._expected[key]

    def _drop_old_batches(self) -> None:
        """Forget the batches that were read, and the oldest unread ones if they hold too much.

        A reader may pass over what it expected, as when another has decoded it meanwhile.
        """
        self._unread = [batch for batch in self._unread if batch.taken < len(batch.keys)]
        while sum(batch.size for batch in self._unread[:-2]) > _MOST_UNREAD_BYTES:
            oldest = self._unread.pop(0)
            for key in oldest.keys:
                self._take(key, oldest)


class RemoteFile:
    """A remote file that many threads read at once.

    `path` names it in messages, and `url` may hold credentials. `RemotePath.open_ranges` makes one.
    """

    def __init__(self, path: Path, url: str, status: RemoteStatus) -> None:
        self.path = path
        self.url = url
        self.status = status
        self._ahead: ReadAhead[Range, bytes] = ReadAhead(self._start)

    def expect(self, ranges: Iterable[Range]) -> None:
        """Note that these ranges are read next, so that they are fetched together."""
        not_empty = ((offset, length) for offset, length in ranges if length)
        self._ahead.expect(not_empty, size_of=lambda byte_range: byte_range[1])

    def read(self, offset: int, length: int) -> bytes:
        return self._ahead.get((offset, length))

    def sample(self) -> bytes:
        """Fetch the bytes that a large file is recognised by."""
        ranges = sampled_ranges(self.status.st_size)
        self.expect(ranges)
        return b"".join(self.read(offset, length) for offset, length in ranges)

    def close(self) -> None:
        pass

    def fetch(self, start: int, stop: int) -> bytes:
        """Fetch some bytes in one request of their own."""
        try:
            return transfers.read_bytes(self.url, (start, min(stop, self.status.st_size)))
        except FileNotFoundError:
            raise self._changed() from None

    def require_unchanged(self) -> None:
        """Raise if the file was replaced since it was opened, as can happen between two ranges."""
        try:
            now = transfers.status(self.url)
            is_same = now.st_size == self.status.st_size
            if is_same and self.status.version not in ("", now.version):
                # A version that differs in every answer says nothing of the file.
                is_same = transfers.status(self.url).version != now.version
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise self._changed()

    def _changed(self) -> StorageError:
        return StorageError(f"{self.path} was changed or removed while it was read. Run it again.")

    def _start(self, ranges: list[Range]) -> dict[Range, Callable[[], bytes]]:
        """Begin to fetch some ranges, and return a function for each that waits for it."""
        pool = transfers.threads()
        failed = threading.Event()
        unchanged = pool.submit(self.require_unchanged)

        def fetch(start: int, stop: int) -> bytes:
            if failed.is_set():  # Each would take all of its tries to fail as well.
                raise StorageError(f"{self.path} could not be fetched. Run it again.")
            return self.fetch(start, stop)

        def cut(whole: Future[bytes], start: int, length: int) -> bytes:
            try:
                unchanged.result()
                return whole.result()[start : start + length]
            except StorageError:
                failed.set()
                raise

        answers: dict[Range, Callable[[], bytes]] = {}
        for start, stop, members in merge_ranges(ranges):
            whole = pool.submit(fetch, start, stop)
            for offset, length in members:
                answers[offset, length] = partial(cut, whole, offset - start, length)
        return answers


def sampled_ranges(size: int) -> list[Range]:
    """Return ranges that are spread evenly over a file, or one for all of a small file."""
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return [(0, size)]
    last = size - _SAMPLE_BYTES
    return [(last * number // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES)]


def merge_ranges(ranges: Iterable[Range]) -> Iterator[tuple[int, int, list[Range]]]:
    """Yield the start and the stop of each request, and the ranges that it serves."""
    start = stop = 0
    members: list[Range] = []
    for offset, length in sorted(set(ranges)):
        is_far = offset > stop + _LARGEST_GAP_BYTES
        if members and (is_far or offset + length > start + _LARGEST_REQUEST_BYTES):
            yield start, stop, members
            members = []
        if not members:
            start = stop = offset
        stop = max(stop, offset + length)
        members.append((offset, length))
    if members:
        yield start, stop, members


class Stream(io.BufferedIOBase):
    """A remote file as a stream, for the parsers of headers.

    They pass over what they cannot read, so a failed request is raised again when it is closed
    by `with`.
    """

    def __init__(self, file: RemoteFile) -> None:
        self.name = file.path.name
        self._file = file
        self._position = 0
        self._fault: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.status.st_size
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        if self._fault:
            raise self._fault
        stop = self._file.status.st_size
        if size is not None and size >= 0:
            stop = min(self._position + size, stop)
        try:
            data = self._fetch(self._position, stop)
        except StorageError as error:
            self._fault = error
            raise
        self._position += len(data)
        return data

    def __exit__(self, *_: object) -> None:
        if self._fault:
            raise self._fault

    def _fetch(self, start: int, stop: int) -> bytes:
        """Return a long span from one request, and a short one from the cached blocks."""
        file = self._file
        if stop - start > 2 * _HEADER_BLOCK_BYTES:
            return file.fetch(start, stop)
        skipped = start % _HEADER_BLOCK_BYTES
        blocks = [
            _header_block(file.path, file.url, file.status, block_start)
            for block_start in range(start - skipped, stop, _HEADER_BLOCK_BYTES)
        ]
        return b"".join(blocks)[skipped : skipped + max(stop - start, 0)]


@lru_cache(_KEPT_HEADER_BLOCKS)
def _header_block(path: Path, url: str, status: RemoteStatus, start: int) -> bytes:
    """Fetch a block and keep it, since a slide is opened to plan it and again to read it."""
    return RemoteFile(path, url, status).fetch(start, start + _HEADER_BLOCK_BYTES)
