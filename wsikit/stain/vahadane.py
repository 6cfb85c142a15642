"""Find the two stains as a sparse, non-negative dictionary of the pixels' optical densities.

Vahadane et al., IEEE Trans Med Imaging 35:1962 (2016). TIAToolbox's extractor is not used: with
current scikit-learn its vectors come out with negative parts, which no stain has.
"""

import math

import numpy as np

from wsikit.stain.macenko import (
    StainFit,
    fit_macenko,
    fit_strengths,
    haematoxylin_first,
    is_stained,
    optical_density,
)

_SPARSITY = 0.1
_PIXELS = 20_000
_ROUNDS = 200


def fit_vahadane(rgb: np.ndarray) -> StainFit:
    """Fit (N, 3) pixels of tissue by coordinate descent, from Macenko's vectors."""
    vectors = fit_macenko(rgb).basis[:2].clip(0)
    density = optical_density(rgb[is_stained(rgb)]).astype(np.float64)
    step = math.ceil(len(density) / _PIXELS)
    sample = density[::step]
    amounts = (sample @ np.linalg.pinv(vectors)).clip(0)
    for _ in range(_ROUNDS):
        for stain, other in ((0, 1), (1, 0)):
            unexplained = sample - np.outer(amounts[:, other], vectors[other])
            amounts[:, stain] = (unexplained @ vectors[stain] - _SPARSITY).clip(0)
            direction = (amounts[:, stain] @ unexplained).clip(0)
            if direction.any():
                vectors[stain] = direction / np.linalg.norm(direction)
    return fit_strengths(density, haematoxylin_first(vectors))
