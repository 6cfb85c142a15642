"""A picture's look: 16 bytes that stay nearly the same when it is saved again or resized.

The audit compares pictures, which a shared model must not hold. A look is only the signs of 128
fixed random projections of a picture's detail (Charikar, STOC 2002). The share of bits in which
two looks differ is the angle between their pictures, so unrelated ones differ in about 64.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from wsikit.cohorts.pictures.duplicates import SIDE_PX, in_chunks, orientations

LOOK_BYTES = 16
Looks = NDArray[np.uint64]
"""(N, 2)."""

_MAX_DIFFERENT_BITS = 22
_PAIRS_AT_ONCE = 2**17
# Model folders store looks, so nothing below may change. No library's random stream is that stable.
_SEED = hashlib.shake_128(b"wsikit looks 1").digest(SIDE_PX**2 * LOOK_BYTES)
_PLANES = np.unpackbits(np.frombuffer(_SEED, np.uint8)).reshape(SIDE_PX**2, -1) - np.float32(0.5)
_FINE_PX = 1.2
_COARSE_PX = 2.0
_LOCAL_PX = 1.5
_NOISE_LEVELS = 0.05


def looks_of(pictures: NDArray[np.uint8]) -> Looks:
    """Return the looks of grey pictures (N, SIDE_PX, SIDE_PX)."""
    return in_chunks(lambda chunk: _signs(_even_detail(chunk)), pictures)


def as_looks(stored: bytes) -> Looks:
    return np.frombuffer(stored, np.uint64).reshape(-1, 2)


def are_known(pictures: NDArray[np.uint8], known: Looks, *, turned: bool) -> NDArray[np.bool_]:
    """Mark the pictures that have a known look, with `turned` in any of their 8 orientations."""

    def of_chunk(chunk: np.ndarray) -> np.ndarray:
        detail = _even_detail(chunk)
        views = orientations(detail) if turned else [detail]
        return np.any([_are_near(_signs(view), known) for view in views], axis=0)

    return in_chunks(of_chunk, pictures)


def _even_detail(pictures: np.ndarray) -> np.ndarray:
    """Return detail of one strength everywhere, so a shared edge or scale bar counts little."""

    def blur(values: np.ndarray, sigma_px: float) -> np.ndarray:
        return gaussian_filter(values, sigma_px, axes=(1, 2))

    grey = pictures.astype(np.float32)
    detail = blur(grey, _FINE_PX) - blur(grey, _COARSE_PX)
    return detail / (np.sqrt(blur(detail**2, _LOCAL_PX)) + _NOISE_LEVELS)


def _signs(details: np.ndarray) -> Looks:
    projections = details.reshape(-1, SIDE_PX**2) @ _PLANES
    return as_looks(np.packbits(projections > 0).tobytes())


def _are_near(looks: Looks, known: Looks) -> NDArray[np.bool_]:
    first, second = np.ascontiguousarray(known.T)
    near = np.zeros(len(looks), bool)
    step = max(_PAIRS_AT_ONCE // max(len(known), 1), 1)
    for start in range(0, len(looks), step):
        some = looks[start : start + step]
        bits = np.bitwise_count(some[:, :1] ^ first) + np.bitwise_count(some[:, 1:] ^ second)
        near[start : start + step] = (bits <= _MAX_DIFFERENT_BITS).any(axis=1)
    return near
