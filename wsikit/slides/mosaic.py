"""Assemble rectangles of one level from its chunks, decoding each chunk once."""

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from wsikit.errors import StorageError
from wsikit.slides.colours.depth import WHITE
from wsikit.slides.reader import Level, Reader

Rect = tuple[int, int, int, int]
"""Left, top, right and bottom, in a level's whole pixels."""


class ChunkCache:
    """The chunks that were decoded last, since the next blocks share those on their edges."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._lock = threading.Lock()
        self._chunks: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self.get = self._chunks.get

    def keep(self, key: Hashable, chunk: np.ndarray) -> None:
        """Add a chunk, and drop the oldest ones until the rest fit."""
        with self._lock:
            if key not in self._chunks:
                self._chunks[key] = chunk
                self._room -= _held_bytes(chunk)
            while self._room < 0:
                _, oldest = self._chunks.popitem(last=False)
                self._room += _held_bytes(oldest)


def assemble(
    reader: Reader, level: Level, rects: Sequence[Rect], cache: ChunkCache | None = None
) -> Iterator[tuple[int, np.ndarray, list[Rect]]]:
    """Yield each rectangle's index, its pixels and the parts of it that could not be decoded.

    Chunks are swept row by row and pasted into every rectangle that wants them, so memory holds
    one chunk and the unfinished rectangles, even when a chunk is a strip as wide as the slide.
    """
    width, height = level.size
    chunk_width, chunk_height = level.chunk
    wanted_in_row: defaultdict[int, list[tuple[int, range]]] = defaultdict(list)
    chunks_left = []
    for index, (left, top, right, bottom) in enumerate(rects):
        cols = _chunks_over(left, right, width, chunk_width)
        rows = _chunks_over(top, bottom, height, chunk_height)
        chunks_left.append(len(cols) * len(rows))
        if not chunks_left[index]:
            yield index, _blank(rects[index]), []
        for row in rows:
            wanted_in_row[row].append((index, cols))

    cache = cache or ChunkCache(0)
    # A weak reference, so that the cache keeps no file open.
    owner = weakref.ref(reader), level.index, level.shrink
    uncached = (cell for cell in _in_order(wanted_in_row) if cache.get((owner, *cell)) is None)
    reader.expect(level, uncached)
    unfinished: dict[int, tuple[np.ndarray, list[Rect]]] = {}
    for row in sorted(wanted_in_row):
        wanted_in_col = defaultdict(list)
        for index, cols in wanted_in_row.pop(row):
            for col in cols:
                wanted_in_col[col].append(index)
        y = row * chunk_height
        y_end = min(y + chunk_height, height)
        for col in sorted(wanted_in_col):
            x = col * chunk_width
            x_end = min(x + chunk_width, width)
            chunk = cache.get((owner, col, row))
            readable = True
            if chunk is None:
                chunk, readable = _decode(reader, level, col, row, (y_end - y, x_end - x))
                if chunk is not None:
                    cache.keep((owner, col, row), chunk)
            for index in wanted_in_col[col]:
                if index not in unfinished:
                    unfinished[index] = _blank(rects[index]), []
                pixels, damage = unfinished[index]
                left, top, right, bottom = rects[index]
                # The part of the level that both the chunk and the rectangle cover.
                x0 = max(left, x)
                y0 = max(top, y)
                x1 = min(right, x_end)
                y1 = min(bottom, y_end)
                if chunk is not None:
                    part = chunk[y0 - y : y1 - y, x0 - x : x1 - x]
                    pixels[y0 - top : y1 - top, x0 - left : x1 - left] = part
                elif not readable:
                    damage.append((x0, y0, x1, y1))
                chunks_left[index] -= 1
                if not chunks_left[index]:
                    yield index, *unfinished.pop(index)


def _in_order(wanted_in_row: dict[int, list[tuple[int, range]]]) -> Iterator[tuple[int, int]]:
    """Yield the (col, row) of each wanted chunk, in the order in which they are read."""
    for row, wanted in sorted(wanted_in_row.items()):
        for col in sorted({col for _, cols in wanted for col in cols}):
            yield col, row


def _decode(
    reader: Reader, level: Level, col: int, row: int, shape: tuple[int, int]
) -> tuple[np.ndarray | None, bool]:
    """Return a chunk of at least `shape`, or None, and whether it was free of damage."""
    try:
        chunk = reader.read_chunk(level, col, row)
    except (MemoryError, StorageError):
        raise
    except Exception:  # Every codec has errors of its own.
        return None, False
    if chunk is not None and (chunk.shape[0] < shape[0] or chunk.shape[1] < shape[1]):
        return None, False
    return chunk, True


def _held_bytes(chunk: np.ndarray) -> int:
    """Return the memory that a chunk holds. A view keeps the whole of its image alive."""
    return max(chunk.nbytes, getattr(chunk.base, "nbytes", 0))


def _chunks_over(start: int, stop: int, size: int, chunk: int) -> range:
    """Return the chunks along one axis that the pixels from `start` up to `stop` lie in."""
    start = max(start, 0)
    stop = min(stop, size)
    return range(start // chunk, (stop - 1) // chunk + 1) if start < stop else range(0)


def _blank(rect: Rect) -> np.ndarray:
    left, top, right, bottom = rect
    return np.full((bottom - top, right - left, 3), WHITE, np.uint8)
