"""Read a remote file by ranges, merged where they are near and fetched side by side."""

import io
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from wsikit.errors import StorageError
from wsikit.slides.remote import transfers

if TYPE_CHECKING:
    from wsikit.slides.remote.paths import RemotePath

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
_SAMPLES = 32
_SAMPLE_BYTES = 16_384


@dataclass(eq=False)
class _Batch:
    keys: list[Any]
    size: int = 0
    taken: int = 0
    following: "_Batch | None" = None
    answers: dict[Any, Callable[[], Any]] = field(default_factory=dict)


class ReadAhead(Generic[Key, Value]):
    """Keeps one batch of fetches ahead of each reader.

    `start` begins to fetch a batch of keys, and gives for each a function that waits for it.
    """

    def __init__(self, start: Callable[[list[Key]], dict[Key, Callable[[], Value]]]) -> None:
        self._start, self._lock = start, threading.Lock()
        self._expected: dict[Key, list[_Batch]] = {}
        self._unread: list[_Batch] = []

    def expect(self, keys: Iterable[Key], size_of: Callable[[Key], int]) -> None:
        batches = [_Batch([])]
        for key in keys:
            if batches[-1].size > BATCH_BYTES:
                batches.append(following := _Batch([]))
                batches[-2].following = following
            batches[-1].keys.append(key)
            batches[-1].size += size_of(key)
        with self._lock:
            for batch in batches:
                for key in batch.keys:
                    self._expected.setdefault(key, []).append(batch)

    def get(self, key: Key) -> Value:
        with self._lock:
            batch = self._expected.get(key, [_Batch([key])])[0]
            for each in (batch, batch.following):
                if each and not each.answers:
                    each.answers = self._start(each.keys)
                    self._unread.append(each)
            self._take(key, batch)
            self._unread = [it for it in self._unread if it.taken < len(it.keys)]
            # A reader may pass over what it expected, as when another has decoded it meanwhile.
            while sum(it.size for it in self._unread[:-2]) > _MOST_UNREAD_BYTES:
                for unread in (oldest := self._unread.pop(0)).keys:
                    self._take(unread, oldest)
        try:
            return batch.answers[key]()
        except StorageError:
            with self._lock:  # A later read must not meet this failure again.
                self._expected, self._unread = {}, []
            raise

    def _take(self, key: Key, batch: _Batch) -> None:
        batch.taken += 1
        if batch in (waiting := self._expected.get(key, [])):
            waiting.remove(batch)
            if not waiting:
                del self._expected[key]


class RemoteFile:
    """A remote file that many threads read at once."""

    def __init__(self, path: "RemotePath") -> None:
        self.path: Path = path
        self._url, self.status = path.url, path.stat()
        self._ahead: ReadAhead[Range, bytes] = ReadAhead(self._start)

    def expect(self, ranges: Iterable[Range]) -> None:
        self._ahead.expect((it for it in ranges if it[1]), lambda it: it[1])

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
        try:
            return transfers.read(self._url, (start, min(stop, self.status.st_size)))
        except FileNotFoundError:
            raise self._changed() from None

    def require_unchanged(self) -> None:
        """An open local file stays as it was. A remote one can be replaced between two ranges."""
        try:
            now = transfers.status(self._url)
            is_same = now.st_size == self.status.st_size
            if is_same and self.status.version not in ("", now.version):
                # A version that differs in every answer says nothing of the file.
                is_same = transfers.status(self._url).version != now.version
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise self._changed()

    def _changed(self) -> StorageError:
        return StorageError(f"{self.path} was changed or removed while it was read. Run it again.")

    def _start(self, ranges: list[Range]) -> dict[Range, Callable[[], bytes]]:
        pool, failed = transfers.threads(), threading.Event()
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
        for start, stop, members in merged(ranges):
            whole = pool.submit(fetch, start, stop)
            answers |= {it: partial(cut, whole, it[0] - start, it[1]) for it in members}
        return answers


def sampled_ranges(size: int) -> list[Range]:
    """Return ranges that are spread evenly over a file, or one for all of a small file."""
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return [(0, size)]
    last = size - _SAMPLE_BYTES
    return [(last * number // (_SAMPLES - 1), _SAMPLE_BYTES) for number in range(_SAMPLES)]


def merged(ranges: Iterable[Range]) -> Iterator[tuple[int, int, list[Range]]]:
    """The start and stop of each request, and the ranges that it serves."""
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
    """For parsers of headers. They pass over what they cannot read, so leaving it raises that."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at, self.name = file, 0, file.path.name
        self._fault: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.status.st_size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        start, end, step = self._at, self._file.status.st_size, _HEADER_BLOCK_BYTES
        stop = end if size is None or size < 0 else min(start + size, end)
        if self._fault:
            raise self._fault
        try:
            if stop - start > 2 * step:
                data = self._file.fetch(start, stop)
            else:
                firsts = range(start - start % step, stop, step)
                data = b"".join(_block(self._file.path, self._file.status, it) for it in firsts)
                data = data[start % step :][: max(stop - start, 0)]
        except StorageError as error:
            self._fault = error
            raise
        self._at += len(data)
        return data

    def __exit__(self, *_: object) -> None:
        if self._fault:
            raise self._fault


@lru_cache(256)
def _block(path: "RemotePath", status: transfers.Status, start: int) -> bytes:
    """A slide is opened to plan it and again to read it, and its header is fetched once."""
    return RemoteFile(path).fetch(start, start + _HEADER_BLOCK_BYTES)
