"""Tell brightfield colour from grey or fluorescence that is stored as RGB."""

import numpy as np

from wsikit.slides.mosaic import assemble
from wsikit.slides.source import WHITE, Colour, Source

_PATCH_PX = 256
_PATCHES_A_SIDE = 8
_SAMPLES_A_SIDE = 64
_BLACK = 32


def sample_pixels(source: Source) -> np.ndarray:
    """uint8 (N, 3) from patches spread over the coarsest level: cheap at any size of slide."""
    level = max(source.levels, key=lambda level: (level.index, -level.shrink))
    lefts, tops = (
        np.linspace(0, max(side - _PATCH_PX, 0), min(-(-side // _PATCH_PX), _PATCHES_A_SIDE))
        .astype(int)
        .tolist()
        for side in level.size
    )
    width, height = (min(side, _PATCH_PX) for side in level.size)
    step = max(min(width, height) // _SAMPLES_A_SIDE, 1)
    rects = [(left, top, left + width, top + height) for top in tops for left in lefts]
    patches = assemble(source, level, rects)
    return np.concatenate([pixels[::step, ::step].reshape(-1, 3) for _, pixels, _ in patches])


def judge_colour(pixels: np.ndarray) -> Colour:
    """What uint8 (N, 3) pixels show. Blank glass and black borders count as brightfield."""
    red, green, blue = pixels.T
    low, high = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    if (high - low).max() <= 2:
        tones = high[(high > 45) & (high < 215)]
        # A picture has many tones; borders and scan blocks have a few.
        if len(tones) > 0.02 * len(high) and np.bincount(tones).max() < 0.08 * len(tones):
            return "grey"
    scanned = low < WHITE
    low, high = low[scanned], high[scanned]
    if scanned.mean() < 0.5 or high.min() == high.max():
        return "rgb"
    # Transmitted light leaves something in every channel; emitted light sits on black.
    black = high < _BLACK
    if np.count_nonzero(low > 90) > 0.1 * np.count_nonzero(~black):
        return "rgb"
    is_dark = black.mean() > 0.4 or (black.mean() > 0.1 and np.mean(low < 15) > 0.9)
    return "fluorescence" if is_dark else "rgb"
