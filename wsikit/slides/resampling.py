"""Read boxes at a given size: choose a level, gather its pixels and resize with antialiasing."""

import math
from collections import defaultdict
from collections.abc import Sequence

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


def read_boxes(
    reader: Reader,
    boxes: Sequence[Box],
    size_px: tuple[int, int],
    levels: Sequence[Level] = (),
    cache: ChunkCache | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """uint8 (M, H, W, 3) and whether each box was wholly readable, from its level or a finer."""
    levels = levels or reader.levels
    pixels = np.empty((len(boxes), size_px[1], size_px[0], 3), np.uint8)
    readable = np.ones(len(boxes), bool)
    jobs, size = defaultdict(list), None
    for index, box in enumerate(boxes):
        if box[2:] != size:
            level, size = _best_level(levels, box, size_px), box[2:]
        rect, edges = _footprint(level, box, size_px)
        if (rect[2] - rect[0]) * (rect[3] - rect[1]) > _MAX_GATHERED_PIXELS:
            pixels[index], unreadable = read_overview(reader, box, size_px, levels)
            readable[index] = not unreadable.any()
        else:
            jobs[level].append((index, rect, edges))
    for level, level_jobs in jobs.items():
        damaged, rects = [], [job[1] for job in level_jobs]
        for job, gathered, damage in assemble(reader, level, rects, cache):
            index, _, edges = level_jobs[job]
            pixels[index] = gathered if edges is None else resize(gathered, size_px, edges)
            if damage:
                damaged.append(index)
        if damaged and level.index:
            finer = [other for other in levels if other.index < level.index]
            again = [boxes[index] for index in damaged]
            pixels[damaged], readable[damaged] = read_boxes(reader, again, size_px, finer)
        else:
            pixels[damaged], readable[damaged] = WHITE, False
    return pixels, readable


def read_overview(
    reader: Reader, box: Box, size_px: tuple[int, int], levels: Sequence[Level]
) -> tuple[np.ndarray, np.ndarray]:
    """A box of any size in bounded memory: uint8 (H, W, 3) and a bool (H, W) of unreadable pixels.

    Damage in a coarse level is made good from a finer one.
    """
    level = _best_level(levels, box, size_px)
    x, y, width, height = _in_level(level, box)
    left, top = math.floor(x + _EPSILON), math.floor(y + _EPSILON)
    right = max(math.ceil(x + width - _EPSILON), left + 1)
    bottom = max(math.ceil(y + height - _EPSILON), top + 1)
    factor = max(int(min(width / size_px[0], height / size_px[1], _MAX_REDUCTION)), 1)
    across, down = (factor * max(side // factor, 1) for side in _PIECE_PX)
    pieces = [
        (x0, y0, min(x0 + across, right), min(y0 + down, bottom))
        for y0 in range(top, bottom, down)
        for x0 in range(left, right, across)
    ]
    canvas = Image.new("RGB", (-((left - right) // factor), -((top - bottom) // factor)))
    damaged: list[Rect] = []
    for index, gathered, damage in assemble(reader, level, pieces):
        corner = (pieces[index][0] - left) // factor, (pieces[index][1] - top) // factor
        canvas.paste(Image.fromarray(gathered).reduce(factor), corner)
        damaged += damage
    edges = np.array([x - left, y - top, x + width - left, y + height - top]) / factor
    x0, y0, x1, y1 = edges.clip(0, canvas.size * 2).tolist()
    pixels = np.array(canvas.resize(size_px, Image.Resampling.BICUBIC, (x0, y0, x1, y1)))

    unreadable = np.zeros(pixels.shape[:2], bool)
    finer = [other for other in levels if other.index < level.index]
    to_output = np.array([size_px[0] / width, size_px[1] / height] * 2)
    step_x, step_y = box.width / size_px[0], box.height / size_px[1]
    for rect in damaged:
        scaled = ((np.array(rect) - [x, y, x, y]) * to_output).clip(0, size_px * 2)
        (col, row), (col_end, row_end) = map(math.floor, scaled[:2]), map(math.ceil, scaled[2:])
        place, cols, rows = np.s_[row:row_end, col:col_end], col_end - col, row_end - row
        if finer and cols and rows:
            part = Box(box.x + col * step_x, box.y + row * step_y, cols * step_x, rows * step_y)
            pixels[place], unreadable[place] = read_overview(reader, part, (cols, rows), finer)
        else:
            unreadable[place] = True
    return pixels, unreadable


def resize(pixels: np.ndarray, size_px: tuple[int, int], edges: Edges) -> np.ndarray:
    """What lies within `edges` of uint8 (H, W, 3), at `size_px` and with antialiasing.

    Pillow takes longer over this than the decoder does. The two ways differ only by rounding, and
    a whole image keeps Pillow's, which is what other people's networks were trained on.
    """
    (height, width, _), (left, top, right, bottom) = pixels.shape, edges
    if simd is None or edges == (0, 0, width, height):
        return np.asarray(Image.fromarray(pixels).resize(size_px, Image.Resampling.BICUBIC, edges))
    # The library refuses a box that rounding has taken past the last pixel.
    box = simd.CropBox(left, top, (right - left) * (1 - 1e-12), (bottom - top) * (1 - 1e-12))
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    resized = simd.ImageData(*size_px, simd.PixelType.U8x3)
    simd.Resizer().resize(source, resized, simd.ResizeOptions(_BICUBIC, crop_box=box))
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size_px[1], size_px[0], 3)


def _best_level(levels: Sequence[Level], box: Box, size_px: tuple[int, int]) -> Level:
    """The cheapest level that is fine enough on both axes."""
    limit_x = box.width / size_px[0] * _LEVEL_TOLERANCE
    limit_y = box.height / size_px[1] * _LEVEL_TOLERANCE
    fine = [it for it in levels if it.downsample[0] <= limit_x and it.downsample[1] <= limit_y]
    return max(fine, key=lambda level: (level.index, level.shrink), default=levels[0])


def _in_level(level: Level, box: Box) -> tuple[float, float, float, float]:
    across, down = level.downsample
    return box.x / across, box.y / down, box.width / across, box.height / down


def _footprint(level: Level, box: Box, size_px: tuple[int, int]) -> tuple[Rect, Edges | None]:
    """The level's pixels that a box needs, and the box's edges within them if it needs a resize."""
    x, y, width, height = _in_level(level, box)
    if abs(width - size_px[0]) < 0.5 and abs(height - size_px[1]) < 0.5:
        # Interpolating a shift of under half a pixel would only blur.
        left = math.floor(x + (width - size_px[0]) / 2 + 0.5)
        top = math.floor(y + (height - size_px[1]) / 2 + 0.5)
        return (left, top, left + size_px[0], top + size_px[1]), None
    left, right = _span(x, width, size_px[0], level.size[0])
    top, bottom = _span(y, height, size_px[1], level.size[1])
    x1, y1 = min(x + width, right) - left, min(y + height, bottom) - top
    return (left, top, right, bottom), (max(x - left, 0), max(y - top, 0), x1, y1)


def _span(start: float, length: float, output: int, size: int) -> tuple[int, int]:
    """Widen by the filter's reach, but not past the image, whose edge would be blended white."""
    reach = _BICUBIC_REACH * max(length / output, 1)
    stop = start + length
    return (
        math.floor(min(start + _EPSILON, max(start - reach, 0))),
        math.ceil(max(stop - _EPSILON, min(stop + reach, size))),
    )
