"""Keep one copy of each nucleus that the windows of neighbouring tiles both saw.

A nucleus belongs to the tile that holds its centre. Two windows may put that centre a little apart,
on either side of the seam, so those near a seam are matched before either is dropped.
"""

import numpy as np

MARGIN_UM = 16
"""How far a window reaches beyond its tile, so that a nucleus of twice this length is whole."""
SEAM_UM = 4
"""How far beyond its tile a window still reports a centre."""

_NETWORK_STRIDE_PX = 32
# As a share of their mean width. The centres of two nuclei that touch are a whole width apart.
_SAME_NUCLEUS = 0.5


def tile_px(window_px: int, mpp: float) -> int:
    """Return the side of a window's tile. Every window then meets the network's grid alike."""
    return int(window_px - 2 * MARGIN_UM / mpp) // _NETWORK_STRIDE_PX * _NETWORK_STRIDE_PX


def depths_in(centres: np.ndarray, boxes: np.ndarray, mpp: np.ndarray) -> np.ndarray:
    """Return how many µm each of (N, 2) centres lies inside its box, which is negative outside."""
    from_start = centres - boxes[..., :2]
    from_end = boxes[..., 2:] - from_start
    across, down = (np.minimum(from_start, from_end) * mpp).T
    return np.minimum(across, down)


def once_each(
    centres_um: np.ndarray, widths_um: np.ndarray, depths_um: np.ndarray, tiles: np.ndarray
) -> np.ndarray:
    """Return bool (N,): which sightings to keep. Of two, it is the one deeper inside its tile.

    The sightings are in the order of their `tiles`, and the earlier one wins a tie.
    """
    from scipy.spatial import KDTree  # It is slow to import.

    near = np.flatnonzero(depths_um < SEAM_UM)
    pairs = KDTree(centres_um[near]).query_pairs(2 * SEAM_UM, output_type="ndarray")
    first, second = near[pairs].T
    distances = np.linalg.norm(centres_um[first] - centres_um[second], axis=1)
    is_same = distances < _SAME_NUCLEUS * (widths_um[first] + widths_um[second]) / 2
    is_same &= tiles[first] != tiles[second]
    first = first[is_same]
    second = second[is_same]

    first_wins = depths_um[first] >= depths_um[second]
    is_kept = depths_um >= 0
    is_kept[np.where(first_wins, first, second)] = True
    is_kept[np.where(first_wins, second, first)] = False
    return is_kept
