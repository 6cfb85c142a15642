"""Find where a section is folded over itself, in a low-power picture.

Two layers absorb twice as much as one, whatever the tissue. A fold is therefore a band along both
of whose edges the optical density doubles, for longer and straighter than anything that grows.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from wsikit.stain.macenko import Vector, optical_density
from wsikit.stain.tint import CLEAR_GLASS

_WORKING_MPP = 14
_MOST_PIXELS = 700_000
_DIRECTIONS = 18
_LENGTH_UM = 600
_WIDEST_UM = 600
_EDGE_PX = 2
_LEAST_DENSITY = 0.06
_LEAST_RATIO, _LARGEST_RATIO = 1.35, 3.2
# Two layers double every channel alike. Epithelium beside stroma is bluer as well as darker.
_LARGEST_CHANGE_OF_HUE = 0.12
_LEAST_DOUBLED_SHARE = 0.72


def find_folds(
    picture: np.ndarray, tissue: np.ndarray, mpp: float, glass: Vector | None = None
) -> np.ndarray:
    """Return a bool (H, W) mask of the folds that have tissue on both sides.

    Parameters
    ----------
    picture : numpy.ndarray
        uint8 (H, W, 3), with pixels of `mpp` µm.
    tissue : numpy.ndarray
        bool (H, W). Only what lies in it is looked at.
    glass : tuple, optional
        The colour of the bare glass.
    """
    folds = np.zeros_like(tissue)
    if not tissue.any():
        return folds
    [place] = ndimage.find_objects(tissue.view(np.uint8))
    height, width = tissue[place].shape
    if math.hypot(height, width) * mpp < _LENGTH_UM:
        return folds
    shrink = max(_WORKING_MPP / mpp, math.sqrt(height * width / _MOST_PIXELS), 1)
    size_px = math.ceil(width / shrink), math.ceil(height / shrink)
    small = Image.fromarray(picture[place]).resize(size_px, Image.Resampling.BILINEAR)
    on_tissue = np.asarray(Image.fromarray(tissue[place]).resize(size_px))
    density = optical_density(np.asarray(small)) - optical_density(np.array(glass or CLEAR_GLASS))
    darkness = density.mean(-1)
    darkness[~on_tissue | (darkness < _LEAST_DENSITY)] = np.nan
    found = _bands(np.log(darkness), density[..., 0] / darkness / 3, mpp * shrink)
    folds[place] = np.asarray(Image.fromarray(found).resize((width, height)))
    return folds & tissue


def _bands(log_darkness: np.ndarray, red_share: np.ndarray, mpp: float) -> np.ndarray:
    """Return the bool (H, W) bands of doubled density, in any direction. Glass is NaN."""
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in (log_darkness, red_share)]
    height, width = log_darkness.shape
    bands = np.zeros((height, width), bool)
    for degrees in np.linspace(0, 180, _DIRECTIONS, endpoint=False):
        turned = [np.asarray(plane.rotate(degrees, expand=True, fillcolor=np.nan)) for plane in planes]
        level = _level_bands(turned[0], turned[1], mpp)
        if level.any():
            back = np.asarray(Image.fromarray(level).rotate(-degrees, expand=True))
            top, left = (len(back) - height) // 2, (back.shape[1] - width) // 2
            bands |= back[top : top + height, left : left + width]
    return bands


def _level_bands(log_darkness: np.ndarray, red_share: np.ndarray, mpp: float) -> np.ndarray:
    """Return the bool (H, W) bands that run along the rows."""
    bands = np.zeros(log_darkness.shape, bool)
    length_px, widest_px = round(_LENGTH_UM / mpp), round(_WIDEST_UM / mpp)
    span = 2 * _EDGE_PX
    step = log_darkness[span:] - log_darkness[:-span]
    is_doubling = np.abs(red_share[span:] - red_share[:-span]) < _LARGEST_CHANGE_OF_HUE
    is_doubling &= (np.abs(step) > math.log(_LEAST_RATIO)) & (np.abs(step) < math.log(_LARGEST_RATIO))
    signs = np.where(is_doubling, np.sign(step), 0)
    # 1 where the density doubles all along a line, and -1 where it halves.
    agreement = ndimage.uniform_filter1d(signs, length_px, axis=1, mode="constant")
    lower_edges = agreement < -_LEAST_DOUBLED_SHARE
    for row, column in np.argwhere(agreement > _LEAST_DOUBLED_SHARE):
        below = lower_edges[row : row + widest_px, column]
        if below.any():
            top = row + _EDGE_PX
            bands[top : top + below.argmax() + 1, column] = True
    return ndimage.maximum_filter1d(bands, length_px, axis=1) if bands.any() else bands
