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
from wsikit.tiling.detection import Detection, opened

_FINEST_MPP = 3
_LEAST_PURPLE, _FAINTEST_PURPLE = 30, 10
_LARGEST_GRAIN = 1.5
# A fragment that is far out of focus has lost its cells, but is still mottled.
_MOTTLE_UM, _STREAK_UM, _LARGEST_MOTTLE = 20, 150, 3
_LEAST_BARE_UM2 = 2_000
_LARGEST_BARE_SHARE = 0.3
_BESIDE_UM, _BARE_LIGHT, _LEAST_GLASS_BESIDE = 40, 245, 0.3
_LEAST_LENGTH_UM, _LEAST_LENGTH_IN_WIDTHS = 400, 6
_PATCHES, _PATCH_UM, _PATCH_PX = 9, 16, 8
_LARGEST_INK_STEP = 1.5
_LEAST_INK = 0.5
_MOST_GRAIN, _MOST_UNLIKE = 0.7, 0.5
_LINE_PICTURE_PX = 400
_LINE_EXCESSES = 0.2, 0.3, 0.45, 0.7, 1.0
_LEAST_EVENNESS = 0.75


def find_strokes(
    slide: Slide, box: Box, thumbnail: np.ndarray, mpp: float, found: Detection
) -> np.ndarray:
    """bool (H, W), for a uint8 (H, W, 3) `thumbnail` of `box` with pixels of `mpp` µm."""
    if slide.mpp is None:
        return np.zeros_like(found.tissue)
    shrink = max(round(_FINEST_MPP / mpp), 1)
    small, mpp = Image.fromarray(thumbnail).reduce(shrink), mpp * shrink
    rgb = np.moveaxis(np.asarray(small), 2, 0).astype(np.float32, order="C")
    if found.glass:
        rgb *= np.divide(255, found.glass)[:, None, None]
    tissue = found.tissue[::shrink, ::shrink]
    light, purple = rgb.mean(0), (rgb[0] + rgb[2]) / 2 - rgb[1]
    grain = _grain(light)
    smooth = opened((grain < _LARGEST_GRAIN) & (purple > _FAINTEST_PURPLE), 3) & tissue

    red, violet = np.zeros((2, *tissue.shape), bool)
    pixel_level0 = np.divide(box[2:], found.tissue.shape[::-1]) * shrink
    for rows, cols in _bare_pieces(smooth & (purple > _LEAST_PURPLE), light, tissue, mpp):
        centres = box[:2] + (np.column_stack([cols, rows]) + 0.5) * pixel_level0
        if _is_blank_close_up(slide, centres):
            is_red = np.mean(rgb[0, rows, cols] - rgb[2, rows, cols]) > 0
            (red if is_red else violet)[rows, cols] = True
    strokes = np.zeros_like(tissue)
    for bare in filter(np.any, (red, violet)):
        strokes |= _followed(bare, smooth, rgb, grain, tissue)
    height, width = found.tissue.shape
    return strokes.repeat(shrink, 0).repeat(shrink, 1)[:height, :width]


def shows_a_line(thumbnail: np.ndarray, tissue: np.ndarray, length_um: float | None) -> bool:
    """Whether a long band of one width is redder or more violet than the tissue round it.

    This finds the pen that lies nowhere bare. A vessel can look the same, so it is no ground for
    leaving tiles out. `length_um` is that of the picture's longer side, if it is known.
    """
    small = Image.fromarray(thumbnail).reduce(max(max(thumbnail.shape) // _LINE_PICTURE_PX, 1))
    least_px = max(small.size) * (_LEAST_LENGTH_UM / length_um if length_um else 0.4)
    if least_px >= sum(small.size):
        return False
    tissue = np.asarray(Image.fromarray(tissue).resize(small.size))
    rgb = np.moveaxis(np.asarray(small, np.float32), 2, 0)
    red, green, blue = np.log(ndimage.uniform_filter(rgb, 3, axes=(1, 2)) + 20)
    is_bare = _grain(rgb.mean(0)) < _LARGEST_GRAIN
    is_covered = tissue & (np.minimum(rgb[1], rgb[2]) < _BARE_LIGHT - 20)
    for hue in (red - blue, red - green, blue - green) if is_covered.any() else ():
        usual = np.median(hue[is_covered])
        for excess in _LINE_EXCESSES:
            pieces, _ = ndimage.label(opened((hue > usual + excess) & tissue, 3))
            for number, place in enumerate(ndimage.find_objects(pieces), start=1):
                if sum(pieces[place].shape) > least_px:
                    place = tuple(slice(max(it.start - 4, 0), it.stop + 4) for it in place)
                    piece = pieces[place] == number
                    beside = is_covered[place][ndimage.maximum_filter(piece, 9) & ~piece]
                    stands_out = beside.mean() > 0.85 or is_bare[place][piece].mean() > 0.4
                    if beside.size and stands_out and _is_even_line(piece, least_px):
                        return True
    return False


def _is_even_line(piece: np.ndarray, least_px: float) -> bool:
    radii = ndimage.distance_transform_edt(np.pad(piece, 1))[1:-1, 1:-1][skeletonize(piece)]
    thin, usual, thick = np.percentile(radii, (15, 50, 90))
    is_long = max(piece.shape) > _LEAST_LENGTH_IN_WIDTHS * 2 * usual and len(radii) > least_px
    return bool(is_long and usual > 2 and thin > _LEAST_EVENNESS * thick)


def _grain(light: np.ndarray) -> np.ndarray:
    return ndimage.uniform_filter(np.abs(light - ndimage.uniform_filter(light, 3)), 3)


def _bare_pieces(
    smooth: np.ndarray, light: np.ndarray, tissue: np.ndarray, mpp: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and columns of each even piece that lies on glass, or has the shape of a line.

    Colloid and pooled blood can be as even, but they are round and have tissue on all sides.
    """
    pieces, _ = ndimage.label(smooth)
    reach = max(round(_BESIDE_UM / mpp), 5)
    for number, tight in enumerate(ndimage.find_objects(pieces), start=1):
        area = np.count_nonzero(pieces[tight] == number)
        if not _LEAST_BARE_UM2 / mpp**2 < area < _LARGEST_BARE_SHARE * smooth.size:
            continue
        place = tuple(slice(max(each.start - reach, 0), each.stop + reach) for each in tight)
        piece = pieces[place] == number
        outer, inner = (ndimage.maximum_filter(piece, side) for side in (2 * reach + 1, reach | 1))
        beside = (~tissue[place] | (light[place] > _BARE_LIGHT))[outer & ~inner]
        on_glass = np.count_nonzero(beside) > _LEAST_GLASS_BESIDE * beside.size
        width = _width_px(piece)
        is_line = area / width > max(_LEAST_LENGTH_IN_WIDTHS * width, _LEAST_LENGTH_UM / mpp)
        if (on_glass or is_line) and _mottle(light[place], piece, mpp) < _LARGEST_MOTTLE:
            rows, cols = np.nonzero(piece)
            yield rows + place[0].start, cols + place[1].start


def _width_px(mask: np.ndarray) -> int:
    return 2 * int(ndimage.distance_transform_cdt(np.pad(mask, 1)).max())


def _mottle(light: np.ndarray, piece: np.ndarray, mpp: float) -> float:
    """The usual change of brightness in the direction where it is least: a pen leaves streaks."""
    lag, side = max(round(_MOTTLE_UM / mpp), 1), max(round(_STREAK_UM / mpp), 3)
    least = np.full(piece.shape, np.inf)
    for shift in (0, lag), (lag, 0), (lag, lag), (lag, -lag):
        both = (piece & np.roll(piece, shift, (0, 1))).astype(np.float32)
        change = np.abs(light - np.roll(light, shift, (0, 1))) * both
        total, count = (ndimage.uniform_filter(each, side) for each in (change, both))
        np.minimum(least, total / count.clip(1e-6), out=least, where=count > 0.05)
    return float(np.median(least[piece]))


def _is_blank_close_up(slide: Slide, centres_level0: np.ndarray) -> bool:
    """At low power, dense tissue is as smooth as ink. At 2 µm/px it has cells."""
    size = _PATCH_UM / np.array(slide.mpp)
    steps = []
    for centre in np.random.default_rng(0).choice(centres_level0, _PATCHES):
        light = slide.overview(Box(*centre - size / 2, *size), (_PATCH_PX,) * 2)[0].mean(-1)
        steps.append(max(np.abs(np.diff(light, axis=axis)).mean() for axis in (0, 1)))
    return bool(np.median(steps) < _LARGEST_INK_STEP)


def _followed(
    bare: np.ndarray, smooth: np.ndarray, rgb: np.ndarray, grain: np.ndarray, tissue: np.ndarray
) -> np.ndarray:
    """The whole of the strokes, of one colour, that these bare parts belong to."""
    width = _width_px(bare) + 6
    colour = np.median(rgb[:, bare], axis=1)
    side = max(width // 3, 3) | 1
    rgb = ndimage.uniform_filter(rgb, side, axes=(1, 2))
    rest = tissue & ~ndimage.maximum_filter(smooth, 5)
    if not rest.any():
        return tissue

    def background(values: np.ndarray) -> np.ndarray:
        """Without narrow bands. A thin biopsy is one too, so this is never below the usual."""
        return np.maximum(ndimage.grey_opening(values, 2 * width + 1), np.median(values[rest]))

    # Clear ink adds its density to the tissue's. Thick ink hides its detail and its colour.
    ink = -np.log((colour + 1) / 256)
    absorbed = np.flatnonzero(ink > ink.max() / 5)
    amount = np.min([-np.log((rgb[it] + 1) / 256) / ink[it] for it in absorbed], axis=0)
    excess = amount - background(amount)
    # Dark tissue has bands of its own that hold as much colour as a pale ink does.
    band = excess > _LEAST_INK + np.percentile(excess[rest], 70).clip(0)
    flatness = -ndimage.uniform_filter(grain, side)
    muted = flatness > _MOST_GRAIN * background(flatness)
    shade = np.median(rgb[:, rest], axis=1) - 255
    for showing in 0, 0.2, 0.4:
        likeness = -np.abs(rgb - (colour + showing * shade)[:, None, None]).sum(0)
        band |= muted & (likeness > _MOST_UNLIKE * background(likeness))
    band = opened(band, max(width // 2, 3) | 1)
    band |= ndimage.binary_propagation(bare, mask=smooth) | (smooth & (amount > _LEAST_INK))
    # Neither test holds just where the stroke meets the tissue.
    reached = ndimage.binary_propagation(bare, mask=ndimage.maximum_filter(band, side + 2))
    return ndimage.minimum_filter(reached, side)
