"""Tell tissue from glass, ink and scanning marks in a low-power picture.

Tissue is what absorbs light as a stain does, measured against the glass. No threshold is fitted
to the picture's histogram, as Otsu's is, so a field with no glass is not cut in half.
Pictures here are float32 (3, H, W), scaled so that glass is 255 in every channel.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import morphology

_DENOISE_UM = 3
_TEXTURE_UM = 40
_INK_WIDTH_UM = 24
_INK_HALO_UM = 40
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


class Detection(NamedTuple):
    """Bool (H, W) masks, and the colour of the glass if any lies bare."""

    tissue: np.ndarray
    pen: np.ndarray
    obscured: np.ndarray
    """Coloured pen, and the black round a scan or a microscope's round field."""
    glass: tuple[float, float, float] | None


def detect_tissue(picture: np.ndarray, mpp: float, strokes: np.ndarray | bool = False) -> Detection:
    """From uint8 (H, W, 3) with pixels of `mpp` µm. `strokes` is pen found by other means."""

    def px(microns: float) -> int:
        return 2 * int(microns / mpp / 2) + 1

    def area(um2: float, largest_share: float) -> int:
        return int(min(um2 / mpp**2, picture[..., 0].size * largest_share))

    rgb = np.moveaxis(picture, 2, 0).astype(np.float32, order="C")
    ndimage.uniform_filter(rgb, px(_DENOISE_UM), output=rgb, axes=(1, 2))
    texture_px = max(px(_TEXTURE_UM), 3)
    contrast = _contrast(rgb, texture_px)
    bare = _bare_glass(rgb, contrast, texture_px)
    gains = 255 / (_likely_glass(rgb) if bare is None else bare)
    rgb *= gains[:, None, None]
    contrast *= gains.mean()
    # Unscanned white would take on the opposite of the tint.
    np.minimum(rgb, 255, out=rgb, where=rgb.mean(0) > 260)
    stained = _stained(rgb, contrast > _FAINT_CONTRAST)

    ink, black = _coloured_ink(rgb, px(_INK_WIDTH_UM)), opened(_black(rgb), px(_INK_WIDTH_UM))
    if ink.mean() > _LARGEST_INK_SHARE:
        # So much is no pen stroke. Where it shows cells, it is a blue or green stain.
        stained |= ink
        ink = opened(ink & (contrast < _CELL_CONTRAST), px(_INK_WIDTH_UM))
    black_pen = _away_from_edges(black)
    surround = _with_fade(black & ~black_pen, rgb, px(_FADE_STEP_UM))
    covered = _grown(ink | black | strokes, px(_INK_HALO_UM)) | surround
    stained &= ~_shaded_glass(rgb, contrast, stained)
    del rgb, contrast

    dust = area(_LARGEST_DUST_UM2, 0.015)
    tissue = morphology.remove_small_objects(stained & ~covered, max_size=dust, connectivity=2)
    # Fat is a net of thin membranes round cells as clear as glass.
    tissue = _closed(tissue, px(_FAT_CELL_UM))
    tissue = morphology.remove_small_holes(tissue, max_size=area(_LARGEST_HOLE_UM2, 0.25))
    tissue = opened(tissue & ~covered, px(_THINNEST_TISSUE_UM))
    tissue = morphology.remove_small_objects(tissue, max_size=area(_LARGEST_SPECK_UM2, 0.01))
    glass = None if bare is None else tuple(bare.round().tolist())
    return Detection(tissue, ink | black_pen, ink | surround, glass)


def _bare_glass(rgb: np.ndarray, contrast: np.ndarray, texture_px: int) -> np.ndarray | None:
    """The colour, whatever its tint, of the brightest part if that is featureless.

    Pure white is passed over as unscanned, unless the tissue borders more of it than of the tint.
    """
    step = _sampling_step(rgb)
    reach = 2 * (texture_px // step) + 3
    pixels, flat = rgb[:, ::step, ::step], contrast[::step, ::step] < _BARE_CONTRAST
    light, white = pixels.mean(0), pixels.min(0) >= _UNSCANNED
    scanned = ~_grown(white, reach)
    if not scanned.any():
        return None
    brightest = scanned & (light >= np.percentile(light[scanned], 99) - 10)
    bare = brightest & flat
    if bare.mean() < _LEAST_BARE_SHARE or 4 * bare.sum() < brightest.sum():
        return None
    glass = np.median(pixels[:, bare], axis=1)
    beside = _grown(scanned & ~flat & (light < glass.mean() - 20), 2 * reach + 1)
    if (white & beside).sum() > (brightest & beside).sum():
        return None
    return glass if glass.min() > max(_DIMMEST_GLASS, glass.max() / 2) else None


def _likely_glass(rgb: np.ndarray) -> np.ndarray:
    """The colour of the brightest part, unless that is the pink or purple of a stain."""
    step = _sampling_step(rgb)
    pixels = rgb[:, ::step, ::step].reshape(3, -1)
    # Pure white may be padding, beside glass with a slight tint.
    glass = _brightest(pixels[:, pixels.min(0) < 254])
    if glass.min() > 150 and np.ptp(glass) <= 14:
        return glass
    red, green, blue = glass = _brightest(pixels)
    is_stain = (red + blue) / 2 - green > 25 and red > green
    return np.full(3, 255, np.float32) if is_stain or glass.min() < _DIMMEST_GLASS else glass


def _sampling_step(rgb: np.ndarray) -> int:
    return max(int((rgb[0].size / 100_000) ** 0.5), 1)


def _shaded_glass(rgb: np.ndarray, contrast: np.ndarray, stained: np.ndarray) -> np.ndarray:
    """A tint that deepens with no edge, as uneven mounting medium does. Tissue has an edge."""
    smooth = (contrast < _FAINT_CONTRAST) & (rgb.min(0) > 190)
    labels, count = ndimage.label(smooth)
    clear = np.bincount(labels[smooth & ~stained], minlength=count + 1)
    is_glass = clear > np.bincount(labels[smooth & stained], minlength=count + 1)
    return is_glass[labels]


def _brightest(pixels: np.ndarray) -> np.ndarray:
    if not pixels.size:
        return np.zeros(3, np.float32)
    light = pixels.mean(0)
    return np.median(pixels[:, light >= np.percentile(light, 99) - 10], axis=1)


def _contrast(rgb: np.ndarray, side_px: int) -> np.ndarray:
    """The range of brightness around each pixel."""
    light = ndimage.uniform_filter(rgb.mean(0), 3)
    return _grown(light, side_px) - _shrunk(light, side_px)


def _stained(rgb: np.ndarray, textured: np.ndarray) -> np.ndarray:
    """Purple, pink or brown. Grey has no hue, and a faint one counts only where it has texture."""
    red, green, blue = rgb
    darkness = 255 - rgb.mean(0)
    purple = (red + blue) / 2 - green
    noise = _noise(purple[::2, ::2][darkness[::2, ::2] < 25])

    def exceeds(hue: np.ndarray, share_of_darkness: float, least: float) -> np.ndarray:
        return hue > np.maximum(share_of_darkness * darkness, max(least, noise))

    brown = exceeds(red - blue, 0.2, 20) & (red > green + 8) & (darkness > 35)
    clear = exceeds(purple, 0.15, 14) | brown
    faint = exceeds(purple, 0.1, 4) | (exceeds(blue - red, 0.2, 8) & (blue > green + 4))
    return clear | (faint & textured & (darkness > 4))


def _noise(purple: np.ndarray) -> float:
    """Four standard deviations of the noise in bright pixels, by the lower of two measures.

    Noise turns glass green as often as purple, unlike a stain; and it changes from one pixel to the
    next, unlike uneven light.
    """
    if len(purple) < 1000:
        return 0
    return float(min(-2.5 * np.percentile(purple, 5), 4.2 * np.median(np.abs(np.diff(purple)))))


def _coloured_ink(rgb: np.ndarray, width_px: int) -> np.ndarray:
    """Green or blue, in patches wider than any nucleus.

    Haematoxylin and eosin both absorb green more than red; these inks do the opposite.
    """
    red, green, blue = rgb
    lead = green - red
    ink = (lead > 32) | ((lead > 12) & (green > blue - 15)) | ((lead > -6) & (blue - red > 90))
    ink = opened(ink & (rgb.mean(0) < 205), width_px)
    if not ink.any():
        return ink
    # Over eosin, green ink turns dark grey and blue ink violet.
    murky = (lead > -25) & (red < 150) & ((blue - green < 35) | (blue - red > 80))
    murky = ndimage.uniform_filter(murky.astype(np.float32), width_px) > 0.5
    near = _grown(ink, _INK_FRINGE_WIDTHS * width_px)
    return ndimage.binary_propagation(ink, mask=ink | (murky & near))


def _black(rgb: np.ndarray) -> np.ndarray:
    high = rgb.max(0)
    return (high < 90) & (high - rgb.min(0) < 8 + high / 5)


def _with_fade(surround: np.ndarray, rgb: np.ndarray, step_px: int) -> np.ndarray:
    """A round field dims toward its rim. The rim ends where the light stops rising."""
    if not surround.any():
        return surround
    surround = ndimage.binary_propagation(surround, mask=surround | _black(rgb))
    rings = -(-ndimage.distance_transform_cdt(~surround) // step_px)
    near = rings < 100
    light = np.bincount(rings[near], rgb[:, near].sum(0)) / np.bincount(rings[near])
    risen = light >= 0.9 * ndimage.maximum_filter1d(light, 5, origin=-2, mode="nearest")
    # The first ring is dim beside a sharp border too, and is no fade.
    return rings <= max(risen.argmax() - 2, 0)


def opened(mask: np.ndarray, side_px: int) -> np.ndarray:
    return _grown(_shrunk(mask, side_px), side_px)


def _extreme(pick: np.ufunc, plane: np.ndarray, side_px: int) -> np.ndarray:
    """SciPy's maximum or minimum filter of an odd side. Shifts that double are far faster."""
    plane = plane.copy()
    for view in plane, plane.T:
        reach = 0
        while step := min(reach + 1, side_px // 2 - reach):
            before = view.copy("K")
            pick(view[step:], before[:-step], out=view[step:])
            pick(view[:-step], before[step:], out=view[:-step])
            reach += step
    return plane


_grown, _shrunk = partial(_extreme, np.maximum), partial(_extreme, np.minimum)


def _closed(mask: np.ndarray, side_px: int) -> np.ndarray:
    """Glass lies beyond the picture, unless it is so small as to show only part of a fat cell."""
    margin = side_px if max(mask.shape) > 2 * side_px else 0
    closed = _shrunk(_grown(np.pad(mask, margin), side_px), side_px)
    return closed[margin : margin + mask.shape[0], margin : margin + mask.shape[1]]


def _away_from_edges(mask: np.ndarray) -> np.ndarray:
    """Black that touches the picture's edge is a scanner's border, not pen."""
    if not mask.any():
        return mask
    labels, _ = ndimage.label(mask)
    rim = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return mask & ~np.isin(labels, np.unique(rim))
