"""An image as a few numbers: its mean colour, and how much of it is glass."""

import numpy as np

_GLASS_ABOVE = 215
_STEPS = 64


def colour_summary(pixels: np.ndarray) -> np.ndarray:
    """Return float32 (7,): the mean RGB, that of the tissue alone, and the share of glass."""
    step = max(min(pixels.shape[:2]) // _STEPS, 1)
    flat = pixels[::step, ::step].reshape(-1, 3)
    is_glass = flat.min(1) > _GLASS_ABOVE
    tissue = flat if is_glass.all() else flat[~is_glass]
    summary = [*flat.mean(0) / 255, *tissue.mean(0) / 255, is_glass.mean()]
    return np.array(summary, np.float32)
