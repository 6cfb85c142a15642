"""Reconcile the tissue mask with the nuclei: dust on glass is none, and pale tissue has them."""

import numpy as np
from scipy import ndimage

from wsikit.results.maps.raster import Placed, Raster

_EDGE_UM = 8
"""How far outside the mask a nucleus at the tissue's edge may lie."""
_MOST_OFF_A_SOUND_MASK = 0.2
# Nuclei that are nearer than this have tissue between them.
_WIDEST_GAP_UM = 80
_FEWEST_TOGETHER = 3


def on_tissue(
    centres_level0: np.ndarray, tissue: Placed, mpp: tuple[float, float], is_dab: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return which of (N, 2) centres lie on tissue, and the mask with any tissue that it missed.

    The mask is trusted for H&E, unless many nuclei lie off it. A counterstain alone is often too
    pale for it, so there any group of nuclei shows tissue.
    """
    mask = tissue.values
    raster = Raster(tissue.box, mask.shape)
    pixel_um = raster.pixel_level0[0] * mpp[0]
    edge_px = round(_EDGE_UM / pixel_um)
    places = raster.places_of(centres_level0)
    is_on_mask = ndimage.maximum_filter(mask, 2 * edge_px + 1).ravel()[places]
    if is_on_mask.all() or (not is_dab and np.mean(~is_on_mask) < _MOST_OFF_A_SOUND_MASK):
        return is_on_mask, mask

    counts = np.bincount(places, minlength=mask.size).astype(np.float32).reshape(mask.shape)
    reach_px = round(_WIDEST_GAP_UM / 2 / pixel_um)
    side_px = 4 * reach_px + 1
    together = ndimage.uniform_filter(counts, side_px, mode="constant").ravel()[places] * side_px**2
    is_kept = is_on_mask | (together.round() >= _FEWEST_TOGETHER)

    has_nucleus = np.zeros(mask.shape, bool)
    has_nucleus.ravel()[places[is_kept & ~is_on_mask]] = True
    grown = ndimage.maximum_filter(has_nucleus, 2 * reach_px + 1)
    return is_kept, mask | ndimage.minimum_filter(grown, 2 * (reach_px - edge_px) + 1)
