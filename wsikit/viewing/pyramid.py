"""A slide as lazy levels that halve in size, whatever levels its file has."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from wsikit.results.maps.raster import Placed
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide

_BLOCK_PX = 512
_CACHED_BLOCKS = 192
_COARSEST_PX = 512
_PREVIEW_PX = 4096
_PREVIEW_STRIP_PX = 128
_GREY = 128, 128, 128
# Past both of these, one view would take many seconds to decode, and the viewer would freeze.
_COSTLY_PIXELS = 150_000_000
_COSTLY_REDUCTION = 12
# A stored level that is coarser than wanted by no more than this factor is still the one read.
_LEVEL_TOLERANCE = 1.06


class Pyramid:
    """The scanned part of a slide in sRGB, as `levels` from the finest to the coarsest.

    A large slide with no pyramid of its own takes its coarse levels from a preview, which starts
    as the result's thumbnail, or grey, and which `sharpen` fills in.
    """

    def __init__(self, slide: Slide, thumbnail: Placed | None = None) -> None:
        self.slide = slide
        self._cached_block = lru_cache(_CACHED_BLOCKS)(self._read_block)
        longest_px = max(slide.bounds.width, slide.bounds.height)
        halvings = max(0, math.ceil(math.log2(longest_px / _COARSEST_PX)))
        sizes = [slide.bounds.fitted(longest_px / 2**level) for level in range(halvings + 1)]
        self.levels = [PyramidLevel(self, size) for size in sizes]
        self._preview = self._rough_preview(thumbnail) if self._is_costly(sizes[-1]) else None

    @property
    def needs_sharpening(self) -> bool:
        return self._preview is not None

    def sharpen(self) -> Iterator[tuple[int, int]]:
        """Read the preview a strip at a time, and yield the rows done and the rows in all."""
        assert self._preview is not None
        width, height = self._preview.size
        for top in range(0, height, _PREVIEW_STRIP_PX):
            bottom = min(top + _PREVIEW_STRIP_PX, height)
            strip = self._read((width, height), range(top, bottom), range(width))
            self._preview.paste(Image.fromarray(strip), (0, top))
            yield bottom, height

    def crop(self, size: tuple[int, int], rows: range, cols: range) -> np.ndarray:
        """Return part of the level that is `size` wide and high, as uint8 (rows, cols, 3)."""
        if not rows or not cols:
            return np.empty((len(rows), len(cols), 3), np.uint8)
        if self._preview is not None and self._is_costly(size):
            return _enlarged(self._preview, size, rows, cols)
        pixels = np.empty((len(rows), len(cols), 3), np.uint8)
        for top, block_rows, crop_rows in _block_overlaps(rows):
            for left, block_cols, crop_cols in _block_overlaps(cols):
                block = self._cached_block(size, left, top)
                pixels[crop_rows, crop_cols] = block[block_rows, block_cols]
        return pixels

    def _read_block(self, size: tuple[int, int], left: int, top: int) -> np.ndarray:
        width, height = size
        rows = range(top, min(top + _BLOCK_PX, height))
        cols = range(left, min(left + _BLOCK_PX, width))
        return self._read(size, rows, cols)

    def _read(self, size: tuple[int, int], rows: range, cols: range) -> np.ndarray:
        bounds = self.slide.bounds
        pixel_width = bounds.width / size[0]
        pixel_height = bounds.height / size[1]
        box = Box(
            bounds.x + cols.start * pixel_width,
            bounds.y + rows.start * pixel_height,
            len(cols) * pixel_width,
            len(rows) * pixel_height,
        )
        pixels, unreadable = self.slide.overview(box, (len(cols), len(rows)))
        pixels = self.slide.to_srgb(pixels)
        pixels[unreadable] = 0  # White would pass for glass.
        return pixels

    def _is_costly(self, size: tuple[int, int]) -> bool:
        """Whether a level of this size is made from far more of the file's pixels than it has."""
        bounds = self.slide.bounds
        wanted = bounds.width / size[0]
        coarsest_usable = wanted * _LEVEL_TOLERANCE
        stored = max(factor for factor in self.slide.downsamples if factor <= coarsest_usable)
        stored_pixels = bounds.width * bounds.height / stored**2
        return wanted / stored > _COSTLY_REDUCTION and stored_pixels > _COSTLY_PIXELS

    def _rough_preview(self, thumbnail: Placed | None) -> Image.Image:
        bounds = self.slide.bounds
        preview = Image.new("RGB", bounds.fitted(_PREVIEW_PX), _GREY)
        if thumbnail is None:
            return preview
        scale = np.divide(preview.size, bounds[2:])
        corner = (np.subtract(thumbnail.box[:2], bounds[:2]) * scale).round().astype(int)
        size = (scale * thumbnail.box[2:]).round().astype(int).clip(1)
        picture = Image.fromarray(thumbnail.values).resize(size.tolist(), Image.Resampling.BILINEAR)
        preview.paste(picture, corner.tolist())
        return preview


class PyramidLevel:
    """One level, which is indexed like a uint8 array (rows, cols, 3) and reads just that part."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, pyramid: Pyramid, size: tuple[int, int]) -> None:
        self._pyramid = pyramid
        width, height = size
        self.shape = height, width, 3
        self.size = math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        height, width, _ = self.shape
        row_key, col_key, *band_keys = _key_for_each_axis(key, self.ndim)
        rows, row_key = _span_to_read(row_key, height)
        cols, col_key = _span_to_read(col_key, width)
        pixels = self._pyramid.crop((width, height), rows, cols)
        return pixels[row_key, col_key, *band_keys]


def _key_for_each_axis(key: Any, ndim: int) -> list[Any]:
    """Spell out an array's index, in which an ellipsis or the last axes may be left open."""
    keys = list(key) if isinstance(key, tuple) else [key]
    for axis, axis_key in enumerate(keys):
        if axis_key is Ellipsis:
            open_axes = ndim - (len(keys) - 1)
            return keys[:axis] + [slice(None)] * open_axes + keys[axis + 1 :]
    return keys + [slice(None)] * (ndim - len(keys))


def _span_to_read(key: Any, length: int) -> tuple[range, Any]:
    """Return the span of an axis that an index touches, and the same index within that span."""
    wanted = np.arange(length)[key]
    span = range(wanted.min(), wanted.max() + 1) if wanted.size else range(0)
    if isinstance(key, slice):
        return span, slice(None, None, key.step)
    return span, wanted - span.start


def _block_overlaps(span: range) -> Iterator[tuple[int, slice, slice]]:
    """Yield each block's start along an axis, and its overlap as slices of it and of the span."""
    first_block = span.start - span.start % _BLOCK_PX
    for block_start in range(first_block, span.stop, _BLOCK_PX):
        start = max(block_start, span.start)
        stop = min(block_start + _BLOCK_PX, span.stop)
        in_block = slice(start - block_start, stop - block_start)
        in_span = slice(start - span.start, stop - span.start)
        yield block_start, in_block, in_span


def _enlarged(preview: Image.Image, size: tuple[int, int], rows: range, cols: range) -> np.ndarray:
    """Return part of the preview, as it would be if the whole were resized to `size`."""
    scale = np.divide(preview.size, size)
    left, top = (scale * (cols.start, rows.start)).clip(0, preview.size).tolist()
    right, bottom = (scale * (cols.stop, rows.stop)).clip(0, preview.size).tolist()
    edges = left, top, right, bottom
    return np.asarray(preview.resize((len(cols), len(rows)), Image.Resampling.BILINEAR, edges))
