"""Decode one chunk of one TIFF page."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFrame, TiffPage

from wsikit.slides.formats import damage
from wsikit.slides.formats.jpeg import Jpeg, looks_like_ycbcr, parse_jpeg
from wsikit.slides.remote.paths import RemotePath
from wsikit.slides.remote.ranges import RemoteFile

JPEG_COMPRESSIONS = COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG
_RAW_CHUNK_PX = 4096, 128
_TILES_FOR_COLOUR = 4


class SharedFile:
    """A file that many threads read at once."""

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
        """A hint that these (offset, length) are read next. A local file needs none."""

    def close(self) -> None:
        self._file.close()


class _RemoteSharedFile(RemoteFile, SharedFile):
    def __init__(self, path: RemotePath) -> None:
        RemoteFile.__init__(self, path)
        self.size, self.filled = self.status.st_size, damage.filled_length(path)


def shared_file(path: Path) -> SharedFile:
    return _RemoteSharedFile(path) if isinstance(path, RemotePath) else SharedFile(path)


class Plane:
    """A page's interleaved samples, or one of its separately stored ones, decoded by tifffile."""

    shrinks: tuple[int, ...] = (1,)

    def __init__(self, file: SharedFile, page: TiffPage | TiffFrame, sample: int) -> None:
        self._file = file
        self._key = key = cast(TiffPage, page.keyframe)
        self.is_raw = key.compression == COMPRESSION.NONE
        self.samples = key.shaped[-1]
        self._tables = page.jpegtables
        self.size = width, height = key.imagewidth, key.imagelength
        self.chunk = (key.tilewidth, key.tilelength) if key.is_tiled else (width, key.rowsperstrip)
        self._stored_chunk = self.chunk
        grid = -(-height // self.chunk[1]), -(-width // self.chunk[0])
        self._first, count = sample * grid[0] * grid[1], grid[0] * grid[1]
        offsets, lengths = (
            np.array(table[self._first : self._first + count], np.int64)
            for table in (page.dataoffsets, page.databytecounts)
        )
        if min(len(offsets), len(lengths)) < count or (offsets + lengths).max() > file.size:
            raise damage.cut_short(file.path)
        self._offsets, self.lengths = offsets.reshape(grid), lengths.reshape(grid)
        # A sparse file lacks a tile in both tables. One that lost its end lacks it in one of them.
        self.lost_tables = bool(((offsets == 0) & (lengths > 0)).any()) or (
            _table_is_in_tail(file, page) and bool(((offsets > 0) & (lengths == 0)).any())
        )

    def read(self, col: int, row: int, shrink: int = 1) -> np.ndarray | None:
        """(H, W, samples), or None for a chunk of no bytes, which means background."""
        return (
            self._decode(self._bytes(col, row), col, row, shrink)
            if self.lengths[row, col]
            else None
        )

    def ranges(self, col: int, row: int) -> list[tuple[int, int]]:
        """The (offset, length) of each piece of the file that `read` takes for this chunk."""
        return [(int(self._offsets[row, col]), int(self.lengths[row, col]))]

    def reaches_zeros(self, col: int, row: int) -> bool:
        """Whether a raw chunk lies partly in the zeros at the end of the file."""
        return self.is_raw and self._offsets[row, col] + self.lengths[row, col] > self._file.filled

    def require_whole(self, *, may_be_blank: bool = False) -> None:
        """For full resolution, whose loss no other level makes good."""
        file, stored = self._file, self.lengths > 0
        if self.lost_tables or not stored.any():
            raise damage.cut_short(file.path)
        if may_be_blank and self._offsets.min() >= file.filled:
            return
        end = (self._offsets + self.lengths).max()
        if self.is_raw and end > file.filled + damage.MOST_CLOSING_ZEROS and self._is_torn(end):
            raise damage.ends_in_zeros(file.path)

    def _is_torn(self, end: int) -> bool:
        file, (across, down), height = self._file, self._stored_chunk, self.size[1]
        before = np.where(self._offsets < file.filled, self._offsets, 0)
        if not before.any():
            return True
        if self._ends_with_a_black_tile(end):
            return False
        row = int(before.argmax()) // before.shape[1]
        row_bytes = -(-across * self.samples * self._key.bitspersample // 8)
        last_row = row * down + min((file.filled - 1 - before.max()) // row_bytes, down - 1)
        # Whatever followed the pixels has gone too.
        if file.size > end + 2**12 and last_row < height - 1:
            return True
        top = row * down if self._key.is_tiled else None
        return damage.is_torn(self.read, self.size, self.chunk, min(last_row, height - 1), top)

    def _ends_with_a_black_tile(self, end: int) -> bool:
        """Return whether the closing zeros are exactly the last tile. No copy stops just there."""
        is_last_tile = self._file.filled == self._offsets.max() and self._file.size == end
        return bool(self._key.is_tiled and is_last_tile)

    def _bytes(self, col: int, row: int) -> bytes:
        return self._file.read(int(self._offsets[row, col]), int(self.lengths[row, col]))

    def _decode(self, data: bytes, col: int, row: int, shrink: int) -> np.ndarray:
        key = self._key
        if key.compression in (*TIFF.IMAGE_COMPRESSIONS, COMPRESSION.LERC):
            shape = self.chunk[1], self.chunk[0], self.samples
            decode, itemsize = TIFF.DECOMPRESSORS[key.compression], np.dtype(key.dtype).itemsize
            if key.compression not in (*JPEG_COMPRESSIONS, COMPRESSION.OJPEG):
                zeros = self._offsets[row, col] + len(data) - self._file.filled
                if zeros > damage.most_closing_zeros(self.chunk):
                    raise ValueError("the tile ends in zeros")
                pixels = damage.decode_within(decode, data, shape, itemsize)
                # WebP leaves out an alpha that is opaque.
                spare = (0, 0), (0, 0), (0, self.samples - pixels.shape[2])
                return np.pad(pixels, spare, constant_values=255) if spare[2][1] else pixels
            jpeg = parse_jpeg(data, self._tables)
            if max(np.subtract(jpeg.size, self.chunk)) > 0 or b"\xff\xd9" not in data[-16:]:
                raise ValueError("the JPEG is larger than its tile, or cut short")
        elif key.compression in (COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ZSTD):
            damage.require_end(data)
        index = self._first + row * self.lengths.shape[1] + col
        return np.asarray(key.decode(data, index, jpegtables=self._tables)[0])[0]


class JpegPlane(Plane):
    """JPEG, straight to libjpeg-turbo, which can skip most of the work of a small decode."""

    def __init__(self, file: SharedFile, page: TiffPage | TiffFrame, sample: int) -> None:
        super().__init__(file, page, sample)
        if self.chunk[0] % 8 == self.chunk[1] % 8 == 0 and self._key.bitspersample == 8:
            self.shrinks = 1, 2, 4, 8

    def _decode(self, data: bytes, col: int, row: int, shrink: int) -> np.ndarray:
        jpeg = self._parse(data)
        # Aperio stores RGB with no marker to say so, and other writers set the tag wrongly.
        signs = {self._key.photometric != PHOTOMETRIC.RGB, *jpeg.signs_of_ycbcr}
        return jpeg.decode(signs.pop() if len(signs) == 1 else self._holds_ycbcr, shrink)

    def _parse(self, data: bytes) -> Jpeg:
        jpeg = parse_jpeg(data, self._tables)
        # Some writers round a strip up to whole blocks.
        if max(np.subtract(jpeg.size, self.chunk)) > 16 or jpeg.components != self.samples:
            raise ValueError("the JPEG does not fit its tile")
        return jpeg

    @cached_property
    def _holds_ycbcr(self) -> bool:
        found = []
        for col, row in busiest_chunks(self):
            with suppress(ValueError):
                found.append(
                    self._parse(self._bytes(col, row)).decode(False).reshape(-1, self.samples)
                )
        return self.samples == 3 and looks_like_ycbcr(np.concatenate(found))


class RawStripPlane(Plane):
    """Uncompressed strips, read in pieces, since one strip may be the whole slide."""

    def __init__(self, file: SharedFile, page: TiffPage | TiffFrame, sample: int) -> None:
        super().__init__(file, page, sample)
        self.chunk = min(self.size[0], _RAW_CHUNK_PX[0]), _RAW_CHUNK_PX[1]
        self._dtype = np.dtype(self._key.dtype).newbyteorder(page.parent.byteorder)

    def read(self, col: int, row: int, shrink: int = 1) -> np.ndarray:
        lines = [self._file.read(*each) for each in self.ranges(col, row)]
        samples = np.frombuffer(b"".join(lines), self._dtype)
        width = min(self.chunk[0], self.size[0] - col * self.chunk[0])
        return samples.reshape(len(lines), width, self.samples).astype(self._key.dtype, copy=False)

    def ranges(self, col: int, row: int) -> list[tuple[int, int]]:
        x, y = col * self.chunk[0], row * self.chunk[1]
        width, height = min(self.chunk[0], self.size[0] - x), min(self.chunk[1], self.size[1] - y)
        pixel_bytes = self.samples * self._dtype.itemsize
        found = []
        for line in range(y, y + height):
            strip, within = divmod(line, self._key.rowsperstrip)
            offset = int(self._offsets[strip, 0]) + (within * self.size[0] + x) * pixel_bytes
            found.append((offset, width * pixel_bytes))
        return found

    def reaches_zeros(self, col: int, row: int) -> bool:
        last_line = min((row + 1) * self.chunk[1], self.size[1]) - 1
        return super().reaches_zeros(0, last_line // self._key.rowsperstrip)


def planes_of(file: SharedFile, page: TiffPage | TiffFrame) -> list[Plane]:
    key = cast(TiffPage, page.keyframe)
    kind = Plane
    whole_bytes = key.bitspersample == 8 * np.dtype(key.dtype).itemsize and key.predictor == 1
    if key.compression in JPEG_COMPRESSIONS and key.shaped[-1] in (1, 3) and key.bitspersample == 8:
        kind = JpegPlane
    elif key.compression == COMPRESSION.NONE and not key.is_tiled and whole_bytes:
        kind = RawStripPlane
    return [kind(file, page, sample) for sample in range(key.shaped[0])]


def busiest_chunks(plane: Plane) -> list[tuple[int, int]]:
    """The column and row of the few chunks that compress worst, and so hold tissue."""
    order = np.argsort(-plane.lengths, axis=None, kind="stable")[:_TILES_FOR_COLOUR]
    return [(col, row) for row, col in (divmod(int(it), plane.lengths.shape[1]) for it in order)]


def _table_is_in_tail(file: SharedFile, page: TiffPage | TiffFrame) -> bool:
    tags = cast(TiffPage, page.keyframe).tags
    table = tags.get("TileByteCounts") or tags.get("StripByteCounts")
    return table is not None and table.valueoffset + table.valuebytecount > file.filled
