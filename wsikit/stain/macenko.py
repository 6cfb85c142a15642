"""Estimate a slide's two stains, and the matrix that turns them into a target's.

Macenko et al., "A method for normalizing histology slides for quantitative analysis", ISBI 2009.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsikit.errors import WsikitError
from wsikit.stain.specks import is_neutral_and_dark

Vector = tuple[float, float, float]

MIN_STAINED_PIXELS = 1000
_MIN_DENSITY = 0.15
_PERCENTILE = 99
_MIN_SEPARATION_DEGREES = 6
# Haematoxylin absorbs red light and eosin hardly does: typical shares are 0.6 and 0.2.
_MIN_HAEMATOXYLIN_RED = 0.4
_MAX_EOSIN_RED = 0.55
# Noise and JPEG alone give pure eosin a sixth of its strength in haematoxylin.
_MIN_HAEMATOXYLIN_TO_EOSIN = 0.25
_MAX_GAIN = 4


class UnfittableError(WsikitError):
    """The pixels do not show two stains."""


@dataclass(frozen=True)
class StainFit:
    """Unit vectors in optical density (R, G, B), and each stain's 99th-percentile amount."""

    haematoxylin: Vector
    eosin: Vector
    strengths: tuple[float, float]

    @property
    def basis(self) -> NDArray[np.float64]:
        """The (3, 3) stains as rows, and then the direction that neither of them explains."""
        residual = np.cross(self.haematoxylin, self.eosin)
        return np.array([self.haematoxylin, self.eosin, residual / np.linalg.norm(residual)])


# The target for work that has no model to take one from. The vectors are the customary ones. Their
# customary strengths are half those of real sections, which would come out pale and greenish.
REFERENCE = StainFit((0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581), (3.2, 1.7))


def optical_density(rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return how much light each channel of (..., 3) pixels has lost: 0 for white."""
    return -np.log((rgb.astype(np.float32) + 1) / 256)


def is_stained(rgb: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return which (..., 3) pixels have a hue, and are dark enough for it to mean something."""
    return (optical_density(rgb).mean(axis=-1) > _MIN_DENSITY) & ~is_neutral_and_dark(rgb)


def fit_macenko(rgb: NDArray[np.uint8]) -> StainFit:
    """Fit (..., 3) pixels of tissue. Glass and soot among them are ignored."""
    density = optical_density(rgb[is_stained(rgb)]).astype(np.float64)
    if len(density) < MIN_STAINED_PIXELS:
        raise UnfittableError("too little stained tissue")
    _, eigenvectors = np.linalg.eigh(np.cov(density.T))
    plane = eigenvectors[:, [2, 1]]  # The two directions in which the colours vary most.
    # A point of that plane is a complex number, so that dividing by another turns it.
    projected = density @ plane @ (1, 1j)
    # Angles are measured from the mean colour, so that they never wrap around.
    centre = projected.mean() / abs(projected.mean())
    angles = np.percentile(np.angle(projected / centre), [100 - _PERCENTILE, _PERCENTILE])
    if np.degrees(angles[1] - angles[0]) < _MIN_SEPARATION_DEGREES:
        raise UnfittableError("the tissue has only one colour")
    extremes = centre * np.exp(1j * angles)
    vectors = np.column_stack([extremes.real, extremes.imag]) @ plane.T
    return fit_strengths(density, haematoxylin_first(vectors))


def haematoxylin_first(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (2, 3) stain vectors in order. Haematoxylin is the one that absorbs more red."""
    return vectors[np.argsort(-vectors[:, 0])]


def fit_strengths(density: NDArray[np.float64], vectors: NDArray[np.float64]) -> StainFit:
    """Complete a fit from (N, 3) densities and the (2, 3) haematoxylin and eosin vectors.

    One stain may never show alone, as under a blue lamp or in tissue with few nuclei. Stretching
    such hues would paint it where there is none. The fit is then the customary one, as dark as
    the stain that shows, so that normalising evens out the density and keeps the hues.
    """
    haematoxylin_red, eosin_red = vectors[:, 0]
    strengths = _strengths(density, vectors)
    both_show = haematoxylin_red >= _MIN_HAEMATOXYLIN_RED and eosin_red <= _MAX_EOSIN_RED
    if both_show and strengths.min() > 0:
        return _as_fit(vectors, strengths)
    strengths = _strengths(density, REFERENCE.basis[:2])
    if strengths[0] <= max(_MIN_HAEMATOXYLIN_TO_EOSIN * strengths[1], 0):
        raise UnfittableError("the tissue shows no haematoxylin")
    darkness = np.max(strengths / REFERENCE.strengths)
    return _as_fit(REFERENCE.basis[:2], darkness * np.array(REFERENCE.strengths))


def _strengths(density: NDArray[np.float64], vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.percentile(density @ np.linalg.pinv(vectors), _PERCENTILE, axis=0)


def typical_fit(fits: Sequence[StainFit]) -> StainFit:
    """Return the median of several fits: a target that no single odd slide sets."""
    vectors = np.median([fit.basis[:2] for fit in fits], axis=0)
    return _as_fit(vectors, np.median([fit.strengths for fit in fits], axis=0))


def stain_matrix(fit: StainFit | None, target: StainFit | None) -> NDArray[np.float32]:
    """Return the (3, 3) matrix such that `density @ matrix` has the target's stains.

    With no fit or no target it is the identity. What the two stains do not explain, such as the
    red of blood, is kept. It is scaled by their mean gain, so that a section that is only darker
    or paler keeps its hues.
    """
    if fit is None or target is None:
        return np.eye(3, dtype=np.float32)
    gains = np.clip(np.divide(target.strengths, fit.strengths), 1 / _MAX_GAIN, _MAX_GAIN)
    scaling = np.diag([*gains, np.sqrt(gains.prod())])
    return (np.linalg.inv(fit.basis) @ scaling @ target.basis).astype(np.float32)


def _as_fit(vectors: NDArray[np.float64], strengths: NDArray[np.float64]) -> StainFit:
    haematoxylin, eosin = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).tolist()
    return StainFit(tuple(haematoxylin), tuple(eosin), tuple(strengths.tolist()))
