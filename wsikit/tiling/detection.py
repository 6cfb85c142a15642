"""Tell tissue from glass, ink and scanning marks in a low-power picture.

Tissue is what absorbs light as a stain does, measured against the glass. No threshold is fitted
to the picture's histogram, as Otsu's is, so a field with no glass is not cut in half.
Pictures here are float32 (3, H, W), scaled so that glass is 255 in every channel. Brightness, hue
and contrast are in the steps of that scale.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import morphology

INK_HALO_UM = 40
"""The side of the square round each point of ink that is left out of the tissue."""

_DENOISE_UM = 3
_TEXTURE_UM = 40
_INK_WIDTH_UM = 24
_INK_FRINGE_WIDTHS = 25
_FADE_STEP_UM = 4
_FAT_CELL_UM = 100
_THINNEST_TISSUE_UM = 16
_LARGEST_HOLE_UM2 = 20_000
_LARGEST_DUST_UM2 = 300
_LARGEST_SPECK_UM2 = 2_500
_LARGEST_INK_SHARE = 0.3
_FAINT_CONTRAST = 8
_CELL_CONTRAST = 25
_BARE_CONTRAST = 5
_LEAST_BARE_SHARE = 0.005
_UNSCANNED = 250
_DIMMEST_GLASS = 70
_BRIGHTER_THAN_GLASS = 260
# In a small picture the areas above are capped at these shares of it.
_LARGEST_HOLE_SHARE = 0.25
_LARGEST_DUST_SHARE = 0.015
_LARGEST_SPECK_SHARE = 0.01

_SAMPLED_PIXELS = 100_000
_BRIGHTEST_RANGE = 10
_LEAST_TISSUE_DARKNESS = 20
_NEARLY_WHITE = 254
_DIMMEST_NEUTRAL_GLASS = 150
_LARGEST_NEUTRAL_TINT = 14
_LEAST_STAIN_PURPLE = 25
_DIMMEST_SHADED_GLASS = 190
_MOST_GLASS_DARKNESS = 25
_LEAST_NOISE_PIXELS = 1000
_LIGHTEST_INK = 205
_LIGHTEST_BLACK = 90
_MOST_FADE_RINGS = 100
_RISEN_SHARE = 0.9


class Detection(NamedTuple):
    """Bool (H, W) masks, and the colour of the glass if any lies bare."""

    tissue: np.ndarray
    pen: np.ndarray
    obscured: np.ndarray
    """Coloured pen, and the black round a scan or a microscope's round field."""
    glass: tuple[float, float, float] | None


def detect_tissue(picture: np.ndarray, mpp: float, strokes: np.ndarray | bool = False) -> Detection:
    """Find the tissue, pen and glass in a uint8 (H, W, 3) picture with pixels of `mpp` µm.

    `strokes` is a bool (H, W) of pen that was found by other means.
    """
    rgb = np.moveaxis(picture, 2, 0).astype(np.float32, order="C")
    ndimage.uniform_filter(rgb, odd_px(_DENOISE_UM, mpp), output=rgb, axes=(1, 2))
    texture_px = max(odd_px(_TEXTURE_UM, mpp), 3)
    contrast = _contrast(rgb, texture_px)
    bare = _bare_glass(rgb, contrast, texture_px)
    gains = 255 / (_likely_glass(rgb) if bare is None else bare)
    rgb *= gains[:, None, None]
    contrast *= gains.mean()
    # Unscanned white would take on the opposite of the tint.
    np.minimum(rgb, 255, out=rgb, where=rgb.mean(axis=0) > _BRIGHTER_THAN_GLASS)
    stained = _stained(rgb, contrast > _FAINT_CONTRAST)

    ink_width_px = odd_px(_INK_WIDTH_UM, mpp)
    ink = _coloured_ink(rgb, ink_width_px)
    if ink.mean() > _LARGEST_INK_SHARE:
        # So much is no pen stroke. Where it shows cells, it is a blue or green stain.
        stained |= ink
        ink = opened(ink & (contrast < _CELL_CONTRAST), ink_width_px)
    black = opened(_black(rgb), ink_width_px)
    black_pen = _away_from_edges(black)
    surround = _with_fade(black & ~black_pen, rgb, odd_px(_FADE_STEP_UM, mpp))
    covered = grown(ink | black | strokes, odd_px(INK_HALO_UM, mpp)) | surround
    stained &= ~_shaded_glass(rgb, contrast, stained)
    del rgb, contrast  # They are large, and the rest needs only masks.

    tissue = _filled_in(stained, covered, mpp)
    glass = None if bare is None else tuple(bare.round().tolist())
    return Detection(tissue, ink | black_pen, ink | surround, glass)


def odd_px(length_um: float, mpp: float) -> int:
    """Return a length as an odd number of pixels, for the side of a filter."""
    return 2 * int(length_um / mpp / 2) + 1


def _filled_in(stained: np.ndarray, covered: np.ndarray, mpp: float) -> np.ndarray:
    """Return whole pieces of tissue from the stained pixels: with fat and holes, without dust."""

    def area_px(area_um2: float, largest_share: float) -> int:
        return int(min(area_um2 / mpp**2, stained.size * largest_share))

    dust_px = area_px(_LARGEST_DUST_UM2, _LARGEST_DUST_SHARE)
    hole_px = area_px(_LARGEST_HOLE_UM2, _LARGEST_HOLE_SHARE)
    speck_px = area_px(_LARGEST_SPECK_UM2, _LARGEST_SPECK_SHARE)
    tissue = morphology.remove_small_objects(stained & ~covered, max_size=dust_px, connectivity=2)
    # Fat is a net of thin membranes round cells as clear as glass.
    tissue = _closed(tissue, odd_px(_FAT_CELL_UM, mpp))
    tissue = morphology.remove_small_holes(tissue, max_size=hole_px)
    tissue = opened(tissue & ~covered, odd_px(_THINNEST_TISSUE_UM, mpp))
    return morphology.remove_small_objects(tissue, max_size=speck_px)


def _bare_glass(rgb: np.ndarray, contrast: np.ndarray, texture_px: int) -> np.ndarray | None:
    """Return the colour, whatever its tint, of the brightest part if that is featureless.

    Pure white is passed over as unscanned, unless the tissue borders more of it than of the tint.
    """
    step = _sampling_step(rgb)
    reach_px = 2 * (texture_px // step) + 3
    pixels = rgb[:, ::step, ::step]
    flat = contrast[::step, ::step] < _BARE_CONTRAST
    light = pixels.mean(axis=0)
    white = pixels.min(axis=0) >= _UNSCANNED
    scanned = ~grown(white, reach_px)
    if not scanned.any():
        return None
    brightest = scanned & (light >= np.percentile(light[scanned], 99) - _BRIGHTEST_RANGE)
    bare = brightest & flat
    if bare.mean() < _LEAST_BARE_SHARE or bare.sum() < brightest.sum() / 4:
        return None
    glass = np.median(pixels[:, bare], axis=1)
    tissue = scanned & ~flat & (light < glass.mean() - _LEAST_TISSUE_DARKNESS)
    beside_tissue = grown(tissue, 2 * reach_px + 1)
    if (white & beside_tissue).sum() > (brightest & beside_tissue).sum():
        return None
    return glass if glass.min() > max(_DIMMEST_GLASS, glass.max() / 2) else None


def _likely_glass(rgb: np.ndarray) -> np.ndarray:
    """Return the colour of the brightest part, or white if that is a stain's pink or purple."""
    step = _sampling_step(rgb)
    pixels = rgb[:, ::step, ::step].reshape(3, -1)
    # Pure white may be padding, beside glass with a slight tint.
    glass = _brightest(pixels[:, pixels.min(axis=0) < _NEARLY_WHITE])
    if glass.min() > _DIMMEST_NEUTRAL_GLASS and np.ptp(glass) <= _LARGEST_NEUTRAL_TINT:
        return glass
    glass = _brightest(pixels)
    red, green, blue = glass
    is_stain = (red + blue) / 2 - green > _LEAST_STAIN_PURPLE and red > green
    if is_stain or glass.min() < _DIMMEST_GLASS:
        return np.full(3, 255, np.float32)
    return glass


def _sampling_step(rgb: np.ndarray) -> int:
    return max(int((rgb[0].size / _SAMPLED_PIXELS) ** 0.5), 1)


def _shaded_glass(rgb: np.ndarray, contrast: np.ndarray, stained: np.ndarray) -> np.ndarray:
    """Return where a tint deepens with no edge, as uneven mounting medium does. Tissue has one."""
    smooth = (contrast < _FAINT_CONTRAST) & (rgb.min(axis=0) > _DIMMEST_SHADED_GLASS)
    labels, count = ndimage.label(smooth)
    clear_areas = np.bincount(labels[smooth & ~stained], minlength=count + 1)
    stained_areas = np.bincount(labels[smooth & stained], minlength=count + 1)
    return (clear_areas > stained_areas)[labels]


def _brightest(pixels: np.ndarray) -> np.ndarray:
    """Return the usual colour of the brightest of (3, N) pixels."""
    if not pixels.size:
        return np.zeros(3, np.float32)
    light = pixels.mean(axis=0)
    is_brightest = light >= np.percentile(light, 99) - _BRIGHTEST_RANGE
    return np.median(pixels[:, is_brightest], axis=1)


def _contrast(rgb: np.ndarray, side_px: int) -> np.ndarray:
    """Return the range of brightness around each pixel."""
    light = ndimage.uniform_filter(rgb.mean(0), 3)
    return grown(light, side_px) - shrunk(light, side_px)


def _stained(rgb: np.ndarray, textured: np.ndarray) -> np.ndarray:
    """Return what is purple, pink or brown. A faint hue counts only where it has texture."""
    red, green, blue = rgb
    darkness = 255 - rgb.mean(axis=0)
    purple = (red + blue) / 2 - green
    noise = _noise(purple[::2, ::2][darkness[::2, ::2] < _MOST_GLASS_DARKNESS])

    def exceeds(hue: np.ndarray, *, share_of_darkness: float, least: float) -> np.ndarray:
        return hue > np.maximum(share_of_darkness * darkness, max(least, noise))

    clear_purple = exceeds(purple, share_of_darkness=0.15, least=14)
    brown = exceeds(red - blue, share_of_darkness=0.2, least=20)
    brown &= (red > green + 8) & (darkness > 35)
    faint_purple = exceeds(purple, share_of_darkness=0.1, least=4)
    faint_blue = exceeds(blue - red, share_of_darkness=0.2, least=8) & (blue > green + 4)
    faint = (faint_purple | faint_blue) & (darkness > 4)
    return clear_purple | brown | (faint & textured)


def _noise(purple: np.ndarray) -> float:
    """Return four standard deviations of the noise in bright pixels, by the lower of two measures.

    Noise turns glass green as often as purple, unlike a stain; and it changes from one pixel to the
    next, unlike uneven light.
    """
    if len(purple) < _LEAST_NOISE_PIXELS:
        return 0
    # Each factor turns its statistic of normal noise into four standard deviations.
    by_green_tail = -2.5 * np.percentile(purple, 5)
    by_steps = 4.2 * np.median(np.abs(np.diff(purple)))
    return float(min(by_green_tail, by_steps))


def _coloured_ink(rgb: np.ndarray, width_px: int) -> np.ndarray:
    """Return what is green or blue, in patches wider than any nucleus.

    Haematoxylin and eosin both absorb green more than red; these inks do the opposite.
    """
    red, green, blue = rgb
    green_lead = green - red
    strong_green = green_lead > 32
    pale_green = (green_lead > 12) & (green > blue - 15)
    strong_blue = (green_lead > -6) & (blue - red > 90)
    is_dark = rgb.mean(axis=0) < _LIGHTEST_INK
    ink = opened((strong_green | pale_green | strong_blue) & is_dark, width_px)
    if not ink.any():
        return ink
    # Over eosin, green ink turns dark grey and blue ink violet.
    grey_or_violet = (blue - green < 35) | (blue - red > 80)
    murky = grey_or_violet & (green_lead > -25) & (red < 150)
    mostly_murky = ndimage.uniform_filter(murky.astype(np.float32), width_px) > 0.5
    near_ink = grown(ink, _INK_FRINGE_WIDTHS * width_px)
    return ndimage.binary_propagation(ink, mask=ink | (mostly_murky & near_ink))


def _black(rgb: np.ndarray) -> np.ndarray:
    """Return what is dark and has next to no hue."""
    high = rgb.max(axis=0)
    chroma = high - rgb.min(axis=0)
    return (high < _LIGHTEST_BLACK) & (chroma < 8 + high / 5)


def _with_fade(surround: np.ndarray, rgb: np.ndarray, step_px: int) -> np.ndarray:
    """Return the black round a field, with its dim rim. That ends where the light stops rising."""
    if not surround.any():
        return surround
    surround = ndimage.binary_propagation(surround, mask=surround | _black(rgb))
    distances_px = ndimage.distance_transform_cdt(~surround)
    rings = (distances_px + (step_px - 1)) // step_px
    near = rings < _MOST_FADE_RINGS
    light = np.bincount(rings[near], rgb[:, near].sum(axis=0)) / np.bincount(rings[near])
    most_light_ahead = ndimage.maximum_filter1d(light, 5, origin=-2, mode="nearest")
    has_risen = light >= _RISEN_SHARE * most_light_ahead
    # The first ring is dim beside a sharp border too, and is no fade.
    return rings <= max(has_risen.argmax() - 2, 0)


def opened(mask: np.ndarray, side_px: int) -> np.ndarray:
    """Return a mask without the parts that are narrower than an odd `side_px`."""
    return grown(shrunk(mask, side_px), side_px)


def widened(place: tuple[slice, ...], margin_px: int) -> tuple[slice, ...]:
    """Return the slices of a box, with a margin on every side."""
    return tuple(slice(max(axis.start - margin_px, 0), axis.stop + margin_px) for axis in place)


def _extreme(pick: np.ufunc, plane: np.ndarray, side_px: int) -> np.ndarray:
    """Return the maximum or minimum in a square of odd side round each pixel.

    SciPy's filters give the same. Shifts that double in length are far faster.
    """
    plane = plane.copy()
    radius = side_px // 2
    for view in plane, plane.T:
        reach = 0
        while reach < radius:
            shift = min(reach + 1, radius - reach)
            before = view.copy("K")
            pick(view[shift:], before[:-shift], out=view[shift:])
            pick(view[:-shift], before[shift:], out=view[:-shift])
            reach += shift
    return plane


def grown(plane: np.ndarray, side_px: int) -> np.ndarray:
    """Return the maximum in a square of odd side round each pixel."""
    return _extreme(np.maximum, plane, side_px)


def shrunk(plane: np.ndarray, side_px: int) -> np.ndarray:
    """Return the minimum in a square of odd side round each pixel."""
    return _extreme(np.minimum, plane, side_px)


def _closed(mask: np.ndarray, side_px: int) -> np.ndarray:
    """Return a mask with the gaps filled that are narrower than an odd `side_px`.

    Glass is taken to lie beyond the picture, unless that is too small to show a whole fat cell.
    """
    margin = side_px if max(mask.shape) > 2 * side_px else 0
    closed = shrunk(grown(np.pad(mask, margin), side_px), side_px)
    return closed[margin : margin + mask.shape[0], margin : margin + mask.shape[1]]


def _away_from_edges(mask: np.ndarray) -> np.ndarray:
    """Return the parts that do not touch the picture's edge. Black that does is a border."""
    if not mask.any():
        return mask
    labels, _ = ndimage.label(mask)
    rim = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return mask & ~np.isin(labels, np.unique(rim))
