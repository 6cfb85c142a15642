"""Notice the damage that a decoder would pass: a tile that swells, or a file that ends in zeros.

Downloads and copies give a file its full length before they fill it. Zeros are damage in compressed
data, but in raw pixels they are also black, and only their shape tells a tear from a border.
"""

import json
import logging
import math
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
from defusedxml import DefusedXmlException

from wsikit.errors import WsikitError

MOST_CLOSING_ZEROS = 16
"""How many zero bytes may end a file, or a stream of a general compressor."""
JPEG_2000_START = b"\xff\x4f\xff\x51"

_JPEG_2000_SIZE_OFFSET = 8
_FIRST_STEP_BYTES = 2**12
_STEP_BYTES = 2**22
_PIXELS_A_BLOCK = 256
_WIDEST_BORDER = 0.25
_SHORTEST_LINE_PX = 8
# These two are shares of the brightest sample of a line.
_LEAST_TEXTURE = 0.04
_LEAST_CHROMA = 0.16
_LEAST_TISSUE_SHARE = 0.02

ChunkReader = Callable[[int, int], np.ndarray | None]
"""Given a column and a row, a chunk's (H, W, C) samples."""

# With no handler, Python would print libpng's complaints about harmless chunks.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def require_end(data: bytes) -> None:
    """Raise if compressed data ends in zeros. LZW, PackBits and JPEG 2000 would decode them."""
    if data.endswith(bytes(MOST_CLOSING_ZEROS + 1)):
        raise ValueError("the compressed data ends in zeros")


def decode_within(
    decode: Callable[..., np.ndarray], data: bytes, shape: tuple[int, int, int], itemsize: int
) -> np.ndarray:
    """Decode to (H, W, C) with a function of imagecodecs, and raise if that outgrows `shape`."""
    if decode.__name__ in ("jpeg2k_decode", "htj2k_decode"):
        require_end(data)
        # OpenJPEG decodes into memory of its own first.
        offset = data.index(JPEG_2000_START) + _JPEG_2000_SIZE_OFFSET
        right, bottom, left, top, *_, samples = struct.unpack_from(">8IH", data, offset)
        if (right - left) * (bottom - top) * samples > math.prod(shape):
            raise ValueError("the tile is larger than was stated")
    return np.atleast_3d(decode(data, out=bytearray(math.prod(shape) * itemsize)))


def cut_short(path: Path) -> WsikitError:
    """Return the error for a file that is shorter than its header says."""
    return WsikitError(f"{path} is cut short: pixels are missing. Copy it again.")


def ends_in_zeros(path: Path) -> WsikitError:
    """Return the error for a file that has its full length, and was never filled."""
    return WsikitError(f"{path} ends in zeros where its pixels should be. Copy it again.")


def unparsable(path: Path, error: Exception) -> WsikitError:
    """Put a parser's error into words. Its own message may quote the file, and name a patient."""
    if isinstance(error, DefusedXmlException):
        return WsikitError(
            f"{path} defines XML entities in its metadata, which are unsafe. Export it again."
        )
    if isinstance(error, IndexError | EOFError | struct.error):
        cause = "a part that its header points to is missing, as when a copy is cut short"
    elif isinstance(error, KeyError | AttributeError):
        cause = "its header lacks an entry that is needed to read the pixels"
    elif isinstance(error, json.JSONDecodeError | SyntaxError):
        cause = "its header or its metadata is malformed"
    else:
        cause = "its header or its pixels cannot be decoded"
    return WsikitError(
        f"{path} is damaged or incomplete: {cause}. Copy it again. If other programs open it, "
        "convert it to OME-TIFF."
    )


def filled_length(path: Path) -> int:
    """Return a file's length without the zero bytes at its end."""
    end = path.stat().st_size
    step = _FIRST_STEP_BYTES
    with path.open("rb") as file:
        while end:
            start = max(end - step, 0)
            file.seek(start)
            filled = file.read(end - start).rstrip(b"\0")
            if filled:
                return start + len(filled)
            end = start
            step = _STEP_BYTES
    return 0


def closing_zeros(path: Path) -> int:
    """Return how many zero bytes a file ends with."""
    return path.stat().st_size - filled_length(path)


def most_closing_zeros(size: tuple[int, int]) -> int:
    """Return how many zeros may end an image. WebP spends up to one on each block of glass."""
    return MOST_CLOSING_ZEROS + size[0] * size[1] // _PIXELS_A_BLOCK


def is_torn(
    read_chunk: ChunkReader,
    size: tuple[int, int],
    chunk: tuple[int, int],
    last_row: int,
    tile_top: int | None = None,
) -> bool:
    """Return whether the black that ends a raw picture is a tear, and no border.

    The last sample that is not zero lies in `last_row`, and in a tile that starts at the row
    `tile_top` if the picture is stored in tiles.
    """
    width, height = size
    first_row = max((last_row if tile_top is None else tile_top) - 2, 0)
    rows = _read_rows(read_chunk, width, chunk, first_row, min(last_row + 2, height))
    last = last_row - first_row
    if last < 1:
        return True
    # Where the part of each row that is not black starts and stops.
    lit = np.asarray(rows.any(axis=2))
    lefts = lit.argmax(axis=1)
    rights = np.where(lit.any(axis=1), width - lit[:, ::-1].argmax(axis=1), 0)

    # A border's edge is straight or bends gently. A tear stops in the middle of one row.
    step = rights[last - 1] - rights[last]
    bend = abs(rights[max(last - 2, 0)] - rights[last - 1])
    if step > 2 * bend + 2 and lefts[last] - lefts[last - 1] < step / 2:
        return True
    has_black_below = last_row + 1 < height
    stops_short = rights[last] < rights.max()
    if not has_black_below and not stops_short:
        return False

    # The edge is clean. That passes in a picture that also starts with black, or along bare glass.
    first_pixel = _read_rows(read_chunk, width, chunk, 0, 1)[0, 0]
    if not first_pixel.any():
        return False
    if tile_top is not None and has_black_below and stops_short:
        return True
    if has_black_below and rights.max() < width:
        return False  # Padded at the right as well.
    if last_row < height * (1 - _WIDEST_BORDER):
        return True
    edge = rows[last, : rights[last]] if has_black_below else rows[:, rights[last] - 1]
    return shows_tissue(edge) or shows_tissue(rows[0, rights[last] :])


def _read_rows(
    read_chunk: ChunkReader, width: int, chunk: tuple[int, int], start: int, stop: int
) -> np.ndarray:
    """Return the rows of a picture from `start` up to `stop`, as float32 (H, W, C)."""
    chunk_width, chunk_height = chunk
    rows = np.zeros((stop - start, width, 1), np.float32)
    for y in range(start - start % chunk_height, stop, chunk_height):
        for x in range(0, width, chunk_width):
            samples = read_chunk(x // chunk_width, y // chunk_height)
            if samples is None:
                continue
            part = samples[max(start - y, 0) : stop - y, : width - x]
            if rows.shape[2] < part.shape[2]:
                rows = rows.repeat(part.shape[2], axis=2)
            top = max(y - start, 0)
            rows[top : top + len(part), x : x + chunk_width] = part
    return rows


def has_hole(samples: np.ndarray) -> bool:
    """Return whether zeros start or stop in the middle of a row of raw (H, W, C) samples.

    A download in several parts leaves such a run anywhere. No border steps by one row so.
    """
    # Turned upside down, a run that stops is one that starts.
    for rows in samples, samples[::-1, ::-1]:
        ends_lit = np.any(rows[:, -1], axis=1)
        for top in np.flatnonzero(ends_lit[1:-2] & ~ends_lit[2:-1]):
            # A hole starts with two whole rows, one that is cut, and one that is black.
            lit = np.any(rows[top : top + 4], axis=2)
            is_cut = 0 < lit[2].sum() == lit[2].argmin()
            if lit[:2].all() and is_cut and not lit[3].any():
                return True
    return False


def shows_tissue(line: np.ndarray) -> bool:
    """Return whether a line of (N, C) samples has texture or colour, which glass and black lack."""
    line = line[line.any(axis=1)].astype(float)
    if len(line) < _SHORTEST_LINE_PX:
        return False
    is_textured = np.abs(line[2:] - line[:-2]).max(axis=1) > _LEAST_TEXTURE * line.max()
    is_coloured = np.ptp(line[:, :3], axis=1) > _LEAST_CHROMA * line.max()
    return bool(max(is_textured.mean(), is_coloured.mean()) > _LEAST_TISSUE_SHARE)
