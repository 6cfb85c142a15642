"""Tell dots of ink and folds from the tissue that looks like them, before any is left out.

A straight band of tumour in stroma is about twice as dense as its surroundings, as a fold is, and a
round focus or a pool of blood adds a colour, as ink does. That is enough for a flag. To be left
out, a piece must also hold what ink or a second layer would make of the tissue round it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import ndimage
from skimage.morphology import remove_small_objects

from wsikit.stain.macenko import optical_density
from wsikit.stain.tint import CLEAR_GLASS
from wsikit.tiling.detection import widened
from wsikit.tiling.tissue import TissueMask

_FINEST_MPP = 5
_UNCLEAR_EDGE_UM = 20
_SURROUNDINGS_UM = 80
_LEAST_PIXELS = 20

_LEAST_LAYERS = 1.5
# A bundle of collagen is a small band, and can be over 1.5 times as dense as the stroma round it.
_SMALL_BAND_UM2 = 100_000
_LEAST_LAYERS_OF_SMALL_BAND = 1.7
# Nuclei absorb more red than cytoplasm does, so a cellular band gains more in red than in green.
_GAINS_OF_RED = 0.9, 1.25
# The variances of layers add up. This share of the spread that would give is enough.
_LEAST_SPREAD = 0.82

# Added optical densities, as the length of their vector. Tumour or blood adds up to about 1.7.
_STEP_OF_THICK_INK = 1.9
_STEP_OF_OPAQUE_INK = 1.2
_MOST_SPREAD_OF_OPAQUE_INK = 0.5
_LEAST_EVENNESS_OF_GREY = 0.75

_Test = Callable[[np.ndarray, np.ndarray], bool]
"""Takes the (N, 3) optical densities inside a piece, and those of the tissue round it."""


def sure_folds(bands: np.ndarray, tissue: TissueMask) -> np.ndarray:
    """Return the pieces of a bool (H, W) mask that hold the tissue round them twice or more."""
    if not bands.any():
        return bands
    large = remove_small_objects(bands, max_size=int(_SMALL_BAND_UM2 / tissue.mpp**2))
    folds = _passing(large, tissue, partial(_is_layered, _LEAST_LAYERS))
    is_small_fold = partial(_is_layered, _LEAST_LAYERS_OF_SMALL_BAND)
    return folds | _passing(bands & ~large, tissue, is_small_fold)


def sure_dots(dots: np.ndarray, tissue: TissueMask) -> np.ndarray:
    """Return the pieces of a bool (H, W) mask that add more, or another colour, than tissue can."""
    return _passing(dots, tissue, _is_inked)


def _is_layered(least_layers: float, inside: np.ndarray, around: np.ndarray) -> bool:
    red_gain, layers, _ = np.median(inside, axis=0) / np.median(around, axis=0).clip(1e-3)
    least_red, most_red = np.multiply(_GAINS_OF_RED, layers)
    if layers < least_layers or not least_red < red_gain < most_red:
        return False
    return _spread(inside) > _LEAST_SPREAD * math.sqrt(layers) * _spread(around)


def _is_inked(inside: np.ndarray, around: np.ndarray) -> bool:
    step = inside.mean(axis=0) - around.mean(axis=0)
    size = np.linalg.norm(step)
    is_grey = step.min() > _LEAST_EVENNESS_OF_GREY * step.max()
    is_opaque = _spread(inside) < _MOST_SPREAD_OF_OPAQUE_INK * _spread(around)
    return bool(is_grey or size > (_STEP_OF_OPAQUE_INK if is_opaque else _STEP_OF_THICK_INK))


def _spread(densities: np.ndarray) -> float:
    """Return the interquartile range, which the unnoticed ends of a fold hardly move."""
    lower, upper = np.percentile(densities.mean(axis=1), (25, 75))
    return float(upper - lower)


def _passing(mask: np.ndarray, tissue: TissueMask, test: _Test) -> np.ndarray:
    """Return the connected pieces of a mask that pass a test."""
    passing = np.zeros_like(mask)
    if not mask.any():
        return passing
    step = max(int(_FINEST_MPP / tissue.mpp), 1)
    mpp = tissue.mpp * step
    edge_px = max(_UNCLEAR_EDGE_UM / mpp, 1)
    reach_px = max(_SURROUNDINGS_UM / mpp, 4)
    glass = optical_density(np.array(tissue.glass or CLEAR_GLASS))
    pieces, _ = ndimage.label(mask)
    for number, tight in enumerate(ndimage.find_objects(pieces), start=1):
        place = widened(tight, math.ceil(reach_px * step))
        sampled = tuple(slice(axis.start, axis.stop, step) for axis in place)
        piece = pieces[sampled] == number
        is_inside = ndimage.distance_transform_edt(piece) > edge_px
        distances_px = ndimage.distance_transform_edt(~piece)
        is_around = (distances_px > edge_px) & (distances_px <= reach_px)
        is_around &= tissue.mask[sampled] & ~mask[sampled]
        if min(is_inside.sum(), is_around.sum()) < _LEAST_PIXELS:
            continue
        density = optical_density(tissue.thumbnail[sampled]) - glass
        if test(density[is_inside], density[is_around]):
            passing[tight] |= pieces[tight] == number
    return passing
