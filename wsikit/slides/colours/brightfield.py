"""Tell brightfield colour from grey or fluorescence that is stored as RGB."""

import numpy as np

from wsikit.slides.colours.depth import WHITE
from wsikit.slides.mosaic import Rect, assemble
from wsikit.slides.reader import Colour, Level, Reader, coarsest

_PATCH_PX = 256
_PATCHES_A_SIDE = 8
_SAMPLES_A_SIDE = 64
_BLACK = 32


def spread_patches(level: Level) -> list[Rect]:
    """Rectangles of one size all over a level: cheap to read at any size of slide."""
    lefts, tops = (
        np.linspace(0, max(side - _PATCH_PX, 0), min(-(-side // _PATCH_PX), _PATCHES_A_SIDE))
        .astype(int)
        .tolist()
        for side in level.size
    )
    width, height = (min(side, _PATCH_PX) for side in level.size)
    return [(left, top, left + width, top + height) for top in tops for left in lefts]


def sample_pixels(reader: Reader) -> np.ndarray:
    """uint8 (N, H, W, 3): thinned patches of the coarsest level."""
    level = coarsest(reader.levels)
    step = max(min(*level.size, _PATCH_PX) // _SAMPLES_A_SIDE, 1)
    patches = assemble(reader, level, spread_patches(level))
    return np.stack([pixels[::step, ::step] for _, pixels, _ in patches])


def judge_colour(patches: np.ndarray) -> Colour:
    """What uint8 (N, H, W, 3) patches show. Blank glass and black borders count as brightfield."""
    red, green, blue = np.moveaxis(patches, 3, 0)
    low, high = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    if (high - low).max() <= 2:
        tones = high[(high > 45) & (high < 215)]
        # A picture has many tones; borders and scan blocks have a few.
        if len(tones) > 0.02 * high.size and np.bincount(tones).max() < 0.08 * len(tones):
            return "grey"
    scanned = low < WHITE
    if scanned.mean() < 0.5:
        return "rgb"
    # Transmitted light leaves something in every channel; emitted light sits on a dark ground.
    ground = _ground(low[scanned], high[scanned])
    lit = scanned & (high >= max(_BLACK, ground + 12))
    dark_share = 1 - lit.sum() / scanned.sum()
    is_dark = dark_share > 0.4 or (dark_share > 0.1 and np.mean(low[scanned] < 15) > 0.9)
    has_glass = np.count_nonzero(low[lit] > max(90, ground + 45)) > 0.1 * lit.sum()
    if not is_dark or has_glass or high[scanned].min() == high[scanned].max():
        return "rgb"
    return "rgb" if _is_lit_field(lit, low, high, green) else "fluorescence"


def _ground(low: np.ndarray, high: np.ndarray) -> float:
    """The level of a flat, grey ground that a camera's offset lifts above black, or else 0."""
    ground, peak = np.quantile(high, (0.1, 0.995))
    is_flat = np.mean((high < ground + 12) & (high - low < 20)) > 0.4
    return float(ground) if is_flat and ground < 128 and peak > ground + 40 else 0


def _is_lit_field(lit: np.ndarray, low: np.ndarray, high: np.ndarray, green: np.ndarray) -> bool:
    """Whether the dark only surrounds the picture, as an eyepiece's stop or a border does.

    Glowing cells have dark between them, or else colours that are purer or greener than a stain's.
    """
    inner = lit[:, 1:-1, 1:-1] & lit[:, :-2, 1:-1] & lit[:, 2:, 1:-1]
    inner &= lit[:, 1:-1, :-2] & lit[:, 1:-1, 2:]
    return bool(
        inner.sum() > 0.6 * lit.sum()
        and np.median(low[lit] / high[lit]) > 0.15
        and np.median(high[lit]) > 45
        and np.mean(green[lit] == high[lit]) < 0.2
    )
