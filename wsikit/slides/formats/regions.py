"""A file's several scanned regions, laid side by side as one slide."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides import limits
from wsikit.slides.colours.depth import WHITE
from wsikit.slides.focus import sharpest_plane
from wsikit.slides.formats.contents import check_one_picture
from wsikit.slides.formats.levels import has_shape_of
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Reader
from wsikit.slides.resampling import read_boxes

_CHUNK_PX = 512
# Regions start on multiples of this, and lie at least half as far apart.
_STEP_PX = 2048
_PATCH_PX, _PATCHES_A_SIDE = 32, 5


def as_one(path: Path, regions: Sequence[Reader]) -> Reader:
    return regions[0] if len(regions) == 1 else RegionsReader(path, regions)


class RegionsReader(Reader):
    """Many files give no places, so they lie in rows, at the finest of their resolutions."""

    from_scanner = True

    def __init__(self, path: Path, regions: Sequence[Reader]) -> None:
        if len({it.colour for it in regions}) > 1 or not all(it.mpp for it in regions):
            check_one_picture(path, len(regions), "images that are not scanned alike")
        for region in regions:
            if region.planes > 1:
                region.plane = sharpest_plane(path, region)
        largest = max(regions, key=lambda it: math.prod(it.levels[0].size))
        if any(_is_level_of(largest, it) for it in regions):
            raise WsikitError(
                f"{path} holds a smaller copy of its image under the same µm/px, so its scale is "
                "in doubt. Export it as one pyramid."
            )
        self._readers, self.format, self.colour = regions, largest.format, largest.colour
        self._largest, self.mpp = largest, min(it.mpp for it in regions if it.mpp)
        self._scales = [np.divide(it.mpp or 1, self.mpp) for it in regions]
        sizes = [it * each.levels[0].size for it, each in zip(self._scales, regions, strict=True)]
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


def _is_level_of(full: Reader, other: Reader) -> bool:
    """Some converters write each level as an image, and repeat level 0's resolution on it."""
    sizes = full.levels[0].size, other.levels[0].size
    if not has_shape_of(*sizes) or (factor := sizes[0][0] / sizes[1][0]) < 1.9:
        return False
    places = (np.linspace(0, max(side - _PATCH_PX, 0), _PATCHES_A_SIDE) // 1 for side in sizes[1])
    boxes = np.array([(*it, _PATCH_PX, _PATCH_PX) for it in itertools.product(*places)])
    ours, theirs = (
        read_boxes(reader, list(map(Box._make, each.tolist())), (_PATCH_PX, _PATCH_PX))[0]
        .mean(3)
        .reshape(len(boxes), -1)
        for reader, each in ((full, boxes * factor), (other, boxes))
    )
    textured = [(a, b) for a, b in zip(ours, theirs, strict=True) if min(a.std(), b.std()) > 3]
    return bool(textured) and np.median([np.corrcoef(*it)[0, 1] for it in textured]) > 0.8
