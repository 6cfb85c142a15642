"""A file's several scanned regions, laid side by side as one slide."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import WHITE
from wsikit.slides.formats.layout.contents import check_one_picture
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Reader
from wsikit.slides.resampling import resample_boxes

_CHUNK_PX = 512
# Regions start on multiples of this, and lie at least half as far apart.
_STEP_PX = 2048
SAME_OBJECTIVE = 1.5
"""Scans whose resolutions differ by less than this factor came from one objective."""


class RegionsReader(Reader):
    """Reads several regions as one slide. They lie in rows, since many files give no places.

    Their common resolution is that of the coarsest objective, so that a model which needs a finer
    one refuses the slide. `hidden` has, for a region, the boxes of it that another region repeats.
    """

    from_scanner = True

    def __init__(
        self, path: Path, regions: Sequence[Reader], hidden: Mapping[Reader, Sequence[Box]]
    ) -> None:
        mpps = [region.mpp for region in regions if region.mpp]
        if len({region.colour for region in regions}) > 1 or len(mpps) < len(regions):
            check_one_picture(path, len(regions), "images that are not scanned alike")
        coarsest_mpp = max(mpps)[0]
        self.mpp = min(mpp for mpp in mpps if mpp[0] * SAME_OBJECTIVE > coarsest_mpp)
        coarse = [region for region in regions if region.mpp and region.mpp >= self.mpp]
        self._largest = max(coarse, key=lambda region: math.prod(region.levels[0].size))
        self._readers = regions
        self._hidden = hidden
        self.format = self._largest.format
        self.colour = self._largest.colour
        self.notes = tuple(note for region in regions for note in region.notes)
        if len(coarse) < len(regions):
            self.notes += (
                f"Of the file's {len(regions):,} scans, {len(regions) - len(coarse):,} came from a "
                f"stronger objective. All are read at {resolution.describe(self.mpp)}.",
            )

        self.region_sizes = tuple(region.levels[0].size for region in regions)
        self._scales = np.divide(mpps, self.mpp)
        self.regions = _laid_out(np.round(self._scales * self.region_sizes).astype(int))
        width = int(max(box.x + box.width for box in self.regions))
        height = int(max(box.y + box.height for box in self.regions))
        limits.check_size(path, (width, height))
        self.levels = []
        for level in self._largest.levels:
            size = math.ceil(width / level.downsample[0]), math.ceil(height / level.downsample[1])
            self.levels.append(replace(level, size=size, chunk=(_CHUNK_PX, _CHUNK_PX)))

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        corner = np.multiply((col, row), _CHUNK_PX)
        chunk = None
        for reader, place, scale in zip(self._readers, self.regions, self._scales, strict=True):
            region_start = np.divide(place[:2], level.downsample).round()
            region_stop = region_start + np.divide(place[2:], level.downsample).round()
            start = np.maximum(region_start, corner)
            stop = np.minimum(region_stop, corner + _CHUNK_PX)
            if (start >= stop).any():
                continue
            to_region_px = level.downsample / scale
            box_corner = (start - region_start) * to_region_px
            box_size = (stop - start) * to_region_px
            box = Box(*box_corner.tolist(), *box_size.tolist())
            width, height = (stop - start).astype(int).tolist()
            pixels = self._read_from(reader, box, (width, height))
            if chunk is None:
                chunk = np.full((_CHUNK_PX, _CHUNK_PX, 3), WHITE, np.uint8)
            x, y = (start - corner).astype(int)
            chunk[y : y + height, x : x + width] = pixels
        return chunk

    def icc_profile(self) -> bytes | None:
        return self._largest.icc_profile()

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def _read_from(self, reader: Reader, box: Box, size_px: tuple[int, int]) -> np.ndarray:
        """Return a box of one region, with white in place of what another region repeats."""
        [pixels], [is_readable] = resample_boxes(reader, [box], size_px)
        if not is_readable:
            raise ValueError("a region is damaged")
        for repeated in self._hidden.get(reader, ()):
            _whiten(pixels, box, repeated)
        return pixels


def _whiten(pixels: np.ndarray, shown: Box, hidden: Box) -> None:
    """Paint white the part of `hidden` that lies in `pixels`, which show the box `shown`."""
    scale = np.divide(pixels.shape[1::-1], shown[2:])
    start = np.subtract(hidden[:2], shown[:2]) * scale
    end = start + np.multiply(hidden[2:], scale)
    left, top = start.round().clip(0).astype(int)
    right, bottom = end.round().clip(0).astype(int)
    pixels[top:bottom, left:right] = WHITE


def _laid_out(sizes: np.ndarray) -> tuple[Box, ...]:
    """Return a place for each of (N, 2) sizes, in rows that make a landscape picture."""
    spaces = np.ceil((sizes + _STEP_PX // 2) / _STEP_PX).astype(int) * _STEP_PX
    widest_row = 2 * math.sqrt(spaces.prod(axis=1).sum())
    boxes = []
    x = y = bottom = 0
    for size, (space_width, space_height) in zip(sizes.tolist(), spaces.tolist(), strict=True):
        if x and x + space_width > widest_row:
            x = 0
            y = bottom
        boxes.append(Box(x, y, *size))
        x += space_width
        bottom = max(bottom, y + space_height)
    return tuple(boxes)
