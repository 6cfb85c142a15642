"""Reinhard's colour transfer, from TIAToolbox, fitted once per group as Macenko's method is."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from wsikit.errors import missing_extra
from wsikit.interface.messages import Option
from wsikit.stain.macenko import (
    MIN_STAINED_PIXELS,
    UnfittableError,
    Vector,
    is_stained,
)
from wsikit.stain.specks import is_neutral_and_dark

_MIN_LAB_DEVIATION = 0.5

LabMoments = tuple[Vector, Vector]
"""The mean and the deviation of tissue in L*a*b*."""


def require_extra() -> None:
    """Refuse the method if TIAToolbox is not installed."""
    if find_spec("tiatoolbox") is None:
        raise missing_extra("tiatoolbox", f"{Option('stain', 'reinhard')}")


def fit_reinhard(rgb: np.ndarray) -> LabMoments:
    """Measure (N, 3) pixels of tissue, as in Reinhard et al., IEEE CG&A 21:34 (2001)."""
    if np.count_nonzero(is_stained(rgb)) < MIN_STAINED_PIXELS:
        raise UnfittableError("too little stained tissue")
    means, deviations = _reinhard(None).get_mean_std(rgb[None, ~is_neutral_and_dark(rgb)])
    if min(deviations) < _MIN_LAB_DEVIATION:
        raise UnfittableError("the tissue has only one colour")
    return means, deviations


def apply_reinhard(windows: np.ndarray, moments: LabMoments) -> np.ndarray:
    """Give uint8 (N, H, W, 3) the colours of TIAToolbox's target. No 3 × 3 matrix can do this."""
    stacked = windows.reshape(-1, *windows.shape[2:])
    return _reinhard(moments).transform(stacked).reshape(windows.shape)


@cache
def _target() -> np.ndarray:
    from tiatoolbox.data import stain_norm_target

    return stain_norm_target()


def _reinhard(moments: LabMoments | None) -> Any:
    from tiatoolbox.tools.stainnorm import ReinhardNormalizer

    normalizer = ReinhardNormalizer()
    if moments is not None:
        normalizer.fit(_target())
        # Left alone, it would measure each batch, and a tile's colours would follow its neighbours.
        normalizer.get_mean_std = lambda _: moments
    return normalizer
