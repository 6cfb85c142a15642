"""A slide as lazy levels that halve in size, whatever levels its file has."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from wsikit.results.table import Placed
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide

_BLOCK_PX = 512
_CACHED_BLOCKS = 192
_COARSEST_PX = 512
_PREVIEW_PX = 4096
_PREVIEW_STRIP_PX = 128
# Past both of these, one view would take many seconds to decode, and the window would freeze.
_COSTLY_PIXELS = 150_000_000
_COSTLY_REDUCTION = 12


class Pyramid:
    """The levels span the scanned bounds.

    A large slide with no pyramid of its own takes its coarse levels from a preview, which starts
    as the result's thumbnail, or grey, and which `sharpen` fills in.
    """

    def __init__(self, slide: Slide, thumbnail: Placed | None = None) -> None:
        self.slide = slide
        self._block = lru_cache(_CACHED_BLOCKS)(self._read_block)
        width, height = slide.bounds[2:]
        halvings = max(0, math.ceil(math.log2(max(width, height) / _COARSEST_PX)))
        sizes = [slide.bounds.fitted(max(width, height) / 2**n) for n in range(halvings + 1)]
        self.levels = [Level(self, size) for size in sizes]
        self._preview = self._rough(thumbnail) if self._is_costly(sizes[-1]) else None

    @property
    def needs_sharpening(self) -> bool:
        return self._preview is not None

    def sharpen(self) -> Iterator[tuple[int, int]]:
        """Read the preview a strip at a time, and yield the rows done and the rows in all."""
        assert self._preview is not None
        width, height = self._preview.size
        for top in range(0, height, _PREVIEW_STRIP_PX):
            strip = self._read((width, height), 0, top, width, min(top + _PREVIEW_STRIP_PX, height))
            self._preview.paste(Image.fromarray(strip), (0, top))
            yield top + len(strip), height

    def crop(self, size: tuple[int, int], rows: range, cols: range) -> np.ndarray:
        """uint8 RGB of the level that is `size` wide and high."""
        pixels = np.empty((len(rows), len(cols), 3), np.uint8)
        if not pixels.size:
            return pixels
        if self._preview is not None and self._is_costly(size):
            scale = np.tile(np.divide(self._preview.size, size), 2)
            edges = scale * (cols.start, rows.start, cols.stop, rows.stop)
            x0, y0, x1, y1 = edges.clip(0, self._preview.size * 2).tolist()
            smooth = Image.Resampling.BILINEAR
            return np.asarray(self._preview.resize(pixels.shape[1::-1], smooth, (x0, y0, x1, y1)))
        for top in range(rows.start - rows.start % _BLOCK_PX, rows.stop, _BLOCK_PX):
            for left in range(cols.start - cols.start % _BLOCK_PX, cols.stop, _BLOCK_PX):
                y, x = max(top, rows.start), max(left, cols.start)
                block = self._block(size, left, top)
                part = block[y - top : rows.stop - top, x - left : cols.stop - left]
                y, x = y - rows.start, x - cols.start
                pixels[y : y + part.shape[0], x : x + part.shape[1]] = part
        return pixels

    def _read_block(self, size: tuple[int, int], left: int, top: int) -> np.ndarray:
        right, bottom = min(left + _BLOCK_PX, size[0]), min(top + _BLOCK_PX, size[1])
        return self._read(size, left, top, right, bottom)

    def _read(self, size: tuple[int, int], x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
        x, y, width, height = self.slide.bounds
        across, down = width / size[0], height / size[1]
        box = Box(x + x0 * across, y + y0 * down, (x1 - x0) * across, (y1 - y0) * down)
        pixels, unreadable = self.slide.overview(box, (x1 - x0, y1 - y0))
        pixels = self.slide.to_srgb(pixels)
        pixels[unreadable] = 0  # White would pass for glass.
        return pixels

    def _is_costly(self, size: tuple[int, int]) -> bool:
        width, height = self.slide.bounds[2:]
        wanted = width / size[0]
        stored = max(each for each in self.slide.downsamples if each <= wanted * 1.06)
        return wanted / stored > _COSTLY_REDUCTION and width * height / stored**2 > _COSTLY_PIXELS

    def _rough(self, thumbnail: Placed | None) -> Image.Image:
        bounds = self.slide.bounds
        preview = Image.new("RGB", bounds.fitted(_PREVIEW_PX), (128, 128, 128))
        if thumbnail is not None:
            scale = np.divide(preview.size, bounds[2:])
            corner = (np.subtract(thumbnail.box[:2], bounds[:2]) * scale).round().astype(int)
            size = (scale * thumbnail.box[2:]).round().astype(int).clip(1)
            picture = Image.fromarray(thumbnail.values)
            preview.paste(picture.resize(size.tolist(), Image.Resampling.BILINEAR), corner.tolist())
        return preview


class Level:
    """What napari needs of an array. Slicing reads just that part."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, pyramid: Pyramid, size: tuple[int, int]) -> None:
        self._pyramid = pyramid
        self.shape = size[1], size[0], 3
        self.size = math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        keys = list(key) if isinstance(key, tuple) else [key]
        for place, each in enumerate(keys):
            if each is Ellipsis:
                keys[place : place + 1] = [slice(None)] * (4 - len(keys))
        keys += [slice(None)] * (3 - len(keys))
        spans = []
        for axis in (0, 1):
            wanted = np.arange(self.shape[axis])[keys[axis]]
            span = range(wanted.min(), wanted.max() + 1) if wanted.size else range(0)
            if isinstance(keys[axis], slice):
                keys[axis] = slice(None, None, keys[axis].step)
            else:
                keys[axis] = wanted - span.start
            spans.append(span)
        return self._pyramid.crop((self.shape[1], self.shape[0]), *spans)[tuple(keys)]
