"""Tell a Zarr chunk that was lost from one that was left out because it is blank."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.slides.formats import damage
from wsikit.slides.formats.zarr.arrays import stored_chunks
from wsikit.slides.reader import Level
from wsikit.slides.remote.paths import RemotePath

_FAR_FROM_BLANK = 1 / 8
_LEAST_LOST_SHARE = 0.01
# A coarse pixel at a chunk's edge is mixed with the neighbouring chunk.
_MARGIN_PX = 3


class Picture:
    """One level's array, read as (H, W, C) in the chosen focal plane and channels."""

    def __init__(self, array: Any, axes: Sequence[str], channels: list[int], folder: Path) -> None:
        self._array, self._axes, self._channels, self._folder = array, axes, channels, folder
        self._stored = stored_chunks(array)
        self.size = array.shape[axes.index("x")], array.shape[axes.index("y")]
        self.chunk = array.chunks[axes.index("x")], array.chunks[axes.index("y")]
        self.fill = array.fill_value or 0
        self.is_empty = not _holds_chunks(folder)

    def read(self, plane: int, start: Any, stop: Any) -> np.ndarray:
        return self._select(self._array.__getitem__, plane, *map(slice, start, stop))

    def is_stored(self, plane: int, start: Any, stop: Any) -> np.ndarray:
        """Bool (rows, columns, C) for the chunks under a rectangle."""
        first = np.floor_divide(start, self.chunk) * self.chunk
        return self._select(self._stored, plane, *map(slice, first, stop, self.chunk))

    def is_written(self, plane: int, start: Any, stop: Any, channels: np.ndarray) -> bool:
        """Whether a rectangle can be believed. A raw chunk of zeros may be waiting for its data."""
        if not self.is_stored(plane, start, stop)[..., channels].all():
            return False
        first = np.floor_divide(start, self.chunk) * self.chunk
        return not self.ends_in_zeros(plane, first) or bool(
            self.read(plane, first, first + self.chunk).any()
        )

    def ends_in_zeros(self, plane: int, corner: Any) -> bool:
        """Whether a file of this chunk does. Blosc too stores raw what it cannot compress."""
        places = {"x": [corner[0]], "y": [corner[1]], "z": [plane], "c": self._channels}
        for place in itertools.product(*(places.get(axis, [0]) for axis in self._axes)):
            cell = np.floor_divide(place, self._array.shards or self._array.chunks).tolist()
            file = self._folder / self._array.metadata.encode_chunk_key(tuple(cell))
            if file.is_file() and damage.closing_zeros(file) > damage.MOST_CLOSING_ZEROS:
                return True
        return False

    def _select(self, get: Any, plane: int, x: slice, y: slice) -> np.ndarray:
        cuts = {"y": y, "x": x, "c": slice(max(self._channels) + 1)}
        samples = get(tuple(cuts.get(axis, plane * (axis == "z")) for axis in self._axes))
        kept = [axis for axis in self._axes if axis in cuts]
        samples = samples.transpose([kept.index(axis) for axis in cuts if axis in kept])
        return np.atleast_3d(samples)[..., self._channels]


class Gaps:
    """Judges a blank part by the other levels, and failing them by its edges."""

    def __init__(self, pictures: Sequence[Picture], levels: Sequence[Level]) -> None:
        self._pictures, self._levels = pictures, levels
        # A converter that was stopped leaves its last levels empty.
        self._unfinished = any(it.is_empty for it in pictures)

    def require_none(
        self, level: Level, plane: int, corner: Any, samples: np.ndarray, white: float
    ) -> None:
        picture = self._pictures[level.index]
        across, down = picture.chunk
        for y in range(0, samples.shape[0], down):
            for x in range(0, samples.shape[1], across):
                chunk = samples[y : y + down, x : x + across]
                start = np.add(corner, (x, y))
                stop = start + chunk.shape[1::-1]
                fill = picture.fill
                blank = _equals(chunk[-1], fill).all(0)
                if blank.any() and (blank := _equals(chunk, fill).all((0, 1))).any():
                    missing = blank & ~picture.is_stored(plane, start, stop)[0, 0]
                    if missing.any() and self._is_lost(
                        level, plane, start, stop, missing, fill, white
                    ):
                        raise ValueError("a chunk is missing")
                # Zeros that end a chunk's file may be a copy that was never finished.
                if (zeroed := ~chunk[-1].any(0)).any() and picture.ends_in_zeros(plane, start):
                    start[1] += np.flatnonzero(chunk[..., zeroed].any((1, 2))).max(initial=-1) + 1
                    zeroed &= picture.is_stored(plane, start, stop)[0, 0]
                    if zeroed.any() and self._is_lost(level, plane, start, stop, zeroed, 0, white):
                        raise ValueError("a chunk ends in zeros")

    def _is_lost(
        self,
        level: Level,
        plane: int,
        start: Any,
        stop: Any,
        channels: Any,
        blank: float,
        white: float,
    ) -> bool:
        if self._unfinished:
            return True
        at = self._levels.index(level)
        if at:
            # It costs only time to go to the finer level, wherever that holds anything.
            finer = self._levels[at - 1]
            scale = np.divide(level.downsample, finer.downsample)
            low, high = (start * scale).astype(int), np.ceil(stop * scale).astype(int)
            return bool(self._pictures[finer.index].is_stored(plane, low, high).any()) or (
                self._is_lost(
                    finer, plane, low, np.minimum(high, finer.size), channels, blank, white
                )
            )
        for coarser in self._levels[1:]:
            low = np.ceil(start / coarser.downsample).astype(int) + _MARGIN_PX
            high = np.minimum(stop / coarser.downsample, coarser.size).astype(int) - _MARGIN_PX
            other = self._pictures[coarser.index]
            if (low >= high).any():
                return self._is_a_stripe(plane, start, stop, channels)
            if other.is_written(plane, low, high, channels):
                probes = other.read(plane, low, high)[..., channels].astype(float)
                far = ~_equals(probes, blank) & ~(abs(probes - blank) <= white * _FAR_FROM_BLANK)
                return bool(far.any(-1).mean() > _LEAST_LOST_SHARE)
        return self._cuts_the_picture(plane, start, stop, channels, blank)

    def _is_a_stripe(self, plane: int, start: Any, stop: Any, channels: Any) -> bool:
        """For zeros too thin to show in another level: a border has no picture beyond it."""
        picture = self._pictures[0]
        if stop[1] >= picture.size[1] or not picture.ends_in_zeros(plane, start):
            return False
        below = picture.read(plane, (start[0], stop[1]), (stop[0], stop[1] + 1))
        return bool(below[..., channels].all())

    def _cuts_the_picture(
        self, plane: int, start: Any, stop: Any, channels: Any, blank: float
    ) -> bool:
        """A scanner leaves out only what lies beyond glass, in every channel and not just last."""
        picture = self._pictures[0]
        (left, top), (right, bottom) = np.maximum(start - 1, 0), np.minimum(stop + 1, picture.size)
        if not channels[:3].all():
            return bool(
                channels[:3].any() and picture.read(plane, start, stop)[..., ~channels].min() > 0
            )
        edges = [
            ((start[0], top), (stop[0], top + 1)),
            ((start[0], bottom - 1), (stop[0], bottom)),
            ((left, start[1]), (left + 1, stop[1])),
            ((right - 1, start[1]), (right, stop[1])),
        ]
        lines = [picture.read(plane, *edge).reshape(-1, len(channels)) for edge in edges]
        lines = [line[~_equals(line, blank).all(1)] for line in lines]
        if any(map(damage.shows_tissue, lines)):
            return True
        width, height = picture.size
        return bool(
            len(lines[0]) > 2
            and picture.is_stored(plane, (0, 0), (width, 1)).all()
            and not picture.is_stored(plane, (0, height - 1), (width, height)).any()
        )


def _holds_chunks(folder: Path) -> bool:
    if isinstance(folder, RemotePath):
        return not folder.is_listable or any(it.name != "zarr.json" for it in folder.glob("[!.]*"))
    return any(
        not name.startswith(".") and name != "zarr.json"
        for _, _, names in os.walk(folder, followlinks=True)
        for name in names
    )


def _equals(samples: np.ndarray, value: float) -> np.ndarray:
    return np.isnan(samples) if np.isnan(value) else samples == value
