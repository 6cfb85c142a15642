"""Decode one chunk of one TIFF page."""

import os
import threading
from pathlib import Path
from typing import cast

import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFrame, TiffPage

from wsikit.errors import WsikitError

# Aperio stores RGB with no marker to say so. This Adobe APP14 segment is that marker.
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_START_OF_IMAGE = b"\xff\xd8"
_RAW_CHUNK_PX = 4096, 128


class SharedFile:
    """A file that many threads read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        if os.name != "nt":
            return os.pread(self._file.fileno(), length, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def close(self) -> None:
        self._file.close()


class Plane:
    """A page's interleaved samples, or one of its separately stored ones, decoded by tifffile."""

    shrinks: tuple[int, ...] = (1,)

    def __init__(self, file: SharedFile, page: TiffPage | TiffFrame, sample: int) -> None:
        self._file = file
        self._key = key = cast(TiffPage, page.keyframe)
        self.samples = key.shaped[-1]
        self._tables = page.jpegtables
        self._offsets, self._lengths = page.dataoffsets, page.databytecounts
        self.size = width, height = key.imagewidth, key.imagelength
        self.chunk = (key.tilewidth, key.tilelength) if key.is_tiled else (width, key.rowsperstrip)
        self._across = -(-width // self.chunk[0])
        count = self._across * -(-height // self.chunk[1])
        self._first = sample * count
        ends = np.add(self._offsets, self._lengths)
        if len(ends) < self._first + count or ends.max() > file.size:
            raise WsikitError(f"{file.path} is cut short: pixels are missing. Copy it again.")

    def read(self, col: int, row: int, shrink: int) -> np.ndarray | None:
        """(H, W, samples), or None for a chunk of no bytes, which means background."""
        index = self._first + row * self._across + col
        if not self._lengths[index]:
            return None
        data = self._file.read(self._offsets[index], self._lengths[index])
        return self._decode(data, index, shrink)

    def _decode(self, data: bytes, index: int, shrink: int) -> np.ndarray:
        if self._key.compression == COMPRESSION.JPEG and b"\xff\xd9" not in data[-16:]:
            raise ValueError("imagecodecs would finish this truncated JPEG in grey")
        return np.asarray(self._key.decode(data, index, jpegtables=self._tables)[0])[0]


class JpegPlane(Plane):
    """Colour JPEG, straight to libjpeg-turbo, which can skip most of the work of a small decode."""

    def __init__(self, file: SharedFile, page: TiffPage | TiffFrame, sample: int) -> None:
        super().__init__(file, page, sample)
        marker = _ADOBE_RGB if self._key.photometric == PHOTOMETRIC.RGB else b""
        self._header = _START_OF_IMAGE + marker + (self._tables or b"")[2:-2]
        if self.chunk[0] % 8 == self.chunk[1] % 8 == 0:
            self.shrinks = 1, 2, 4, 8

    def _decode(self, data: bytes, index: int, shrink: int) -> np.ndarray:
        # The width alone sets the scale, as a last strip is short.
        width, height = self.chunk[0] // shrink, self.chunk[1] // shrink
        # A JPEG that claims to be larger than its tile does not fit, and is never decoded.
        room = np.empty((height, width, 3), np.uint8)
        stream = self._header + data[2:]
        return simplejpeg.decode_jpeg(stream, min_width=width, buffer=room, strict=True)


class RawStripPlane(Plane):
    """Uncompressed strips, read in pieces, since one strip may be the whole slide."""

    def __init__(self, file: SharedFile, page: TiffPage | TiffFrame, sample: int) -> None:
        super().__init__(file, page, sample)
        self.chunk = min(self.size[0], _RAW_CHUNK_PX[0]), _RAW_CHUNK_PX[1]
        self._dtype = np.dtype(self._key.dtype).newbyteorder(page.parent.byteorder)

    def read(self, col: int, row: int, shrink: int) -> np.ndarray:
        x, y = col * self.chunk[0], row * self.chunk[1]
        width, height = min(self.chunk[0], self.size[0] - x), min(self.chunk[1], self.size[1] - y)
        pixel_bytes = self.samples * self._dtype.itemsize
        lines = []
        for line in range(y, y + height):
            strip, within = divmod(line, self._key.rowsperstrip)
            offset = self._offsets[self._first + strip] + (within * self.size[0] + x) * pixel_bytes
            lines.append(self._file.read(offset, width * pixel_bytes))
        return np.frombuffer(b"".join(lines), self._dtype).reshape(height, width, self.samples)


def planes_of(file: SharedFile, page: TiffPage | TiffFrame) -> list[Plane]:
    key = cast(TiffPage, page.keyframe)
    kind = Plane
    if key.compression == COMPRESSION.JPEG and key.shaped[-1] == 3 and key.bitspersample == 8:
        kind = JpegPlane
    elif key.compression == COMPRESSION.NONE and not key.is_tiled and key.bitspersample in (8, 16):
        kind = RawStripPlane
    return [kind(file, page, sample) for sample in range(key.shaped[0])]
