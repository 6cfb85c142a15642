"""Find the round field of a given size that holds the most of a class."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import signal

_LEAST_TISSUE = 0.5
"""The share of a field that must be examined tissue."""
_STEPS_ACROSS_FIELD = 40
_MIDDLE_BONUS = 1e-3
"""What a field's middle counts more than its rim, so that a small focus ends up in the middle."""
_TIE_DECIMALS = 9


class HotSpot(NamedTuple):
    """The field that is richest in a class. Its place is NaN if no field has any of the class."""

    share: float
    """The class's share of the field's examined tissue."""
    area_mm2: float
    """The class's area in the field, by which fields are ranked."""
    x: float
    y: float


def find_hot_spots(
    labels: np.ndarray,
    wanted: Iterable[int],
    pixel_mm: np.ndarray,
    diameter_mm: float,
) -> dict[int, HotSpot]:
    """Return the hot spot of each wanted class, or none at all if no field is half tissue.

    Fields are ranked by the class's area, since its share would rise as a field slid onto glass.

    Parameters
    ----------
    labels : numpy.ndarray
        (rows, cols): the class of each pixel. Those in `wanted` are all the classes of tissue.
    wanted : iterable of int
    pixel_mm : numpy.ndarray
        A pixel's width and height.
    diameter_mm : float

    Returns
    -------
    dict
        By class. A place is in pixels from the corner of `labels`.
    """
    wanted = list(wanted)
    is_tissue = np.isin(labels, wanted)
    field_mm2 = math.pi * diameter_mm**2 / 4
    if is_tissue.sum() * pixel_mm.prod() < _LEAST_TISSUE * field_mm2:
        return {}
    step_px = np.maximum(diameter_mm / _STEPS_ACROSS_FIELD // pixel_mm, 1).astype(int)
    step_mm = step_px * pixel_mm
    across, down = (np.arange(-reach, reach + 1) for reach in diameter_mm / 2 // step_mm)
    off_middle = np.hypot(across * step_mm[0], down[:, None] * step_mm[1]) / (diameter_mm / 2)
    disc = (off_middle <= 1) / (off_middle <= 1).sum()
    may_win = signal.oaconvolve(_binned(is_tissue, step_px), disc, "same") >= _LEAST_TISSUE
    if not may_win.any():
        return {}

    weights = disc * (1 - _MIDDLE_BONUS * off_middle**2)
    hot_spots = dict.fromkeys(wanted, HotSpot(0.0, 0.0, math.nan, math.nan))
    for label in wanted:
        has_class = labels == label
        if not has_class.any():
            continue
        richness = signal.oaconvolve(_binned(has_class, step_px), weights, "same")
        richness = np.where(may_win, richness.round(_TIE_DECIMALS), 0)
        if not richness.max() > 0:
            continue
        # Many fields inside a large focus tie, and the one amid the others stands for them.
        ties = np.argwhere(richness == richness.max())
        row, col = ties[np.linalg.norm(ties - ties.mean(axis=0), axis=1).argmin()]
        centre = (np.array([col, row]) + 0.5) * step_px
        place, in_field = _field(centre, diameter_mm / 2 / pixel_mm, labels.shape)
        class_px = int(has_class[place][in_field].sum())
        if class_px:
            share = class_px / int(is_tissue[place][in_field].sum())
            hot_spots[label] = HotSpot(share, class_px * float(pixel_mm.prod()), *centre.tolist())
    return hot_spots


def _binned(mask: np.ndarray, step_px: np.ndarray) -> np.ndarray:
    """Return the share that a mask fills of each block of `step_px`, a width and a height."""
    width, height = step_px.tolist()
    rows, cols = mask.shape
    padded = np.pad(mask, ((0, -rows % height), (0, -cols % width)))
    by_row = padded.reshape(-1, height, padded.shape[1]).sum(axis=1, dtype=np.int32)
    return by_row.reshape(len(by_row), -1, width).sum(axis=2) / (width * height)


def _field(
    centre: np.ndarray, radii_px: np.ndarray, shape: tuple[int, ...]
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the rows and columns that hold a field, and which pixels there lie in it."""
    left, top = np.maximum(centre - radii_px, 0).astype(int).tolist()
    right, bottom = np.minimum(np.ceil(centre + radii_px), shape[::-1]).astype(int).tolist()
    across = (np.arange(left, right) + 0.5 - centre[0]) / radii_px[0]
    down = (np.arange(top, bottom) + 0.5 - centre[1]) / radii_px[1]
    return (slice(top, bottom), slice(left, right)), np.hypot(across, down[:, None]) <= 1
