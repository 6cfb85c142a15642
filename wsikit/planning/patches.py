"""Choose the few tiles that a measure of a whole slide is taken on."""

import numpy as np


def seeded_sample(size: int, count: int) -> np.ndarray:
    """Return up to `count` different indices below `size`, in order, and the same every time."""
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def middle_boxes(tiles_level0: np.ndarray, size_level0: np.ndarray) -> np.ndarray:
    """Return a box of this size at the middle of each of (N, 4) tiles, on whole pixels."""
    corners = (tiles_level0[:, :2] + (tiles_level0[:, 2:] - size_level0) / 2).round()
    return np.hstack([corners, np.broadcast_to(size_level0, corners.shape)])
