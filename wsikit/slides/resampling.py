"""Read boxes at a given size: choose a level, gather its pixels and resize with antialiasing."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from wsikit.slides.colours.depth import WHITE
from wsikit.slides.geometry import Box
from wsikit.slides.mosaic import ChunkCache, Rect, assemble
from wsikit.slides.reader import Level, Reader

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheels for some platforms, such as Linux on ARM.
    simd = None

Edges = tuple[float, float, float, float]
"""Left, top, right and bottom, which need not be whole."""


class _Footprint(NamedTuple):
    """The pixels of a level that one box is made from."""

    box_index: int
    rect: Rect
    edges: Edges | None
    """Those of the box within `rect`, or None if it needs no resize."""


# Pillow's bicubic filter under its other name.
_BICUBIC = simd and simd.ResizeAlg.convolution(simd.FilterType.catmull_rom)
# "40x" runs up to 0.264 µm/px, so its half-size decode may be this much coarser than 0.5 µm/px.
_LEVEL_TOLERANCE = 1.06
_BICUBIC_REACH = 2
_MAX_GATHERED_PIXELS = 2**25
_PIECE_PX = 2048, 256
# A row of pieces is held at once, and each is at least this factor high.
_MAX_REDUCTION = 256
_EPSILON = 1e-6
# The resizer refuses a box that rounding has taken past the last pixel.
_JUST_UNDER_1 = 1 - 1e-12


def resample_boxes(
    reader: Reader,
    boxes: Sequence[Box],
    size_px: tuple[int, int],
    levels: Sequence[Level] = (),
    cache: ChunkCache | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes as uint8 (M, H, W, 3), and a bool (M,) of which were wholly readable.

    A box that is damaged in a coarse level is read from a finer one.
    """
    levels = levels or reader.levels
    pixels = np.empty((len(boxes), size_px[1], size_px[0], 3), np.uint8)
    readable = np.ones(len(boxes), bool)
    footprints_by_level = defaultdict(list)
    last_box_size = None
    for index, box in enumerate(boxes):
        if box[2:] != last_box_size:
            level = _best_level(levels, box, size_px)
            last_box_size = box[2:]
        rect, edges = _footprint(level, box, size_px)
        left, top, right, bottom = rect
        if (right - left) * (bottom - top) > _MAX_GATHERED_PIXELS:
            pixels[index], unreadable = read_overview(reader, box, size_px, levels)
            readable[index] = not unreadable.any()
        else:
            footprints_by_level[level].append(_Footprint(index, rect, edges))

    for level, footprints in footprints_by_level.items():
        rects = [footprint.rect for footprint in footprints]
        damaged = []
        for position, gathered, damage in assemble(reader, level, rects, cache):
            index, _, edges = footprints[position]
            pixels[index] = gathered if edges is None else resize(gathered, size_px, edges)
            if damage:
                damaged.append(index)
        if damaged and level.index:
            damaged_boxes = [boxes[index] for index in damaged]
            finer = _finer_than(level, levels)
            pixels[damaged], readable[damaged] = resample_boxes(
                reader, damaged_boxes, size_px, finer
            )
        else:
            pixels[damaged] = WHITE
            readable[damaged] = False
    return pixels, readable


def read_overview(
    reader: Reader, box: Box, size_px: tuple[int, int], levels: Sequence[Level]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a box of any size as uint8 (H, W, 3), and a bool (H, W) of its unreadable pixels.

    Memory stays bounded, and damage in a coarse level is made good from a finer one.
    """
    level = _best_level(levels, box, size_px)
    pixels, damaged = _read_in_pieces(reader, level, box, size_px)
    unreadable = np.zeros(pixels.shape[:2], bool)
    finer = _finer_than(level, levels)
    step_x = box.width / size_px[0]
    step_y = box.height / size_px[1]
    for rect in damaged:
        left, top, right, bottom = _in_output(rect, level, box, size_px)
        place = np.s_[top:bottom, left:right]
        width = right - left
        height = bottom - top
        if finer and width and height:
            part = Box(box.x + left * step_x, box.y + top * step_y, width * step_x, height * step_y)
            pixels[place], unreadable[place] = read_overview(reader, part, (width, height), finer)
        else:
            unreadable[place] = True
    return pixels, unreadable


def resize(pixels: np.ndarray, size_px: tuple[int, int], edges: Edges) -> np.ndarray:
    """Return what lies within `edges` of uint8 (H, W, 3), at `size_px` and with antialiasing.

    Pillow takes longer over this than the decoder does. The two ways differ only by rounding, and
    a whole image keeps Pillow's, which is what other people's networks were trained on.
    """
    height, width, _ = pixels.shape
    left, top, right, bottom = edges
    if simd is None or edges == (0, 0, width, height):
        return np.asarray(Image.fromarray(pixels).resize(size_px, Image.Resampling.BICUBIC, edges))
    box = simd.CropBox(left, top, (right - left) * _JUST_UNDER_1, (bottom - top) * _JUST_UNDER_1)
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    resized = simd.ImageData(*size_px, simd.PixelType.U8x3)
    simd.Resizer().resize(source, resized, simd.ResizeOptions(_BICUBIC, crop_box=box))
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size_px[1], size_px[0], 3)


def _read_in_pieces(
    reader: Reader, level: Level, box: Box, size_px: tuple[int, int]
) -> tuple[np.ndarray, list[Rect]]:
    """Return a box from one level, and the rectangles of that level which could not be decoded.

    Each piece is shrunk by a whole factor as it is read, and the whole is then resized.
    """
    x, y, width, height = _in_level(level, box)
    left = math.floor(x + _EPSILON)
    top = math.floor(y + _EPSILON)
    right = max(math.ceil(x + width - _EPSILON), left + 1)
    bottom = max(math.ceil(y + height - _EPSILON), top + 1)
    factor = max(int(min(width / size_px[0], height / size_px[1], _MAX_REDUCTION)), 1)
    piece_width, piece_height = (factor * max(side // factor, 1) for side in _PIECE_PX)
    pieces = [
        (x0, y0, min(x0 + piece_width, right), min(y0 + piece_height, bottom))
        for y0 in range(top, bottom, piece_height)
        for x0 in range(left, right, piece_width)
    ]
    canvas_size = math.ceil((right - left) / factor), math.ceil((bottom - top) / factor)
    canvas = Image.new("RGB", canvas_size)
    damaged: list[Rect] = []
    for index, gathered, damage in assemble(reader, level, pieces):
        corner = (pieces[index][0] - left) // factor, (pieces[index][1] - top) // factor
        canvas.paste(Image.fromarray(gathered).reduce(factor), corner)
        damaged += damage
    edges = np.array([x - left, y - top, x + width - left, y + height - top]) / factor
    edges = edges.clip(0, (*canvas_size, *canvas_size))
    resized = canvas.resize(size_px, Image.Resampling.BICUBIC, tuple(edges.tolist()))
    return np.array(resized), damaged


def _in_output(rect: Rect, level: Level, box: Box, size_px: tuple[int, int]) -> Rect:
    """Return the pixels that a rectangle of a level touches, in a picture of `box`."""
    x, y, width, height = _in_level(level, box)
    scale = size_px[0] / width, size_px[1] / height
    corners = (np.reshape(rect, (2, 2)) - (x, y)) * scale
    (left, top), (right, bottom) = corners.clip(0, size_px)
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def _finer_than(level: Level, levels: Sequence[Level]) -> list[Level]:
    return [other for other in levels if other.index < level.index]


def _best_level(levels: Sequence[Level], box: Box, size_px: tuple[int, int]) -> Level:
    """Return the cheapest level that is fine enough on both axes."""
    limit_x = box.width / size_px[0] * _LEVEL_TOLERANCE
    limit_y = box.height / size_px[1] * _LEVEL_TOLERANCE
    fine_enough = [
        level
        for level in levels
        if level.downsample[0] <= limit_x and level.downsample[1] <= limit_y
    ]
    return max(fine_enough, key=lambda level: (level.index, level.shrink), default=levels[0])


def _in_level(level: Level, box: Box) -> tuple[float, float, float, float]:
    """Return a box's x, y, width and height in a level's pixels."""
    across, down = level.downsample
    return box.x / across, box.y / down, box.width / across, box.height / down


def _footprint(level: Level, box: Box, size_px: tuple[int, int]) -> tuple[Rect, Edges | None]:
    """Return the level's pixels that a box needs, and its edges in them if it needs a resize."""
    x, y, width, height = _in_level(level, box)
    if abs(width - size_px[0]) < 0.5 and abs(height - size_px[1]) < 0.5:
        # Interpolating a shift of under half a pixel would only blur.
        left = math.floor(x + (width - size_px[0]) / 2 + 0.5)
        top = math.floor(y + (height - size_px[1]) / 2 + 0.5)
        return (left, top, left + size_px[0], top + size_px[1]), None
    left, right = _span(x, width, size_px[0], level.size[0])
    top, bottom = _span(y, height, size_px[1], level.size[1])
    edges = (
        max(x - left, 0),
        max(y - top, 0),
        min(x + width, right) - left,
        min(y + height, bottom) - top,
    )
    return (left, top, right, bottom), edges


def _span(start: float, length: float, output: int, size: int) -> tuple[int, int]:
    """Return the whole pixels along one axis that a resize to `output` pixels reads.

    They are widened by the filter's reach, but not past the image, whose edge would blend white.
    """
    reach = _BICUBIC_REACH * max(length / output, 1)
    stop = start + length
    return (
        math.floor(min(start + _EPSILON, max(start - reach, 0))),
        math.ceil(max(stop - _EPSILON, min(stop + reach, size))),
    )
