"""Tell whether patches of tissue are in focus, at any resolution."""

import numpy as np

FINE_MPP = 0.5
"""Softness shows only at about this resolution."""

_WIDE_STEP_PX = 8
_MIN_CONTRAST = 4
_MIN_GROSS_CONTRAST = 2.5
# Sharp H&E scores 0.26 to 0.41, and under 0.19 once blurred by a Gaussian of 1 µm.
_MIN_SHARPNESS = 0.19
# Sharp H&E scores 0.3 to 0.7 from 2 to 8 µm/px, and 0.24 or less after a Gaussian of 1.5 px.
_MIN_GROSS_SHARPNESS = 0.25


def sharpness(patches: np.ndarray) -> np.ndarray:
    """Return for uint8 (N, H, W, 3) the mean change over one pixel against that over eight.

    The ratio does not follow the stain's strength. It is NaN where there is nothing to focus on.
    """
    near = _change(patches, 1, power=1)
    far = _change(patches, _WIDE_STEP_PX, power=1)
    return near / np.where(far > _MIN_CONTRAST, far, np.nan)


def soft(patches: np.ndarray) -> np.ndarray:
    """Return 1 for each of (N, H, W, 3) at `FINE_MPP` that is soft, 0 if sharp, NaN if blank."""
    return _below(sharpness(patches), _MIN_SHARPNESS)


def grossly_blurred(patches: np.ndarray) -> np.ndarray:
    """Return 1 for each of (N, H, W, 3) at `GROSS_MPP` that is blurred, 0 if not, NaN if blank.

    Changes are squared, so that one sharp edge in a plain patch counts as focus.
    """
    near = _change(patches, 1, power=2)
    far = _change(patches, _WIDE_STEP_PX, power=2)
    ratios = near / np.where(far > _MIN_GROSS_CONTRAST, far, np.nan)
    return _below(ratios, _MIN_GROSS_SHARPNESS)


def _below(scores: np.ndarray, limit: float) -> np.ndarray:
    return np.where(np.isnan(scores), np.nan, scores < limit)


def _change(patches: np.ndarray, step_px: int, power: int) -> np.ndarray:
    """Return each patch's power mean of the change in brightness over a step, down and across."""
    grey = patches.mean(-1, dtype=np.float32)
    down = np.abs(grey[:, step_px:] - grey[:, :-step_px]) ** power
    across = np.abs(grey[:, :, step_px:] - grey[:, :, :-step_px]) ** power
    return (down.mean((1, 2)) / 2 + across.mean((1, 2)) / 2) ** (1 / power)
