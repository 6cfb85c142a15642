"""Tell brightfield colour from grey or fluorescence that is stored as RGB."""

import math

import numpy as np

from wsikit.slides.colours.depth import WHITE
from wsikit.slides.mosaic import Rect, assemble
from wsikit.slides.reader import ColourMode, Level, Reader, coarsest

_PATCH_PX = 256
_PATCHES_A_SIDE = 8
_SAMPLES_A_SIDE = 64

# Brightness and chroma are in 8-bit steps.
_MOST_GREY_CHROMA = 2
_MID_TONES = 45, 215
_LEAST_MID_TONE_SHARE = 0.02
_MOST_SHARE_OF_ONE_TONE = 0.08

_LEAST_SCANNED_SHARE = 0.5
_BLACK = 32
_GROUND_NOISE = 12
_DARK_SHARE = 0.4
# Less dark ground is enough where nearly every pixel has a channel that is all but empty.
_DARK_SHARE_IF_PURE = 0.1
_EMPTY_CHANNEL = 15
_LEAST_PURE_SHARE = 0.9
_DIMMEST_GLASS = 90
_GLASS_OVER_GROUND = 45
_LEAST_GLASS_SHARE = 0.1

_MOST_GROUND_CHROMA = 20
_LEAST_GROUND_SHARE = 0.4
_BRIGHTEST_GROUND = 128
_LEAST_PEAK_OVER_GROUND = 40

_LEAST_INNER_SHARE = 0.6
_LEAST_STAIN_PALENESS = 0.15
_DIMMEST_FIELD = 45
_MOST_GREEN_SHARE = 0.2


def spread_patches(level: Level) -> list[Rect]:
    """Return rectangles of one size all over a level, which are cheap to read from any slide."""
    lefts, tops = (_spread_starts(side) for side in level.size)
    width, height = (min(side, _PATCH_PX) for side in level.size)
    return [(left, top, left + width, top + height) for top in tops for left in lefts]


def sample_pixels(reader: Reader) -> np.ndarray:
    """Return thinned patches of the coarsest level, as uint8 (N, H, W, 3)."""
    level = coarsest(reader.levels)
    step = max(min(*level.size, _PATCH_PX) // _SAMPLES_A_SIDE, 1)
    patches = assemble(reader, level, spread_patches(level))
    return np.stack([pixels[::step, ::step] for _, pixels, _ in patches])


def judge_colour(patches: np.ndarray) -> ColourMode:
    """Return what uint8 (N, H, W, 3) show. Blank glass and black borders count as brightfield."""
    red, green, blue = np.moveaxis(patches, 3, 0)
    low = np.minimum(np.minimum(red, green), blue)
    high = np.maximum(np.maximum(red, green), blue)
    if _is_grey_picture(low, high):
        return "grey"
    return "fluorescence" if _glows_in_the_dark(low, high, green) else "rgb"


def _spread_starts(side_px: int) -> list[int]:
    """Return where the patches start along one side of a level."""
    count = min(math.ceil(side_px / _PATCH_PX), _PATCHES_A_SIDE)
    return np.linspace(0, max(side_px - _PATCH_PX, 0), count).astype(int).tolist()


def _is_grey_picture(low: np.ndarray, high: np.ndarray) -> bool:
    """Return whether pixels, given by their lowest and highest channel, show a picture in grey."""
    if (high - low).max() > _MOST_GREY_CHROMA:
        return False
    tones = high[(high > _MID_TONES[0]) & (high < _MID_TONES[1])]
    if len(tones) <= _LEAST_MID_TONE_SHARE * high.size:
        return False
    # A picture has many tones; borders and scan blocks have a few.
    return bool(np.bincount(tones).max() < _MOST_SHARE_OF_ONE_TONE * len(tones))


def _glows_in_the_dark(low: np.ndarray, high: np.ndarray, green: np.ndarray) -> bool:
    """Return whether pixels show emitted light, which sits on a dark ground.

    Transmitted light leaves something in every channel.
    """
    scanned = low < WHITE
    if scanned.mean() < _LEAST_SCANNED_SHARE or high[scanned].min() == high[scanned].max():
        return False
    ground = _ground(low[scanned], high[scanned])
    lit = scanned & (high >= max(_BLACK, ground + _GROUND_NOISE))
    dark_share = 1 - lit.sum() / scanned.sum()
    is_pure = np.mean(low[scanned] < _EMPTY_CHANNEL) > _LEAST_PURE_SHARE
    if dark_share <= (_DARK_SHARE_IF_PURE if is_pure else _DARK_SHARE):
        return False
    is_glass = low[lit] > max(_DIMMEST_GLASS, ground + _GLASS_OVER_GROUND)
    if np.count_nonzero(is_glass) > _LEAST_GLASS_SHARE * lit.sum():
        return False
    return not _is_lit_field(lit, low, high, green)


def _ground(low: np.ndarray, high: np.ndarray) -> float:
    """Return the level of a flat, grey ground that a camera's offset lifts above black, or 0."""
    ground, peak = np.quantile(high, (0.1, 0.995))
    is_ground = (high < ground + _GROUND_NOISE) & (high - low < _MOST_GROUND_CHROMA)
    is_flat = is_ground.mean() > _LEAST_GROUND_SHARE
    if is_flat and ground < _BRIGHTEST_GROUND and peak > ground + _LEAST_PEAK_OVER_GROUND:
        return float(ground)
    return 0


def _is_lit_field(lit: np.ndarray, low: np.ndarray, high: np.ndarray, green: np.ndarray) -> bool:
    """Return whether the dark only surrounds the picture, as an eyepiece's stop or a border does.

    Glowing cells have dark between them, or else colours that are purer or greener than a stain's.
    """
    # The lit pixels whose four neighbours are lit too.
    inner = lit[:, 1:-1, 1:-1] & lit[:, :-2, 1:-1] & lit[:, 2:, 1:-1]
    inner &= lit[:, 1:-1, :-2] & lit[:, 1:-1, 2:]
    return bool(
        inner.sum() > _LEAST_INNER_SHARE * lit.sum()
        and np.median(low[lit] / high[lit]) > _LEAST_STAIN_PALENESS
        and np.median(high[lit]) > _DIMMEST_FIELD
        and np.mean(green[lit] == high[lit]) < _MOST_GREEN_SHARE
    )
