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
_LIGHTEST_SOOT, _SOOT_HUE = 80, 20
# Compression smears the colour of the tissue into a speck's rim, and its darkness outward.
_RIM_HUE = 16
_RIM_PX = 2
_DARKER_THAN_HIGHLIGHTS = 0.75
_BLACK = 45
_LEAST_CORE_SHARE = 0.4
_COARSEST_DUST_MPP = 0.6
_GRAIN_DEPTH = 0.45
_STEEP_DEPTH = 0.3
_LEAST_GRAIN_SHARE = 0.005
# Six sets of real H&E, sharpened ones among them, have 0.13 or less.
_LEAST_STEEP_SHARE = 0.25
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def is_neutral_and_dark(rgb: NDArray[np.uint8], hue: int = _NO_HUE) -> NDArray[np.bool_]:
    """For (..., 3) pixels. `hue` is the most by which the three channels may differ."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    high = np.maximum(np.maximum(red, green), blue)
    return (high < _LIGHTEST) & (high - np.minimum(np.minimum(red, green), blue) <= hue)


def _is_sooty(rgb: NDArray[np.uint8], hue: int = _NO_HUE) -> NDArray[np.bool_]:
    """Black is seldom pure: pigment leans to brown, and ink to blue. Neither leans to purple."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    is_black = np.maximum(np.maximum(red, green), blue) < _LIGHTEST_SOOT
    is_black &= red.astype(np.int16) + blue - green - green <= hue + 6
    return is_neutral_and_dark(rgb, hue) | (is_black & is_neutral_and_dark(rgb, hue + _SOOT_HUE))


@dataclass(frozen=True)
class Specks:
    """How to tell the specks of one slide or group of tiles."""

    lightest: float
    """Dim glass is grey too, so a speck must be well below the brightest that there is."""
    dusty: bool

    def suspects(self, windows: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Which of (N, H, W, 3) may have specks, by a glance at a quarter of their pixels."""
        planes = np.ascontiguousarray(np.moveaxis(windows[:, ::2, ::2], -1, 0))
        glance = _is_sooty(np.moveaxis(planes, 0, -1))
        # Noise leaves single pixels of tissue with no hue, but not four in a square.
        pairs = glance[:, 1:] & glance[:, :-1]
        return np.asarray((pairs[..., 1:] & pairs[..., :-1]).any((1, 2)) | self.dusty)

    def find(self, window: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """bool (H, W) for (H, W, 3)."""
        specks = np.zeros(window.shape[:2], bool)
        if not self.suspects(window[None])[0]:
            return specks
        luma = window @ _LUMA
        cores, rims = _is_sooty(window), _is_sooty(window, _RIM_HUE)
        for lightest in self.lightest, _BLACK:
            cores, rims = cores & (luma < lightest), rims & (luma < lightest)
            # Faded tissue, or tissue under a green lamp, passes through grey with no edge.
            if cores.sum() > _LEAST_CORE_SHARE * rims.sum():
                cores = scipy.ndimage.binary_opening(cores, np.ones((2, 2)))
                specks = scipy.ndimage.binary_propagation(cores, mask=rims)
                specks = scipy.ndimage.maximum_filter(specks, 2 * _RIM_PX + 1)
                break
        if self.dusty:
            specks |= scipy.ndimage.binary_dilation(_pits(luma, 7, _STEEP_DEPTH))
        return specks

    def fill(self, window: NDArray[np.uint8]) -> None:
        """Cover each speck, in place, with the reflection of what lies round it."""
        specks = self.find(window)
        if not specks.any() or specks.all():
            return
        nearest = scipy.ndimage.distance_transform_edt(specks, return_indices=True)[1][:, specks]
        last = np.array(specks.shape)[:, None] - 1
        mirrored = (2 * nearest - np.nonzero(specks)).clip(0, last)
        window[specks] = window[tuple(np.where(specks[tuple(mirrored)], nearest, mirrored))]


def measure_specks(patches: NDArray[np.uint8], mpp: float | None) -> Specks:
    """From a sample of (N, H, W, 3) patches."""
    highlights = np.percentile(patches[:, ::3, ::3] @ _LUMA, 99.5)
    dusty = mpp is not None and mpp <= _COARSEST_DUST_MPP and _is_dusty(patches[::4])
    return Specks(round(_DARKER_THAN_HIGHLIGHTS * float(highlights)), dusty)


def _is_dusty(patches: NDArray[np.uint8]) -> bool:
    """Whether (N, H, W, 3) at 0.5 µm/px are strewn with grains too small to keep their own colour.

    JPEG gives these the hue of the tissue. They are far steeper pits than nuclei are.
    """
    luma = patches @ _LUMA
    grains, steep = _pits(luma, 5, _GRAIN_DEPTH).sum(), _pits(luma, 3, _STEEP_DEPTH).sum()
    return bool(grains > _LEAST_GRAIN_SHARE * luma.size and steep > _LEAST_STEEP_SHARE * grains)


def _pits(luma: NDArray[np.float32], side_px: int, depth: float) -> NDArray[np.bool_]:
    return luma + 2 < depth * scipy.ndimage.grey_closing(luma, side_px, axes=(-2, -1))
