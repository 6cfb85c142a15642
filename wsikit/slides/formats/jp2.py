"""JPEG 2000 slides, through TIAToolbox."""

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.errors import missing_extra
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import check_samples
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.layout import contents
from wsikit.slides.reader import Level, Reader

_CHUNK_PX = 1024


class Jp2Reader(Reader):
    """Reads a `.jp2` file through the decoder that TIAToolbox opens for it."""

    format = "jp2"

    def __init__(self, path: Path) -> None:
        if damage.closing_zeros(path) > damage.MOST_CLOSING_ZEROS:
            raise damage.ends_in_zeros(path)
        self._file = _open(path)
        self._lock = threading.Lock()
        info = self._file.info
        image = self._file.glymur_jp2
        width, height = info.slide_dimensions
        limits.check_size(path, (width, height))
        dtype = np.dtype(image.dtype)
        check_samples(path, dtype)
        self.colour, order = contents.arrange_channels(image.shape[2] if image.ndim == 3 else 1)
        if info.mpp is not None:
            self.mpp = resolution.from_length(*info.mpp)
        self.from_scanner = info.vendor is not None
        # Every JP2 has wavelet levels, so they are smaller decodes and not a stored pyramid.
        self.levels = []
        for shrink in map(int, info.level_downsamples):
            size = math.ceil(width / shrink), math.ceil(height / shrink)
            self.levels.append(Level(0, size, (_CHUNK_PX, _CHUNK_PX), (shrink, shrink), shrink))
        has_alpha = len(order) == 4 and contents.fourth_is_opacity(self, dtype)
        self.measure_depth(dtype, alpha=has_alpha)

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        span = _CHUNK_PX * level.shrink
        width, height = self.levels[0].size
        rows = slice(row * span, min((row + 1) * span, height), level.shrink)
        cols = slice(col * span, min((col + 1) * span, width), level.shrink)
        with self._lock:
            samples = self._file.glymur_jp2[rows, cols]
        return np.atleast_3d(samples)

    def close(self) -> None:
        pass


def _open(path: Path) -> Any:
    try:
        from tiatoolbox.wsicore.wsireader import JP2WSIReader
    except ImportError as error:
        raise missing_extra("tiatoolbox", f"Reading {path}") from error

    class Unguessing(JP2WSIReader):
        @staticmethod
        def _estimate_mpp_objective_power(objective_power: Any, mpp: Any) -> tuple[Any, Any]:
            """Guess nothing. The µm/px that an objective suggests may be wrong twofold."""
            return objective_power, mpp

    return Unguessing(path)
