"""Keep a large image that only decodes whole in a temporary file, and not in memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides.reader import Level, Reader

MOST_HELD_PIXELS = 25_000_000
_BAND_PX = 64

_decoding = threading.Lock()
_open_images: "weakref.WeakValueDictionary[object, SpilledReader]" = weakref.WeakValueDictionary()


def spilled(path: Path, open_image: Callable[[], Reader]) -> Reader:
    """Return a reader of the image's pixels from a temporary file.

    A process decodes one such image at a time, and all who open one file share its pixels.
    """
    status = path.stat()
    key = path.absolute(), status.st_size, status.st_mtime_ns
    with _decoding:
        reader = _open_images.get(key)
        if reader is None:
            with closing(open_image()) as image:
                reader = SpilledReader(path, image)
            _open_images[key] = reader
    return reader


class SpilledReader(Reader):
    """Serves an image whose chunks are as wide as itself from a file of 8-bit RGB rows."""

    def __init__(self, path: Path, image: Reader) -> None:
        self.describe_as(image)
        self._profile = image.icc_profile()
        self._lock = threading.Lock()
        # It has no name, so it goes when the last user of this reader does, or with the process.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        stored = image.levels[0]
        width, height = stored.size
        self.levels = [Level(0, stored.size, (width, _BAND_PX))]
        for row, top in enumerate(range(0, height, stored.chunk[1])):
            self._write(path, image, row, min(stored.chunk[1], height - top))

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        width = level.size[0]
        band_bytes = _BAND_PX * width * 3
        with self._lock:
            self._file.seek(row * band_bytes)
            band = self._file.read(band_bytes)
        return np.frombuffer(band, np.uint8).reshape(-1, width, 3)

    def icc_profile(self) -> bytes | None:
        return self._profile

    def close(self) -> None:
        """Leave the file to whoever else has the image open."""

    def _write(self, path: Path, image: Reader, row: int, height: int) -> None:
        """Decode one chunk of `height` rows, and add it to the file."""
        samples = image.read_samples(image.levels[0], 0, row)
        if samples is None or len(samples) < height:
            raise WsikitError(f"{path} lacks some of its rows of pixels. Copy it again.")
        samples = samples[:height, : image.levels[0].size[0]]
        try:
            for top in range(0, height, _BAND_PX):
                self._file.write(image.depth.to_rgb(samples[top : top + _BAND_PX]).tobytes())
            self._file.flush()
        except OSError as error:
            raise WsikitError(
                f"{path} is decoded into {tempfile.gettempdir()}, which failed: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from error
