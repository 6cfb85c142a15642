"""Decode a tile that is a picture in its own right, within the size that was stated for it."""

import logging
import math
import struct
from collections.abc import Callable

import numpy as np

from wsikit.slides.formats.zero_tail import MOST_CLOSING_ZEROS

_JPEG_2000_START = b"\xff\x4f\xff\x51"

# With no handler, Python would print libpng's complaints about harmless chunks.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def require_end(data: bytes) -> None:
    """LZW, PackBits and JPEG 2000 take zeros for data, and decode them without complaint."""
    if data.endswith(bytes(MOST_CLOSING_ZEROS + 1)):
        raise ValueError("the compressed data ends in zeros")


def decode_within(
    decode: Callable[..., np.ndarray], data: bytes, shape: tuple[int, int, int], itemsize: int
) -> np.ndarray:
    """(H, W, C) from one of imagecodecs' functions, which refuses to outgrow its buffer."""
    if decode.__name__ in ("jpeg2k_decode", "htj2k_decode"):
        require_end(data)
        # OpenJPEG decodes into memory of its own first.
        at = data.index(_JPEG_2000_START) + 8
        right, bottom, left, top, *_, samples = struct.unpack_from(">8IH", data, at)
        if (right - left) * (bottom - top) * samples > math.prod(shape):
            raise ValueError("the tile is larger than was stated")
    return np.atleast_3d(decode(data, out=bytearray(math.prod(shape) * itemsize)))
