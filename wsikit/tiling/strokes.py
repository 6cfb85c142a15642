"""Find red and violet pen, which has the hues of blood and of nuclei.

Tissue has detail at every scale, and ink on glass has none. A stroke is recognised where it is
bare, and followed from there across the tissue as a band that holds more of its colour.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.morphology import skeletonize

from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.detection import Detection, opened, widened

_FINEST_MPP = 3
_LEAST_PURPLE = 30
_FAINTEST_PURPLE = 10
_LARGEST_GRAIN = 1.5
# A fragment that is far out of focus has lost its cells, but is still mottled.
_LARGEST_MOTTLE = 3
_MOTTLE_UM = 20
_STREAK_UM = 150
_LEAST_PAIRED_SHARE = 0.05
_LEAST_BARE_UM2 = 2_000
_LARGEST_BARE_SHARE = 0.3
_BESIDE_UM = 40
_BARE_LIGHT = 245
_LEAST_GLASS_BESIDE = 0.3
_LEAST_LENGTH_UM = 400
_LEAST_LENGTH_IN_WIDTHS = 6

_PATCHES = 9
_PATCH_UM = 16
_PATCH_PX = 8
_LARGEST_INK_STEP = 1.5

_LEAST_INK = 0.5
_MOST_GRAIN = 0.7
_MOST_UNLIKE = 0.5
# How much of the tissue's own shade may show through thick ink.
_SHOWING_SHARES = 0, 0.2, 0.4

_LINE_PICTURE_PX = 400
# Of the picture's longer side, where its scale is not known.
_LEAST_LENGTH_SHARE = 0.4
_LIGHTEST_COVERED = 225
# Added before the logarithm, so that the hues of dark pixels do not run wild.
_HUE_OFFSET = 20
_LINE_MARGIN_PX = 4
_LEAST_TISSUE_BESIDE = 0.85
_LEAST_BARE_ALONG = 0.4
_LINE_EXCESSES = 0.2, 0.3, 0.45, 0.7, 1.0
_LEAST_EVENNESS = 0.75


def find_strokes(
    slide: Slide, box: Box, thumbnail: np.ndarray, mpp: float, detection: Detection
) -> np.ndarray:
    """Return a bool (H, W) mask of pen, in a uint8 (H, W, 3) `thumbnail` of `box` at `mpp`."""
    if slide.mpp is None:
        return np.zeros_like(detection.tissue)
    shrink = max(round(_FINEST_MPP / mpp), 1)
    small = Image.fromarray(thumbnail).reduce(shrink)
    rgb = np.moveaxis(np.asarray(small), 2, 0).astype(np.float32, order="C")
    if detection.glass:
        rgb *= np.divide(255, detection.glass)[:, None, None]
    tissue = detection.tissue[::shrink, ::shrink]
    light = rgb.mean(axis=0)
    purple = (rgb[0] + rgb[2]) / 2 - rgb[1]
    grain = _grain(light)
    smooth = opened((grain < _LARGEST_GRAIN) & (purple > _FAINTEST_PURPLE), 3) & tissue

    bare_red = np.zeros_like(tissue)
    bare_violet = np.zeros_like(tissue)
    pixel_level0 = np.divide(box[2:], detection.tissue.shape[::-1]) * shrink
    for rows, cols in _bare_pieces(smooth & (purple > _LEAST_PURPLE), light, tissue, mpp * shrink):
        centres_level0 = box[:2] + (np.column_stack([cols, rows]) + 0.5) * pixel_level0
        if not _is_blank_close_up(slide, centres_level0):
            continue
        if np.mean(rgb[0, rows, cols] - rgb[2, rows, cols]) > 0:
            bare_red[rows, cols] = True
        else:
            bare_violet[rows, cols] = True
    strokes = np.zeros_like(tissue)
    for bare in (bare_red, bare_violet):
        if bare.any():
            strokes |= _followed(bare, smooth, rgb, grain, tissue)
    height, width = detection.tissue.shape
    return strokes.repeat(shrink, axis=0).repeat(shrink, axis=1)[:height, :width]


def shows_a_line(thumbnail: np.ndarray, tissue: np.ndarray, length_um: float | None) -> bool:
    """Return whether a long band of one width is redder or more violet than the tissue round it.

    This finds the pen that lies nowhere bare. A vessel can look the same, so it is no ground for
    leaving tiles out. `length_um` is that of the picture's longer side, if it is known.
    """
    small = Image.fromarray(thumbnail).reduce(max(max(thumbnail.shape) // _LINE_PICTURE_PX, 1))
    least_share = _LEAST_LENGTH_UM / length_um if length_um else _LEAST_LENGTH_SHARE
    least_px = max(small.size) * least_share
    if least_px >= sum(small.size):
        return False
    tissue = np.asarray(Image.fromarray(tissue).resize(small.size))
    rgb = np.moveaxis(np.asarray(small, np.float32), 2, 0)
    is_covered = tissue & (np.minimum(rgb[1], rgb[2]) < _LIGHTEST_COVERED)
    if not is_covered.any():
        return False
    is_bare = _grain(rgb.mean(axis=0)) < _LARGEST_GRAIN
    red, green, blue = np.log(ndimage.uniform_filter(rgb, 3, axes=(1, 2)) + _HUE_OFFSET)
    for hue in (red - blue, red - green, blue - green):
        usual = np.median(hue[is_covered])
        for excess in _LINE_EXCESSES:
            for place, piece in _long_pieces((hue > usual + excess) & tissue, least_px):
                stands_out = _stands_out(piece, is_covered[place], is_bare[place])
                if stands_out and _is_even_line(piece, least_px):
                    return True
    return False


def _long_pieces(
    mask: np.ndarray, least_px: float
) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Yield a box round each connected piece that may be long enough, and the piece within it."""
    pieces, _ = ndimage.label(opened(mask, 3))
    for number, tight in enumerate(ndimage.find_objects(pieces), start=1):
        if sum(pieces[tight].shape) > least_px:
            place = widened(tight, _LINE_MARGIN_PX)
            yield place, pieces[place] == number


def _stands_out(piece: np.ndarray, is_covered: np.ndarray, is_bare: np.ndarray) -> bool:
    """Return whether a piece has tissue all along it, or has no grain for much of its way."""
    beside = ndimage.maximum_filter(piece, 2 * _LINE_MARGIN_PX + 1) & ~piece
    if not beside.any():
        return False
    if is_covered[beside].mean() > _LEAST_TISSUE_BESIDE:
        return True
    return bool(is_bare[piece].mean() > _LEAST_BARE_ALONG)


def _is_even_line(piece: np.ndarray, least_px: float) -> bool:
    """Return whether a piece is long, and of nearly one width all along."""
    distances_to_edge = ndimage.distance_transform_edt(np.pad(piece, 1))[1:-1, 1:-1]
    radii = distances_to_edge[skeletonize(piece)]
    thin, usual, thick = np.percentile(radii, (15, 50, 90))
    is_long = max(piece.shape) > _LEAST_LENGTH_IN_WIDTHS * 2 * usual and len(radii) > least_px
    return bool(is_long and usual > 2 and thin > _LEAST_EVENNESS * thick)


def _grain(light: np.ndarray) -> np.ndarray:
    """Return how much the brightness changes from pixel to pixel, round each one."""
    return ndimage.uniform_filter(np.abs(light - ndimage.uniform_filter(light, 3)), 3)


def _bare_pieces(
    smooth: np.ndarray, light: np.ndarray, tissue: np.ndarray, mpp: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows and columns of each even piece that lies on glass, or is shaped like a line.

    Colloid and pooled blood can be as even, but they are round and have tissue on all sides.
    """
    pieces, _ = ndimage.label(smooth)
    reach_px = max(round(_BESIDE_UM / mpp), 5)
    for number, tight in enumerate(ndimage.find_objects(pieces), start=1):
        area_px = np.count_nonzero(pieces[tight] == number)
        if not _LEAST_BARE_UM2 / mpp**2 < area_px < _LARGEST_BARE_SHARE * smooth.size:
            continue
        place = widened(tight, reach_px)
        piece = pieces[place] == number
        within_reach = ndimage.maximum_filter(piece, 2 * reach_px + 1)
        within_half_reach = ndimage.maximum_filter(piece, _odd(reach_px))
        is_glass = ~tissue[place] | (light[place] > _BARE_LIGHT)
        glass_beside = is_glass[within_reach & ~within_half_reach]
        on_glass = np.count_nonzero(glass_beside) > _LEAST_GLASS_BESIDE * glass_beside.size
        width_px = _width_px(piece)
        least_length_px = max(_LEAST_LENGTH_IN_WIDTHS * width_px, _LEAST_LENGTH_UM / mpp)
        is_line = area_px / width_px > least_length_px
        if (on_glass or is_line) and _mottle(light[place], piece, mpp) < _LARGEST_MOTTLE:
            rows, cols = np.nonzero(piece)
            yield rows + place[0].start, cols + place[1].start


def _odd(side_px: int) -> int:
    """Round a side up to an odd number, so that a filter has a middle pixel."""
    return side_px // 2 * 2 + 1


def _width_px(mask: np.ndarray) -> int:
    """Return the width of a mask where it is widest."""
    return 2 * int(ndimage.distance_transform_cdt(np.pad(mask, 1)).max())


def _mottle(light: np.ndarray, piece: np.ndarray, mpp: float) -> float:
    """Return the usual change of brightness in its direction of least change, as a pen streaks."""
    lag_px = max(round(_MOTTLE_UM / mpp), 1)
    side_px = max(round(_STREAK_UM / mpp), 3)
    least = np.full(piece.shape, np.inf)
    for shift in (0, lag_px), (lag_px, 0), (lag_px, lag_px), (lag_px, -lag_px):
        paired = (piece & np.roll(piece, shift, axis=(0, 1))).astype(np.float32)
        change = np.abs(light - np.roll(light, shift, axis=(0, 1))) * paired
        paired_share = ndimage.uniform_filter(paired, side_px)
        mean_change = ndimage.uniform_filter(change, side_px) / paired_share.clip(1e-6)
        np.minimum(least, mean_change, out=least, where=paired_share > _LEAST_PAIRED_SHARE)
    return float(np.median(least[piece]))


def _is_blank_close_up(slide: Slide, centres_level0: np.ndarray) -> bool:
    """Return whether some places show no cells at 2 µm/px. From afar, dense tissue shows none."""
    size_level0 = _PATCH_UM / np.array(slide.mpp)
    steps = []
    for centre in np.random.default_rng(0).choice(centres_level0, _PATCHES):
        corner = centre - size_level0 / 2
        pixels, _ = slide.overview(Box(*corner, *size_level0), (_PATCH_PX, _PATCH_PX))
        light = pixels.mean(axis=-1)
        steps.append(max(np.abs(np.diff(light, axis=axis)).mean() for axis in (0, 1)))
    return bool(np.median(steps) < _LARGEST_INK_STEP)


def _followed(
    bare: np.ndarray, smooth: np.ndarray, rgb: np.ndarray, grain: np.ndarray, tissue: np.ndarray
) -> np.ndarray:
    """Return the whole of the strokes, of one colour, that these bare parts belong to."""
    width_px = _width_px(bare) + 6
    colour = np.median(rgb[:, bare], axis=1)
    blur_px = _odd(max(width_px // 3, 3))
    rgb = ndimage.uniform_filter(rgb, blur_px, axes=(1, 2))
    textured = tissue & ~ndimage.maximum_filter(smooth, 5)
    if not textured.any():
        return tissue

    def background(values: np.ndarray) -> np.ndarray:
        """Return values without narrow bands, but never below the usual: a thin biopsy is one."""
        without_bands = ndimage.grey_opening(values, 2 * width_px + 1)
        return np.maximum(without_bands, np.median(values[textured]))

    # Clear ink adds its density to the tissue's.
    amount = _amount_of_ink(rgb, colour)
    excess = amount - background(amount)
    # Dark tissue has bands of its own that hold as much colour as a pale ink does.
    band = excess > _LEAST_INK + np.percentile(excess[textured], 70).clip(0)

    # Thick ink hides the tissue's detail and its colour.
    flatness = -ndimage.uniform_filter(grain, blur_px)
    muted = flatness > _MOST_GRAIN * background(flatness)
    tissue_shade = np.median(rgb[:, textured], axis=1) - 255
    for showing in _SHOWING_SHARES:
        inked_colour = colour + showing * tissue_shade
        likeness = -np.abs(rgb - inked_colour[:, None, None]).sum(axis=0)
        band |= muted & (likeness > _MOST_UNLIKE * background(likeness))

    band = opened(band, _odd(max(width_px // 2, 3)))
    band |= ndimage.binary_propagation(bare, mask=smooth) | (smooth & (amount > _LEAST_INK))
    # Neither test holds just where the stroke meets the tissue.
    reached = ndimage.binary_propagation(bare, mask=ndimage.maximum_filter(band, blur_px + 2))
    return ndimage.minimum_filter(reached, blur_px)


def _amount_of_ink(rgb: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Return how many layers of ink of this colour each pixel of (3, H, W) could hold."""
    ink_density = -np.log((colour + 1) / 256)
    amounts = []
    for channel in np.flatnonzero(ink_density > ink_density.max() / 5):
        density = -np.log((rgb[channel] + 1) / 256)
        amounts.append(density / ink_density[channel])
    return np.min(amounts, axis=0)
