"""Find the bare glass that the tissue mask closed in, from a result's thumbnail.

The mask bridges every gap as wide as a fat cell, and so takes in the glass of bays and clefts. A
thumbnail may not show the membranes of fat, so what looks bare is not enough to go by.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from wsikit.tiling.detection import odd_px
from wsikit.tiling.discs import grown_by_disc, opened_by_disc, smoothly_resized

_FINEST_MPP = 2
_NARROWEST_BAY_RADIUS_UM = 10
_DEEPEST_BAY_UM = 200
_SOLID_WIDTH_UM = 70
_RIM_UM = 100
_SOLID_REACH_UM = 75
_BARE_LEVELS = 10
"""How far a pixel may be darker than the glass, in any channel, and still be bare."""
_SOLID_LEVELS = 45
"""How far solid tissue is darker than the glass in green, on average. Fat is not."""
_SAMPLING_STEP = 4


def bare_glass(
    thumbnail: np.ndarray, tissue: np.ndarray, called_glass: np.ndarray, mpp: float
) -> np.ndarray:
    """Mark the pixels of the mask `tissue`, which are `mpp` µm wide, that are bare glass.

    That is what looks bare under the mask `called_glass`, where a model sees no tissue, and in the
    bays of solid tissue that are open to such a place or to the outside.
    """
    if tissue.all():
        return np.zeros_like(tissue)
    picture_mpp = mpp * tissue.shape[1] / thumbnail.shape[1]
    factor = max(int(_FINEST_MPP / picture_mpp), 1)
    picture = np.asarray(Image.fromarray(thumbnail).reduce(factor))
    picture_mpp *= factor
    size_px = picture.shape[1], picture.shape[0]
    outside = ~np.asarray(Image.fromarray(tissue).resize(size_px))
    glass = _glass_colour(picture, outside, picture_mpp)
    if glass is None:
        return np.zeros_like(tissue)

    red, green, blue = np.moveaxis(picture, 2, 0)
    least_red, least_green, least_blue = (glass - _BARE_LEVELS).astype(int).tolist()
    looks_bare = (red >= least_red) & (green >= least_green) & (blue >= least_blue)
    looks_bare = opened_by_disc(looks_bare, max(_NARROWEST_BAY_RADIUS_UM / picture_mpp, 1))
    is_called = np.asarray(Image.fromarray(called_glass).resize(size_px))
    known = looks_bare & (outside | is_called)

    solid = ndimage.uniform_filter(green, odd_px(_SOLID_WIDTH_UM, picture_mpp))
    solid = ~outside & (solid < glass[1] - _SOLID_LEVELS)
    bays = looks_bare & grown_by_disc(solid, _SOLID_REACH_UM / picture_mpp)
    bays &= grown_by_disc(known, _DEEPEST_BAY_UM / picture_mpp)
    labels, count = ndimage.label(bays | known)
    is_open = np.bincount(labels[known], minlength=count + 1) > 0
    return tissue & smoothly_resized(is_open[labels], tissue.shape)


def _glass_colour(picture: np.ndarray, outside: np.ndarray, mpp: float) -> np.ndarray | None:
    """Return the usual colour just outside the tissue, or None if that is ink or a dark border."""
    pixels = picture[::_SAMPLING_STEP, ::_SAMPLING_STEP]
    is_outside = outside[::_SAMPLING_STEP, ::_SAMPLING_STEP]
    if is_outside.all() or not is_outside.any():
        return None
    is_rim = is_outside & grown_by_disc(~is_outside, max(_RIM_UM / mpp / _SAMPLING_STEP, 1))
    glass = np.median(pixels[is_rim], axis=0)
    palest_tissue = np.percentile(pixels[~is_outside], 90, axis=0)
    return glass if (glass >= palest_tissue - _BARE_LEVELS).all() else None
