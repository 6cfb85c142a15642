"""A file's several scanned regions, laid side by side as one slide."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import WHITE
from wsikit.slides.formats.contents import check_one_picture
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Reader
from wsikit.slides.resampling import read_boxes

_CHUNK_PX = 512
# Regions start on multiples of this, and lie at least half as far apart.
_STEP_PX = 2048
SAME_OBJECTIVE = 1.5
"""Scans whose resolutions differ by less than this factor."""


class RegionsReader(Reader):
    """Many files give no places, so they lie in rows.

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
        self.mpp = min(mpp for mpp in mpps if mpp[0] * SAME_OBJECTIVE > max(mpps)[0])
        coarse = [region for region in regions if region.mpp and region.mpp >= self.mpp]
        largest = max(coarse, key=lambda region: math.prod(region.levels[0].size))
        self._readers, self.format, self.colour = regions, largest.format, largest.colour
        self._largest, self._hidden = largest, hidden
        self.notes = tuple(note for region in regions for note in region.notes)
        if len(coarse) < len(regions):
            self.notes += (
                f"Of the file's {len(regions):,} scans, {len(regions) - len(coarse):,} came from a "
                f"stronger objective. All are read at {resolution.describe(self.mpp)}.",
            )
        self._scales = [np.divide(it.mpp or 1, self.mpp) for it in regions]
        sizes = [it * each.levels[0].size for it, each in zip(self._scales, regions, strict=True)]
        self.region_sizes = tuple(region.levels[0].size for region in regions)
        self.regions = _laid_out(np.round(sizes).astype(int))
        width, height = np.max([np.add(it[:2], it[2:]) for it in self.regions], axis=0).tolist()
        limits.check_size(path, (width, height))
        self.levels = [
            Level(it.index, size, (_CHUNK_PX, _CHUNK_PX), it.downsample, it.shrink)
            for it in largest.levels
            for size in [
                (math.ceil(width / it.downsample[0]), math.ceil(height / it.downsample[1]))
            ]
        ]

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        corner, chunk = np.multiply((col, row), _CHUNK_PX), None
        for reader, place, scale in zip(self._readers, self.regions, self._scales, strict=True):
            origin = np.divide(place[:2], level.downsample).round()
            end = origin + np.divide(place[2:], level.downsample).round()
            start, stop = np.maximum(origin, corner), np.minimum(end, corner + _CHUNK_PX)
            if (start < stop).all():
                step, (width, height) = (
                    level.downsample / scale,
                    (stop - start).astype(int).tolist(),
                )
                box = Box(*((start - origin) * step).tolist(), *((stop - start) * step).tolist())
                [pixels], [is_readable] = read_boxes(reader, [box], (width, height))
                if not is_readable:
                    raise ValueError("a region is damaged")
                for repeated in self._hidden.get(reader, ()):
                    _whiten(pixels, box, repeated)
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


def _whiten(pixels: np.ndarray, shown: Box, hidden: Box) -> None:
    """Paint white the part of `hidden` that lies in `pixels`, which show the box `shown`."""
    scale = np.divide(pixels.shape[1::-1], shown[2:])
    start = np.subtract(hidden[:2], shown[:2]) * scale
    end = start + np.multiply(hidden[2:], scale)
    left, top = start.round().clip(0).astype(int)
    right, bottom = end.round().clip(0).astype(int)
    pixels[top:bottom, left:right] = WHITE


def _laid_out(sizes: np.ndarray) -> tuple[Box, ...]:
    spaces = -(-(sizes + _STEP_PX // 2) // _STEP_PX) * _STEP_PX
    widest, boxes = 2 * math.sqrt(spaces.prod(1).sum()), []
    x = y = bottom = 0
    for size, (across, down) in zip(sizes.tolist(), spaces.tolist(), strict=True):
        if x and x + across > widest:
            x, y = 0, bottom
        boxes.append(Box(x, y, *size))
        x, bottom = x + across, max(bottom, y + down)
    return tuple(boxes)
