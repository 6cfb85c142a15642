"""Carbon, dust, black ink and black borders: what is dark and has no hue, as no stain is.

They hide the tissue under them, and a network takes them for nuclei. The darkest real nuclei are
still purple.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # Its parts load on first use, and a result's header needs none.
from numpy.typing import NDArray

_LIGHTEST = 185
_NO_HUE = 8
_LIGHTEST_SOOT = 80
_SOOT_HUE = 20
_SOOT_PURPLE = 6
# Compression smears the colour of the tissue into a speck's rim, and its darkness outward.
_RIM_HUE = 16
_RIM_PX = 2
_DARKER_THAN_HIGHLIGHTS = 0.75
_BLACK = 45
_LEAST_CORE_SHARE = 0.4
_COARSEST_DUST_MPP = 0.6
_DUST_PX = 7
_GRAIN_PX = 5
_GRAIN_DEPTH = 0.45
_STEEP_PX = 3
_STEEP_DEPTH = 0.3
_LEAST_GRAIN_SHARE = 0.005
# Six sets of real H&E, sharpened ones among them, have 0.13 or less.
_LEAST_STEEP_SHARE = 0.25
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def is_neutral_and_dark(rgb: NDArray[np.uint8], hue: int = _NO_HUE) -> NDArray[np.bool_]:
    """Return which (..., 3) pixels are dark, with channels that differ by at most `hue`."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    high = np.maximum(np.maximum(red, green), blue)
    low = np.minimum(np.minimum(red, green), blue)
    return (high < _LIGHTEST) & (high - low <= hue)


def _is_sooty(rgb: NDArray[np.uint8], hue: int = _NO_HUE) -> NDArray[np.bool_]:
    """Return which (..., 3) pixels are grey or black.

    Black is seldom pure: pigment leans to brown, and ink to blue. Neither leans to purple.
    """
    red, green, blue = np.moveaxis(rgb, -1, 0)
    is_black = np.maximum(np.maximum(red, green), blue) < _LIGHTEST_SOOT
    purple = red.astype(np.int16) + blue - green - green
    is_black &= purple <= hue + _SOOT_PURPLE
    return is_neutral_and_dark(rgb, hue) | (is_black & is_neutral_and_dark(rgb, hue + _SOOT_HUE))


@dataclass(frozen=True)
class Specks:
    """How to tell the specks of one slide or group of tiles."""

    lightest: float
    """Dim glass is grey too, so a speck must be well below the brightest that there is."""
    dusty: bool

    def suspects(self, windows: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Return which of (N, H, W, 3) may have specks, by a quarter of their pixels."""
        # With each channel in one piece of memory, the tests run far faster.
        planes = np.ascontiguousarray(np.moveaxis(windows[:, ::2, ::2], -1, 0))
        is_sooty = _is_sooty(np.moveaxis(planes, 0, -1))
        # Noise leaves single pixels of tissue with no hue, but not four in a square.
        pairs = is_sooty[:, 1:] & is_sooty[:, :-1]
        squares = pairs[..., 1:] & pairs[..., :-1]
        return np.asarray(squares.any(axis=(1, 2)) | self.dusty)

    def find(self, window: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Return a bool (H, W) mask of the specks in one (H, W, 3) window."""
        specks = np.zeros(window.shape[:2], bool)
        if not self.suspects(window[None])[0]:
            return specks
        luma = window @ _LUMA
        cores = _is_sooty(window)
        rims = _is_sooty(window, _RIM_HUE)
        for lightest in self.lightest, _BLACK:
            is_dark = luma < lightest
            cores &= is_dark
            rims &= is_dark
            # Faded tissue, or tissue under a green lamp, passes through grey with no edge.
            if cores.sum() > _LEAST_CORE_SHARE * rims.sum():
                cores = scipy.ndimage.binary_opening(cores, np.ones((2, 2)))
                specks = scipy.ndimage.binary_propagation(cores, mask=rims)
                specks = scipy.ndimage.maximum_filter(specks, 2 * _RIM_PX + 1)
                break
        if self.dusty:
            specks |= scipy.ndimage.binary_dilation(_pits(luma, _DUST_PX, _STEEP_DEPTH))
        return specks

    def fill(self, window: NDArray[np.uint8]) -> None:
        """Cover each speck, in place, with the reflection of what lies round it."""
        specks = self.find(window)
        if not specks.any() or specks.all():
            return
        # These hold a row and a column, as (2, N), for each pixel of a speck.
        _, nearest_clear = scipy.ndimage.distance_transform_edt(specks, return_indices=True)
        nearest = nearest_clear[:, specks]
        last = np.array(specks.shape)[:, None] - 1
        mirrored = (2 * nearest - np.nonzero(specks)).clip(0, last)
        mirrors_a_speck = specks[tuple(mirrored)]
        rows, cols = np.where(mirrors_a_speck, nearest, mirrored)
        window[specks] = window[rows, cols]


def measure_specks(patches: NDArray[np.uint8], mpp: float | None) -> Specks:
    """Return how to tell a slide's specks, from a sample of its (N, H, W, 3) patches."""
    highlights = np.percentile(patches[:, ::3, ::3] @ _LUMA, 99.5)
    dusty = mpp is not None and mpp <= _COARSEST_DUST_MPP and _is_dusty(patches[::4])
    return Specks(round(_DARKER_THAN_HIGHLIGHTS * float(highlights)), dusty)


def _is_dusty(patches: NDArray[np.uint8]) -> bool:
    """Return whether (N, H, W, 3) at 0.5 µm/px hold many grains too small to keep their colour.

    JPEG gives these the hue of the tissue. They are far steeper pits than nuclei are.
    """
    luma = patches @ _LUMA
    grains = _pits(luma, _GRAIN_PX, _GRAIN_DEPTH).sum()
    steep = _pits(luma, _STEEP_PX, _STEEP_DEPTH).sum()
    return bool(grains > _LEAST_GRAIN_SHARE * luma.size and steep > _LEAST_STEEP_SHARE * grains)


def _pits(luma: NDArray[np.float32], side_px: int, depth: float) -> NDArray[np.bool_]:
    """Return the spots under `side_px` wide that have less than `depth` of the light round them."""
    return luma + 2 < depth * scipy.ndimage.grey_closing(luma, side_px, axes=(-2, -1))
