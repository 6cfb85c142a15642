"""Take out the tint of the glass, the mounting medium or the lamp.

It multiplies every pixel, so it adds a constant to the optical density. No product with a stain
matrix can remove that, and a fit would take it for part of both stains.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsikit.stain.macenko import Vector

CLEAR_GLASS: Vector = 243, 243, 243
"""As a calibrated scanner shows it."""

_DIMMEST_CLEAR = 236
_LARGEST_CLEAR_HUE = 5


def remove_tint(windows: NDArray[np.uint8], glass: Vector) -> NDArray[np.uint8]:
    """Return (N, H, W, 3) as they would be on clear glass: the same array, if they already are."""
    is_clear = min(glass) >= _DIMMEST_CLEAR and np.ptp(glass) <= _LARGEST_CLEAR_HUE
    if is_clear or not windows.size:
        return windows
    gains = np.divide(CLEAR_GLASS, glass)
    lookup_tables = np.outer(gains, np.arange(256)).round().clip(0, 255)
    stacked = Image.fromarray(windows.reshape(-1, *windows.shape[2:]))
    return np.array(stacked.point(lookup_tables.ravel().tolist())).reshape(windows.shape)
