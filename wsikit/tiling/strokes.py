"""Find red and violet pen on glass, which have the hues of blood and of nuclei.

At low power, dense tissue is as smooth as ink. Close up it has cells, and ink has nothing.
"""

import numpy as np
from scipy import ndimage

from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide

_PATCH_UM, _PATCH_PX = 32, 16
_PATCHES = 12
_LEAST_STROKE_UM2 = 100_000
_LARGEST_STROKE_SHARE = 0.3
_LEAST_PURPLE = 30
_LARGEST_INK_STEP = 1.5


def find_strokes(slide: Slide, box: Box, tissue: np.ndarray) -> np.ndarray:
    """The separate pieces of a bool (H, W) mask over `box` that are ink wherever one looks."""
    strokes = np.zeros_like(tissue)
    if slide.mpp is None or max(slide.mpp) > _PATCH_UM / _PATCH_PX:
        return strokes
    pixel_level0 = np.divide(box[2:], tissue.shape[::-1])
    patch_level0 = _PATCH_UM / np.array(slide.mpp)
    least_px = _LEAST_STROKE_UM2 / np.prod(pixel_level0 * slide.mpp)
    rim_px = 2 * int(max(patch_level0 / pixel_level0)) + 3
    pieces, _ = ndimage.label(tissue)
    for number, place in enumerate(ndimage.find_objects(pieces), start=1):
        piece = pieces[place] == number
        if not least_px < np.count_nonzero(piece) < _LARGEST_STROKE_SHARE * tissue.size:
            continue
        rows, cols = np.nonzero(ndimage.minimum_filter(piece, rim_px, mode="constant"))
        chosen = np.random.default_rng(0).permutation(len(rows))[:_PATCHES]
        centres = np.column_stack([cols[chosen] + place[1].start, rows[chosen] + place[0].start])
        corners = box[:2] + (centres + 0.5) * pixel_level0 - patch_level0 / 2
        patches = (slide.overview(Box(*it, *patch_level0), (_PATCH_PX,) * 2)[0] for it in corners)
        if len(corners) and all(map(is_ink, patches)):
            strokes[place] |= piece
    return strokes


def is_ink(patch: np.ndarray) -> bool:
    """Whether uint8 (H, W, 3) at 2 µm/px is strongly red or violet, and has no detail."""
    red, green, blue = patch.mean((0, 1))
    light = patch.mean(-1)
    step = max(np.abs(np.diff(light, axis=axis)).mean() for axis in (0, 1))
    return bool((red + blue) / 2 - green > _LEAST_PURPLE and step < _LARGEST_INK_STEP)
