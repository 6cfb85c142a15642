"""Find fat by its net of membranes, which are too faint to count as stained one pixel at a time.

A membrane is a thin line that is both darker and pinker than what lies beside it. Dust, bubbles and
scratches are darker and not pinker. Fat is a wide region in which no point is far from a membrane.
"""

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import morphology

from wsikit.tiling.detection import INK_HALO_UM, grown, odd_px, shrunk
from wsikit.tiling.discs import closed_by_disc, grown_by_disc, opened_by_disc, smoothly_resized

_WORKING_MPP = 8
_COARSEST_MPP = 20
_WIDEST_MEMBRANE_UM = 40
_HUE_SURROUND_UM = 72
_HUE_REACH_UM = 80
_CELL_RADIUS_UM = 70
_LOBULE_RADIUS_UM = 120
_SEAM_RADIUS_UM = 50
_LARGEST_HOLE_UM2 = 30_000
_LEAST_MISSED_UM2 = 100_000
_LEAST_MISSED_SHARE = 0.1
_LEAST_MEMBRANE_SHARE = 0.06
# These are in the steps of a uint8 picture.
_LEAST_DEPTH = 2
_LEAST_PINK = 1
_SOLID_DARKNESS = 25

_NOISE_MEANS = 3
_QUIET_PERCENTILE = 20
_SAMPLING_STEP = 3
_BLOCK_PX = 5


def find_fat(picture: np.ndarray, tissue: np.ndarray, ink: np.ndarray, mpp: float) -> np.ndarray:
    """Return bool (H, W): the lobules of fat of which the mask `tissue` misses a good part.

    `picture` is uint8 (H, W, 3) with pixels of `mpp` µm. The fat keeps clear of the mask `ink`.
    """
    if mpp > _COARSEST_MPP or (~tissue).sum() * mpp**2 < _LEAST_MISSED_UM2:
        return np.zeros_like(tissue)
    covered = grown(ink, odd_px(INK_HALO_UM, mpp))
    factor = max(round(_WORKING_MPP / mpp), 1)
    small = np.asarray(Image.fromarray(picture).reduce(factor))
    sampled = np.s_[::factor, ::factor]
    lines, membranes = _lines(small, tissue[sampled], covered[sampled], mpp * factor)
    # Lobules are wide, so half the resolution will do.
    coarse_tissue = tissue[:: 2 * factor, :: 2 * factor]
    has_line = _block_means(lines, 2) > 0
    fat = _lobules(has_line, _block_means(membranes, 2), coarse_tissue, 2 * mpp * factor)
    if not fat.any():
        return np.zeros_like(tissue)
    return smoothly_resized(fat, tissue.shape) & ~covered


def _lobules(
    lines: np.ndarray, membrane_shares: np.ndarray, tissue: np.ndarray, mpp: float
) -> np.ndarray:
    """Return the wide nets of lines that hold enough membranes, joined to the tissue beside."""
    # The faintest membranes show no hue, so a line counts if one that does is near.
    lines = lines & grown_by_disc(membrane_shares > 0, _HUE_REACH_UM / mpp)
    hole_px = int(_LARGEST_HOLE_UM2 / mpp**2)
    net = closed_by_disc(lines, _CELL_RADIUS_UM / mpp)
    net = morphology.remove_small_holes(net, max_size=hole_px)
    net = opened_by_disc(net, _LOBULE_RADIUS_UM / mpp)
    if not (net & ~tissue).any():
        return np.zeros_like(tissue)

    labels, count = ndimage.label(net)
    areas = np.bincount(labels[net], minlength=count + 1)
    membrane_areas = np.bincount(labels[net], membrane_shares[net], minlength=count + 1)
    missed_areas = np.bincount(labels[net & ~tissue], minlength=count + 1)
    is_fat = membrane_areas > _LEAST_MEMBRANE_SHARE * areas
    # Loose stroma is a net too. The mask has that already, and its edge must stay where it is.
    is_fat &= missed_areas > np.maximum(_LEAST_MISSED_SHARE * areas, _LEAST_MISSED_UM2 / mpp**2)
    fat = is_fat[labels]
    if not fat.any():
        return fat

    joined = closed_by_disc(fat | tissue, _SEAM_RADIUS_UM / mpp)
    joined = morphology.remove_small_holes(joined, max_size=hole_px)
    return joined & grown_by_disc(fat, _LOBULE_RADIUS_UM / mpp)


def _lines(
    picture: np.ndarray, tissue: np.ndarray, covered: np.ndarray, mpp: float
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the thin lines away from solid tissue and ink, and those of them that are pink."""
    red, green, blue = np.moveaxis(picture, 2, 0).copy()
    sampled = np.s_[::_SAMPLING_STEP, ::_SAMPLING_STEP]
    is_glass = ~(tissue | covered)[sampled]
    if not is_glass.any():
        return np.zeros_like(tissue), np.zeros_like(tissue)

    width_px = max(odd_px(_WIDEST_MEMBRANE_UM, mpp), 3)
    ground = shrunk(grown(green, width_px), width_px)
    depth = ground - green
    is_line = depth > max(_LEAST_DEPTH, _noise(depth[sampled], is_glass))

    # This is the sum of twice the purple over 3 × 3 pixels, since JPEG keeps hue only coarsely.
    purple = _summed_3x3(red.astype(np.int16) + blue - green - green)
    surround_px = odd_px(_HUE_SURROUND_UM, mpp)
    pink = purple - grown(shrunk(purple, surround_px), surround_px)
    is_pink = pink > max(2 * 9 * _LEAST_PINK, _noise(pink[sampled], is_glass))

    is_solid = ground < np.median(ground[sampled][is_glass]) - _SOLID_DARKNESS
    is_line &= ~grown(is_solid | covered, width_px)
    return is_line, is_line & is_pink


def _noise(heights: np.ndarray, is_glass: np.ndarray) -> float:
    """Return a height that the noise of the glass seldom reaches.

    Much of what passes for glass may be fat, so it goes by the quieter blocks. Those that are
    wholly flat were not scanned, and have no say.
    """
    means = _block_means(heights, _BLOCK_PX)
    means = means[(_block_means(is_glass, _BLOCK_PX) == 1) & (means > 0)]
    return _NOISE_MEANS * float(np.percentile(means, _QUIET_PERCENTILE)) if len(means) else 0


def _block_means(plane: np.ndarray, side_px: int) -> np.ndarray:
    return np.asarray(Image.fromarray(plane.astype(np.float32)).reduce(side_px))


def _summed_3x3(plane: np.ndarray) -> np.ndarray:
    padded = np.pad(plane, 1, mode="edge")
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
