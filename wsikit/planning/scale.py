"""Check a slide's resolution against the size and the texture of its tissue."""

import numpy as np
from scipy import ndimage

from wsikit.planning.patches import middle_boxes, seeded_sample
from wsikit.results.flags import Flag
from wsikit.slides import resolution
from wsikit.slides.slide import Slide
from wsikit.tiling.grid import TileGrid
from wsikit.tiling.windows import read_boxes

# The glass of a whole mount is 75 × 50 mm, and of the largest 150 × 100.
_LONGEST_TISSUE_MM = 150
_LONGEST_USUAL_TISSUE_MM = 76
_PATCHES = 96
_FEWEST_PATCHES = 16
_PATCH_PX = 96
_PATCH_MPP = 0.5
_COARSEST_JUDGED_MPP = 1.1
_LIGHTEST_TISSUE = 195
_GRAIN_SIGMAS_UM = 0.35, 0.7
_NUCLEUS_SIGMAS_UM = 1.4, 2.8
# Chosen on colon, breast, skin and lymph node. At its true resolution, dense tumour has a grain
# of up to 0.55, and the nuclei in finely fibrous tissue stand out by a density of 0.36 or more.
_MOST_GRAIN = 0.8
_LEAST_NUCLEI = 0.3
# Even debris has spots of 0.3. With none at all, any grain will do that shows the image is sharp.
_NO_SPOTS = 0.22
_LEAST_SHARP_GRAIN = 0.35
_JUDGED_SHARE = 0.25
# In grey levels. It keeps the noise of black pixels from counting as contrast.
_BLACK_OFFSET = 8
_ADVICE = "Give each slide its own resolution, in the mpp column of a table."


def resolution_doubts(slide: Slide, grid: TileGrid) -> tuple[list[Flag], list[str]]:
    """Return the flags and the notes for a resolution that is a default, or that looks absurd."""
    if slide.mpp is None:
        return [], []
    notes = []
    used = resolution.describe(slide.mpp)
    is_given = slide.mpp != slide.reader.mpp
    is_default = resolution.is_default(slide.mpp) and slide.given_mpp is None
    length_mm = _tissue_length_mm(grid, slide.mpp)
    if length_mm > (_LONGEST_USUAL_TISSUE_MM if is_given else _LONGEST_TISSUE_MM):
        notes.append(
            f"At {used} the tissue is {length_mm:,.0f} mm long, which is more than a glass slide "
            f"holds. {_ADVICE}"
        )
    elif (is_given or is_default) and is_too_fine(slide, grid):
        notes.append(
            f"At {used} the tissue has a fine grain and no nuclei, so its pixels may be several "
            f"times as wide. {_ADVICE}"
        )
    flags = [Flag.DOUBTFUL_RESOLUTION] if notes or is_default else []
    return flags, notes


def is_too_fine(slide: Slide, grid: TileGrid) -> bool:
    """Return whether the haematoxylin has much fine grain, and no spots of a nucleus's size.

    That is how tissue looks when its pixels are several times as wide as they are said to be.
    """
    patches = _tissue_patches(slide, grid)
    if len(patches) < _FEWEST_PATCHES:
        return False
    from skimage.color import hed_from_rgb

    density = -np.log((patches.astype(np.float32) + _BLACK_OFFSET) / (255 + _BLACK_OFFSET))
    haematoxylin = density @ hed_from_rgb[:, 0].astype(np.float32)
    # Where there is most haematoxylin, there should be nuclei.
    darkest_first = np.argsort(-np.median(haematoxylin, axis=(1, 2)))
    haematoxylin = haematoxylin[darkest_first[: round(_JUDGED_SHARE * len(patches))]]
    fine = _band(haematoxylin, _GRAIN_SIGMAS_UM)
    spots = _band(haematoxylin, _NUCLEUS_SIGMAS_UM)
    each_patch = 1, 2
    grain = (fine**2).mean(each_patch) / np.maximum((spots**2).mean(each_patch), 1e-9)
    nuclei = spots.max(each_patch)
    if np.median(nuclei) < _NO_SPOTS:
        return bool(np.median(grain) > _LEAST_SHARP_GRAIN)
    return bool(np.median(grain) > _MOST_GRAIN and np.median(nuclei) < _LEAST_NUCLEI)


def _tissue_patches(slide: Slide, grid: TileGrid) -> np.ndarray:
    """Return uint8 (N, H, W, 3) from a seeded sample of tiles, or none if nuclei cannot show."""
    if slide.mpp is None or max(slide.mpp) > _COARSEST_JUDGED_MPP or len(grid) < _FEWEST_PATCHES:
        return np.zeros((0, _PATCH_PX, _PATCH_PX, 3), np.uint8)
    tiles = grid.select(seeded_sample(len(grid), _PATCHES))
    boxes = middle_boxes(tiles.boxes_level0, _PATCH_PX * _PATCH_MPP / np.array(slide.mpp))
    patches, readable = read_boxes(slide, boxes, (_PATCH_PX, _PATCH_PX))
    is_tissue = np.median(patches[..., 1], axis=(1, 2)) < _LIGHTEST_TISSUE
    return patches[readable & is_tissue]


def _band(patches: np.ndarray, sigmas_um: tuple[float, float]) -> np.ndarray:
    """Return the difference of two Gaussian blurs of (N, H, W) patches."""
    narrow, wide = (
        ndimage.gaussian_filter(patches, sigma / _PATCH_MPP, axes=(1, 2)) for sigma in sigmas_um
    )
    return narrow - wide


def _tissue_length_mm(grid: TileGrid, mpp: tuple[float, float]) -> float:
    """Return the longer side of the rows and columns that hold tissue, so glass does not count."""
    rows, cols = (len(np.unique(cells)) for cells in grid.cells.T)
    return float(np.max(np.multiply((cols, rows), grid.stride_level0) * mpp)) / 1000
