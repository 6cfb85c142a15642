"""Refuse, from the header alone, what no scanner writes or no memory holds."""

import math
from pathlib import Path

from wsikit.errors import WsikitError

MAX_SIDE_PX = 1_000_000
MAX_PIXELS = 250_000_000_000
MAX_CHUNK_PIXELS = 150_000_000
MAX_DECODING_BYTES = 1_250_000_000
"""For an image that decodes whole: its file and its samples. A worker has 2 GiB in all."""
LARGEST_PHOTOGRAPH_PX = 10_000
MAX_CHUNKS = 20_000_000
MAX_PAGES = 1_000
_SAMPLES_A_PIXEL = 4


def check_size(path: Path, size: tuple[int, int]) -> None:
    """Refuse a picture that is empty, or larger than any scan."""
    width, height = size
    if min(size) < 1 or max(size) > MAX_SIDE_PX or width * height > MAX_PIXELS:
        raise WsikitError(
            f"{path} claims {width:,} × {height:,} pixels. The limit is {MAX_SIDE_PX:,} a side and "
            f"{MAX_PIXELS:,} in all; its header is probably damaged."
        )


def check_level(
    path: Path, size: tuple[int, int], chunk: tuple[int, int], samples: int = 3
) -> None:
    """Refuse a level whose chunks, of `samples` values a pixel, are too large or too many."""
    check_size(path, size)
    pixels = chunk[0] * chunk[1] * math.ceil(samples / _SAMPLES_A_PIXEL)
    if pixels > MAX_CHUNK_PIXELS:
        raise WsikitError(
            f"{path} keeps {pixels:,} pixels in one piece, and the limit is {MAX_CHUNK_PIXELS:,}. "
            "Save it as a tiled TIFF."
        )
    count = count_chunks(size, chunk)
    if count > MAX_CHUNKS:
        raise WsikitError(
            f"{path} is stored in {count:,} pieces, and the limit is {MAX_CHUNKS:,}. "
            "Save it with larger tiles."
        )


def check_decoding(path: Path, sample_bytes: int) -> None:
    """Refuse an image that must be decoded whole, if a worker's memory would not hold that."""
    needed = sample_bytes + path.stat().st_size
    if needed > MAX_DECODING_BYTES:
        raise WsikitError(
            f"{path} takes {needed / 1e9:.2f} GB to decode in one piece, and the limit is "
            f"{MAX_DECODING_BYTES / 1e9:.2f} GB. Save it as a tiled TIFF."
        )


def check_pages(path: Path, count: float) -> None:
    """Refuse a file that claims more pages, planes or levels than a slide has."""
    if count > MAX_PAGES:
        raise WsikitError(
            f"{path} claims more pages or levels than the limit of {MAX_PAGES:,}. If it is a "
            "stack, export one image of it; if not, it is damaged."
        )


def chunk_grid(size: tuple[int, int], chunk: tuple[int, int]) -> tuple[int, int]:
    """Return how many chunks cover a picture, across and down."""
    return math.ceil(size[0] / chunk[0]), math.ceil(size[1] / chunk[1])


def count_chunks(size: tuple[int, int], chunk: tuple[int, int]) -> int:
    """Return how many chunks cover a picture."""
    return math.prod(chunk_grid(size, chunk))
