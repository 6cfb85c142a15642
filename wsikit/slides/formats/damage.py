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

from wsikit.errors import WsikitError

MOST_CLOSING_ZEROS = 16
"""How many zero bytes may end a file, or a stream of a general compressor."""
_STEP_BYTES = 2**12, 2**22
_TEXTURE = 0.04
_WIDEST_BORDER = 0.25
JPEG_2000_START = b"\xff\x4f\xff\x51"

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
        at = data.index(JPEG_2000_START) + 8
        right, bottom, left, top, *_, samples = struct.unpack_from(">8IH", data, at)
        if (right - left) * (bottom - top) * samples > math.prod(shape):
            raise ValueError("the tile is larger than was stated")
    return np.atleast_3d(decode(data, out=bytearray(math.prod(shape) * itemsize)))


def cut_short(path: Path) -> WsikitError:
    return WsikitError(f"{path} is cut short: pixels are missing. Copy it again.")


def ends_in_zeros(path: Path) -> WsikitError:
    return WsikitError(f"{path} ends in zeros where its pixels should be. Copy it again.")


def unparsable(path: Path, error: Exception) -> WsikitError:
    """Put a parser's error into words. Its own message may quote the file, and name a patient."""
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
    """The file's length without the zero bytes at its end."""
    end, step = path.stat().st_size, _STEP_BYTES[0]
    with path.open("rb") as file:
        while end:
            file.seek(start := max(end - step, 0))
            if filled := len(file.read(end - start).rstrip(b"\0")):
                return start + filled
            end, step = start, _STEP_BYTES[1]
    return 0


def closing_zeros(path: Path) -> int:
    return path.stat().st_size - filled_length(path)


def most_closing_zeros(size: tuple[int, int]) -> int:
    """For codecs such as WebP, which spend up to a zero byte on each block of plain glass."""
    return MOST_CLOSING_ZEROS + size[0] * size[1] // 256


def is_torn(
    read_chunk: Callable[[int, int], np.ndarray | None],
    size: tuple[int, int],
    chunk: tuple[int, int],
    last_row: int,
    top: int | None = None,
) -> bool:
    """Whether the black that ends a raw picture is a tear.

    `read_chunk(col, row)` gives (H, W, C) samples. The last one that is not zero lies in
    `last_row`, and in a tile that starts at row `top`, if the picture is stored in tiles.
    """
    (width, height), (across, down) = size, chunk

    def read_rows(start: int, stop: int) -> np.ndarray:
        band = np.zeros((stop - start, width, 1), np.float32)
        for y in range(start // down * down, stop, down):
            for x in range(0, width, across):
                if (part := read_chunk(x // across, y // down)) is not None:
                    part = part[max(start - y, 0) : stop - y, : width - x]
                    if band.shape[2] < part.shape[2]:
                        band = band.repeat(part.shape[2], axis=2)
                    band[max(y - start, 0) :][: len(part), x : x + across] = part
        return band

    start = max((last_row if top is None else top) - 2, 0)
    rows = read_rows(start, min(last_row + 2, height))
    lit = np.asarray(rows.any(2))
    lefts = lit.argmax(1)
    rights = np.where(lit.any(1), lit.shape[1] - lit[:, ::-1].argmax(1), 0)
    at = last_row - start
    if at < 1:
        return True
    # A border's edge is straight or bends gently. A tear stops in the middle of one row.
    step, bend = rights[at - 1] - rights[at], abs(rights[max(at - 2, 0)] - rights[at - 1])
    if step > 2 * bend + 2 and lefts[at] - lefts[at - 1] < step / 2:
        return True
    if last_row + 1 == height and rights[at] >= rights.max():
        return False
    # The edge is clean. That passes in a picture that also starts with black, or along bare glass.
    if not read_rows(0, 1)[0, 0].any():
        return False
    if top is not None and last_row + 1 < height and rights[at] < rights.max():
        return True
    if last_row + 1 < height and rights.max() < width:
        return False  # Padded at the right as well.
    if last_row < height * (1 - _WIDEST_BORDER):
        return True
    edge = rows[at, : rights[at]] if last_row + 1 < height else rows[:, rights[at] - 1]
    return shows_tissue(edge) or shows_tissue(rows[0, rights[at] :])


def has_hole(samples: np.ndarray) -> bool:
    """Whether zeros start or stop in the middle of a row of raw (H, W, C) samples.

    A download in several parts leaves such a run anywhere. No border steps by one row so.
    """
    for rows in samples, samples[::-1, ::-1]:
        ends_lit = np.any(rows[:, -1], axis=1)
        for at in np.flatnonzero(ends_lit[1:-2] & ~ends_lit[2:-1]):
            lit = np.any(rows[at : at + 4], axis=2)
            if lit[:2].all() and 0 < lit[2].sum() == lit[2].argmin() and not lit[3].any():
                return True
    return False


def shows_tissue(line: np.ndarray) -> bool:
    """Whether (N, C) samples along an edge have texture or colour, which glass and black lack."""
    line = line[line.any(1)].astype(float)
    if len(line) < 8:
        return False
    bar = _TEXTURE * line.max()
    textured = np.abs(line[2:] - line[:-2]).max(1) > bar
    return bool(textured.mean() > 0.02 or np.mean(np.ptp(line[:, :3], axis=1) > 4 * bar) > 0.02)
