"""Grow, close and open bool masks with a disc, which leaves their edges round."""

import math

import numpy as np
from PIL import Image


def grown_by_disc(mask: np.ndarray, radius_px: float) -> np.ndarray:
    """Return the pixels that lie within `radius_px` of a mask.

    SciPy's dilation gives the same. This takes time by the disc's radius, and not by its area.
    """
    height = len(mask)
    result = np.zeros_like(mask)
    chords = mask.copy()
    half_chord = 0
    for down in range(min(int(radius_px), height - 1), -1, -1):
        while half_chord < int(math.sqrt(radius_px**2 - down**2)):
            half_chord += 1
            chords[:, half_chord:] |= mask[:, :-half_chord]
            chords[:, :-half_chord] |= mask[:, half_chord:]
        result[down:] |= chords[: height - down]
        result[: height - down] |= chords[down:]
    return result


def opened_by_disc(mask: np.ndarray, radius_px: float) -> np.ndarray:
    """Return a mask without the parts that the disc does not fit in."""
    centres = ~grown_by_disc(~mask, radius_px)
    return grown_by_disc(centres, radius_px)


def closed_by_disc(mask: np.ndarray, radius_px: float) -> np.ndarray:
    """Return a mask with the gaps filled that the disc does not fit in. Nothing lies beyond it."""
    margin = int(radius_px) + 1
    gaps = opened_by_disc(~np.pad(mask, margin), radius_px)
    return ~gaps[margin:-margin, margin:-margin]


def smoothly_resized(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask with another (rows, cols), and without the steps of its own pixels."""
    if mask.shape == shape:
        return mask
    levels = Image.fromarray(mask).convert("L")
    return np.asarray(levels.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)) > 127
