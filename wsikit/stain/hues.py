"""Tell H&E from an immunostain by its colours, with no need for a stain fit.

Haematoxylin, DAB and every mix of the two lie in one plane of optical density, and eosin lies well
to one side of it. The vectors are Ruifrok and Johnston's, Anal Quant Cytol Histol 23:291 (2001).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsikit.stain.macenko import StainFit, is_stained, optical_density

HAEMATOXYLIN = 0.65, 0.70, 0.29
DAB = 0.27, 0.57, 0.78

_MIN_PIXELS = 500
_DARKEST_WITH_HUE = 12
_MIN_BROWN_DENSITY = 0.3
_BROWN_STEP = 1.1
_LEAST_EOSIN_DEGREES = 2
# Real counterstains are bluer than the published haematoxylin, and the palest eosin is not.
_BLUE_DEGREES = -1
_LEAST_BROWN_IN_SCAN = 0.001
# A yellow lamp turns some of an H&E photograph brown.
_LEAST_BROWN_IN_PHOTOGRAPH = 0.05


@dataclass(frozen=True)
class Hues:
    """How pink and how brown the stained pixels of some tissue are."""

    pink_degrees: float
    """How far toward eosin the pinkest tenth of the stained pixels lies."""
    brown_share: float

    def is_immunostain(self, *, photograph: bool) -> bool:
        """Return whether there is brown and no eosin. Melanin in H&E has eosin beside it."""
        least = _LEAST_BROWN_IN_PHOTOGRAPH if photograph else _LEAST_BROWN_IN_SCAN
        return self.pink_degrees < _LEAST_EOSIN_DEGREES and self.brown_share > least

    @property
    def is_blue(self) -> bool:
        """Whether it is as blue as a counterstain alone. That needs a scanner's white balance."""
        return self.pink_degrees < _BLUE_DEGREES


def measure_hues(rgb: NDArray[np.uint8]) -> Hues | None:
    """Return the hues of (N, 3) pixels of tissue, or None if too few of them are stained."""
    density = optical_density(rgb[is_stained(rgb) & (rgb.min(-1) > _DARKEST_WITH_HUE)])
    if len(density) < _MIN_PIXELS:
        return None
    red, green, blue = density.T
    brown = (blue > _BROWN_STEP * green) & (green > _BROWN_STEP * red)
    brown &= density.mean(-1) > _MIN_BROWN_DENSITY
    return Hues(float(np.percentile(pink_degrees(density), 90)), float(brown.mean()))


def has_eosin(fit: StainFit) -> bool:
    """Return whether the second stain of a fit is eosin, and not DAB."""
    return bool(pink_degrees(fit.eosin) > _LEAST_EOSIN_DEGREES)


def pink_degrees(density: ArrayLike) -> NDArray[np.float64]:
    """Return how far (..., 3) densities lie from the plane of haematoxylin and DAB."""
    normal = np.cross(DAB, HAEMATOXYLIN)
    sines = np.dot(density, normal) / np.linalg.norm(normal) / np.linalg.norm(density, axis=-1)
    return np.degrees(np.arcsin(sines))
