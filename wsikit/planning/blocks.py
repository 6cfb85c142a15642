"""A block: neighbouring tiles of one slide, small enough to send to a worker and to hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from wsikit.planning.stains import GroupStain
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.tiling.windows import read_boxes

MAX_BLOCK_PIXELS = 16_000_000


@dataclass(frozen=True, eq=False)
class Block:
    path: Path
    given_mpp: float | None
    """The resolution that the user gave, if the slide is read with it."""
    indices: np.ndarray
    """(N,): which tiles of the plan's grid these are."""
    windows_level0: np.ndarray
    """(N, K, 4): the K windows of each tile."""
    window_px: tuple[int, int]
    stain_matrix: np.ndarray
    stain: GroupStain

    @property
    def window_count(self) -> int:
        return math.prod(self.windows_level0.shape[:2])

    def read(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """uint8 (M, H, W, 3) windows and which were readable, a bounded part at a time."""
        status = self.path.stat()
        slide = _held_open(self.path, self.given_mpp, status.st_mtime_ns, status.st_size)
        boxes = self.windows_level0.reshape(-1, 4)
        step = max(MAX_BLOCK_PIXELS // math.prod(self.window_px), 1)
        for start in range(0, len(boxes), step):
            part = boxes[start : start + step]
            pixels, readable = read_boxes(slide, part, self.window_px)
            _mirror_overhang(pixels, part, slide.bounds)
            yield self.stain.correct(pixels), readable


def release_slides() -> None:
    """Let go of the slides that this process keeps open between blocks."""
    _held_open.cache_clear()


@lru_cache(maxsize=2)
def _held_open(path: Path, mpp: float | None, *_version: int) -> Slide:
    return open_slide(path, override_mpp=mpp)


def _mirror_overhang(pixels: np.ndarray, boxes: np.ndarray, bounds: Box) -> None:
    """Fill the windows of an image that is narrower than one. White would look like fat."""
    size = np.array(pixels.shape[2:0:-1])
    scale = size / boxes[:, 2:]
    # Half a pixel of overhang is left alone, and a wider one also loses the half-white last line.
    before = (bounds[:2] - boxes[:, :2]) * scale
    after = (boxes[:, :2] + boxes[:, 2:] - bounds[:2] - bounds[2:]) * scale
    before, after = (np.where(each > 0.5, np.ceil(each), 0).astype(int) for each in (before, after))
    for index in np.flatnonzero((before + after).any(1) & (before + after < size).all(1)):
        (left, top), (right, bottom) = before[index], after[index]
        inside = pixels[index, top : size[1] - bottom, left : size[0] - right]
        pixels[index] = np.pad(inside, ((top, bottom), (left, right), (0, 0)), mode="symmetric")
