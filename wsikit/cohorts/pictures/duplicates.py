"""Find images that are copies of each other: exact, mirrored, turned by right angles, re-saved,
resized or recoloured.

Each image is a small grey picture. The magnitudes of its lowest DCT coefficients do not change
when it is mirrored or turned, so a k-d tree over them gives each image a few candidates. Only
those are compared pixel by pixel.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct
from scipy.ndimage import uniform_filter
from scipy.spatial import KDTree

SIDE_PX = 32
_FREQUENCIES = 6
_CANDIDATES = 12
_MAX_DISTANCE = 0.2
# An exact search in 36 dimensions nears all pairs. Copies lie so close that this one finds them.
_SEARCH_SLACK = 4
_MIN_CORRELATION = 0.8
_NOISE_LEVELS = 1.5
_MIN_TEXTURED = 0.25
_CHUNK = 4096


def find_copies(pictures: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Return index pairs (M, 2) that link the copies among grey pictures (N, SIDE_PX, SIDE_PX).

    Nearly blank pictures resemble each other without being copies, and are never linked.
    """
    textured = np.flatnonzero(are_textured(pictures))
    if len(textured) < 2:
        return np.empty((0, 2), np.intp)
    descriptors = in_chunks(_descriptor, pictures[textured])
    distances, nearest = KDTree(descriptors).query(
        descriptors, k=_CANDIDATES, eps=_SEARCH_SLACK, distance_upper_bound=_MAX_DISTANCE
    )
    rows, ranks = np.nonzero(np.isfinite(distances))
    neighbours = textured[np.column_stack([rows, nearest[rows, ranks]])]
    pairs = np.unique(np.sort(neighbours), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if not len(pairs):
        return pairs
    likenesses = in_chunks(lambda chunk: _likeness(pictures[chunk]), pairs)
    return pairs[likenesses >= _MIN_CORRELATION]


def are_textured(pictures: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Mark the pictures with enough detail to be told from all others."""
    return in_chunks(_textured_share, pictures) >= _MIN_TEXTURED


def in_chunks(function: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> np.ndarray:
    """Return `function(array)`, computed on some rows at a time to bound the memory."""
    starts = range(0, max(len(array), 1), _CHUNK)
    return np.concatenate([function(array[start : start + _CHUNK]) for start in starts])


def orientations(pictures: np.ndarray) -> list[np.ndarray]:
    """Return pictures (N, H, W) in each of four turns, and mirrored in each."""
    mirrored = pictures[:, ::-1]
    return [np.rot90(side, turn, (1, 2)) for side in (pictures, mirrored) for turn in range(4)]


def _detail(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pictures without their shading, and the local strength of what is left."""
    grey = pictures.astype(np.float32)
    detail = grey - uniform_filter(grey, 3, axes=(-2, -1))
    return detail, np.sqrt(np.abs(uniform_filter(detail**2, 3, axes=(-2, -1))))


def _textured_share(pictures: np.ndarray) -> np.ndarray:
    return (_detail(pictures)[1] > _NOISE_LEVELS).mean(axis=(1, 2))


def _descriptor(pictures: np.ndarray) -> np.ndarray:
    """Return a unit vector for each picture that turning or mirroring it leaves the same."""
    basis = dct(np.eye(SIDE_PX, dtype=np.float32), axis=0, norm="ortho")[1 : _FREQUENCIES + 1]
    # Weighting by frequency evens out the coefficients, which keeps the tree's cells apart.
    basis *= np.sqrt(np.arange(1, _FREQUENCIES + 1, dtype=np.float32))[:, None]
    sizes = np.abs(basis @ pictures.astype(np.float32) @ basis.T)
    turned = sizes.swapaxes(1, 2)
    upper = np.triu(np.ones((_FREQUENCIES, _FREQUENCIES), bool))
    folded = np.where(upper, np.maximum(sizes, turned), np.minimum(sizes, turned))
    folded = folded.reshape(len(pictures), -1)
    return folded / (np.linalg.norm(folded, axis=1, keepdims=True) + 1e-6)


def _likeness(pairs: np.ndarray) -> np.ndarray:
    """Return the best correlation of detail over 8 orientations, for pairs (M, 2, H, W).

    Detail is evened out first, so that one strong shared edge or scale bar cannot carry the score.
    """
    detail, strength = _detail(pairs)
    even = detail / (strength + _NOISE_LEVELS)
    even /= np.linalg.norm(even, axis=(2, 3), keepdims=True)
    first = even[:, 0]
    correlations = [np.einsum("mij,mij->m", first, view) for view in orientations(even[:, 1])]
    return np.max(correlations, axis=0)
