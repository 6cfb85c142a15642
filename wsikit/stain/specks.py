"""Carbon, dust, black ink and black borders: what is dark and has no hue, as no stain is.

They hide the tissue under them, and a network takes them for nuclei. The darkest real nuclei are
still purple.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

_LIGHTEST = 185
_NO_HUE = 8
# Compression smears the colour of the tissue into a speck's rim, and its darkness outward.
_RIM_HUE = 16
_RIM_PX = 2
# Dim glass is grey too, but nothing near it is brighter.
_DARKER_THAN_HIGHLIGHTS = 0.75
_LEAST_SHARE = 0.0005


def is_neutral_and_dark(rgb: NDArray[np.uint8], hue: int = _NO_HUE) -> NDArray[np.bool_]:
    """For (..., 3) pixels. `hue` is the most by which the three channels may differ."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    high = np.maximum(np.maximum(red, green), blue)
    return (high < _LIGHTEST) & (high - np.minimum(np.minimum(red, green), blue) <= hue)


def find_specks(window: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """bool (H, W) for uint8 (H, W, 3). A clean window costs a glance at a quarter of its pixels."""
    glance = window[::2, ::2]
    if np.count_nonzero(is_neutral_and_dark(glance)) <= _LEAST_SHARE * glance[..., 0].size:
        return np.zeros(window.shape[:2], bool)
    dark = window[..., 1] < _DARKER_THAN_HIGHLIGHTS * np.percentile(glance.max(-1), 99)
    cores, rims = (is_neutral_and_dark(window, hue) & dark for hue in (_NO_HUE, _RIM_HUE))
    return ndimage.maximum_filter(ndimage.binary_propagation(cores, mask=rims), 2 * _RIM_PX + 1)


def fill_specks(window: NDArray[np.uint8]) -> None:
    """Cover each speck, in place, with the reflection of what lies round it."""
    specks = find_specks(window)
    if not specks.any() or specks.all():
        return
    nearest = ndimage.distance_transform_edt(specks, return_distances=False, return_indices=True)
    nearest = nearest[:, specks]
    last = np.array(specks.shape)[:, None] - 1
    mirrored = (2 * nearest - np.nonzero(specks)).clip(0, last)
    window[specks] = window[tuple(np.where(specks[tuple(mirrored)], nearest, mirrored))]
