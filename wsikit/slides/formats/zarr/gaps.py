"""Tell a Zarr chunk that was lost from one that was left out because it is blank."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.zarr.arrays import stored_chunks
from wsikit.slides.reader import Level
from wsikit.slides.remote.paths import RemotePath

_FAR_FROM_BLANK = 1 / 8
_LEAST_LOST_SHARE = 0.01
# A coarse pixel at a chunk's edge is mixed with the neighbouring chunk.
_MARGIN_PX = 3


class LevelArray:
    """One level's array, read as (H, W, C) in the chosen focal plane and channels.

    A rectangle is given by its `start` and its `stop`, each an (x, y) in the level's pixels.
    """

    def __init__(self, array: Any, axes: Sequence[str], channels: list[int], folder: Path) -> None:
        self._array = array
        self._axes = axes
        self._channels = channels
        self._folder = folder
        self._is_stored = stored_chunks(array)
        self.size = array.shape[axes.index("x")], array.shape[axes.index("y")]
        self.chunk = array.chunks[axes.index("x")], array.chunks[axes.index("y")]
        self.fill = array.fill_value or 0
        self.is_empty = not _holds_chunks(folder)

    def read(self, plane: int, start: Any, stop: Any) -> np.ndarray:
        """Return the samples of a rectangle."""
        cols = slice(start[0], stop[0])
        rows = slice(start[1], stop[1])
        return self._select(self._array.__getitem__, plane, cols, rows)

    def is_stored(self, plane: int, start: Any, stop: Any) -> np.ndarray:
        """Return whether each chunk under a rectangle is in the store, as (rows, columns, C)."""
        left, top = self._chunk_corner(start)
        cols = slice(left, stop[0], self.chunk[0])
        rows = slice(top, stop[1], self.chunk[1])
        return self._select(self._is_stored, plane, cols, rows)

    def is_written(self, plane: int, start: Any, stop: Any, channels: np.ndarray) -> bool:
        """Return whether a rectangle is all there. A raw chunk of zeros may await its data."""
        if not self.is_stored(plane, start, stop)[..., channels].all():
            return False
        corner = self._chunk_corner(start)
        if not self.ends_in_zeros(plane, corner):
            return True
        return bool(self.read(plane, corner, corner + self.chunk).any())

    def ends_in_zeros(self, plane: int, point: Any) -> bool:
        """Return whether a file of the chunk at a point ends in zeros.

        A compressed store can too, since Blosc stores raw what it cannot compress.
        """
        indices = {"x": [point[0]], "y": [point[1]], "z": [plane], "c": self._channels}
        for index in itertools.product(*(indices.get(axis, [0]) for axis in self._axes)):
            cell = np.floor_divide(index, self._array.shards or self._array.chunks).tolist()
            file = self._folder / self._array.metadata.encode_chunk_key(tuple(cell))
            if file.is_file() and damage.closing_zeros(file) > damage.MOST_CLOSING_ZEROS:
                return True
        return False

    def _chunk_corner(self, point: Any) -> np.ndarray:
        return np.floor_divide(point, self.chunk) * self.chunk

    def _select(self, get: Any, plane: int, cols: slice, rows: slice) -> np.ndarray:
        """Call `get` with a selection in the array's own axes, and return that as (H, W, C)."""
        slices = {"y": rows, "x": cols, "c": slice(max(self._channels) + 1)}
        indices = {"z": plane, **slices}
        samples = get(tuple(indices.get(axis, 0) for axis in self._axes))
        stored_order = [axis for axis in self._axes if axis in slices]
        order = [stored_order.index(axis) for axis in slices if axis in stored_order]
        return np.atleast_3d(samples.transpose(order))[..., self._channels]


class _Blank(NamedTuple):
    """A rectangle of a level, in which the `channels` of a bool (C,) hold only `value`."""

    level: Level
    plane: int
    start: np.ndarray
    stop: np.ndarray
    channels: np.ndarray
    value: float


class Gaps:
    """Judges whether a blank part was lost: by the other levels, and failing them by its edges."""

    def __init__(self, arrays: Sequence[LevelArray], levels: Sequence[Level], white: float) -> None:
        self._arrays = arrays
        self._levels = levels
        self._white = white
        # A converter that was stopped leaves its last levels empty.
        self._is_unfinished = any(array.is_empty for array in arrays)

    def require_none(self, level: Level, plane: int, corner: Any, samples: np.ndarray) -> None:
        """Raise if any stored chunk was lost, of the (H, W, C) samples read from `corner`."""
        width, height = self._arrays[level.index].chunk
        for y in range(0, samples.shape[0], height):
            for x in range(0, samples.shape[1], width):
                chunk = samples[y : y + height, x : x + width]
                start = np.add(corner, (x, y))
                if self._is_missing(level, plane, start, chunk):
                    raise ValueError("a chunk is missing")
                if self._is_cut_off(level, plane, start, chunk):
                    raise ValueError("a chunk ends in zeros")

    def _is_missing(self, level: Level, plane: int, start: np.ndarray, chunk: np.ndarray) -> bool:
        """Return whether a chunk that should be in the store is not."""
        array = self._arrays[level.index]
        # The last row alone rules out most chunks.
        if not _equals(chunk[-1], array.fill).all(axis=0).any():
            return False
        blank_channels = _equals(chunk, array.fill).all(axis=(0, 1))
        if not blank_channels.any():
            return False
        stop = start + chunk.shape[1::-1]
        absent = blank_channels & ~array.is_stored(plane, start, stop)[0, 0]
        return absent.any() and self._is_lost(_Blank(level, plane, start, stop, absent, array.fill))

    def _is_cut_off(self, level: Level, plane: int, start: np.ndarray, chunk: np.ndarray) -> bool:
        """Return whether the zeros that end a chunk's file are a copy that was never finished."""
        array = self._arrays[level.index]
        zeroed = ~chunk[-1].any(axis=0)
        if not zeroed.any() or not array.ends_in_zeros(plane, start):
            return False
        stop = start + chunk.shape[1::-1]
        filled_rows = np.flatnonzero(chunk[..., zeroed].any(axis=(1, 2)))
        zeros_start = np.add(start, (0, filled_rows.max(initial=-1) + 1))
        zeroed &= array.is_stored(plane, zeros_start, stop)[0, 0]
        return zeroed.any() and self._is_lost(_Blank(level, plane, zeros_start, stop, zeroed, 0))

    def _is_lost(self, blank: _Blank) -> bool:
        """Return whether a blank rectangle should show something."""
        if self._is_unfinished:
            return True
        position = self._levels.index(blank.level)
        if position == 0:
            return self._is_lost_from_level0(blank)
        # It costs only time to go to the finer level, wherever that holds anything.
        finer = self._levels[position - 1]
        scale = np.divide(blank.level.downsample, finer.downsample)
        start = (blank.start * scale).astype(int)
        stop = np.ceil(blank.stop * scale).astype(int)
        if self._arrays[finer.index].is_stored(blank.plane, start, stop).any():
            return True
        stop = np.minimum(stop, finer.size)
        return self._is_lost(blank._replace(level=finer, start=start, stop=stop))

    def _is_lost_from_level0(self, blank: _Blank) -> bool:
        """Return whether the first coarser level that has this rectangle shows something in it."""
        for coarser in self._levels[1:]:
            start = np.ceil(blank.start / coarser.downsample).astype(int) + _MARGIN_PX
            stop = np.minimum(blank.stop / coarser.downsample, coarser.size).astype(int)
            stop -= _MARGIN_PX
            if (start >= stop).any():
                return self._is_a_stripe(blank)
            array = self._arrays[coarser.index]
            if array.is_written(blank.plane, start, stop, blank.channels):
                samples = array.read(blank.plane, start, stop)[..., blank.channels].astype(float)
                is_near = abs(samples - blank.value) <= self._white * _FAR_FROM_BLANK
                is_blank = (is_near | _equals(samples, blank.value)).all(axis=-1)
                return bool(np.mean(~is_blank) > _LEAST_LOST_SHARE)
        return self._cuts_the_picture(blank)

    def _is_a_stripe(self, blank: _Blank) -> bool:
        """Return whether zeros that are too thin to show in another level have picture below."""
        array = self._arrays[0]
        left = blank.start[0]
        right, bottom = blank.stop
        if bottom >= array.size[1] or not array.ends_in_zeros(blank.plane, blank.start):
            return False
        below = array.read(blank.plane, (left, bottom), (right, bottom + 1))
        return bool(below[..., blank.channels].all())

    def _cuts_the_picture(self, blank: _Blank) -> bool:
        """Return whether a blank rectangle is one that no scanner would have left out.

        A scanner leaves out only what lies beyond glass. It does so in every channel, and not
        only in the last rows.
        """
        array = self._arrays[0]
        blank_colours = blank.channels[:3]
        if not blank_colours.any():
            return False
        if not blank_colours.all():
            samples = array.read(blank.plane, blank.start, blank.stop)
            return bool(samples[..., ~blank.channels].min() > 0)
        lines = self._lines_around(blank)
        if any(damage.shows_tissue(line) for line in lines):
            return True
        if len(lines[0]) <= 2:  # There is no picture above it.
            return False
        width, height = array.size

        def stored_in_row(y: int) -> np.ndarray:
            return array.is_stored(blank.plane, (0, y), (width, y + 1))

        first_row = stored_in_row(0)
        second_row_y = min(array.chunk[1], height - 1)
        # A copy begins at the corner, and may have stopped within the first row of chunks.
        has_stopped_early = first_row[0, 0].all() and not stored_in_row(second_row_y).any()
        return (first_row.all() or has_stopped_early) and not stored_in_row(height - 1).any()

    def _lines_around(self, blank: _Blank) -> list[np.ndarray]:
        """Return the (N, C) samples above, below, left and right of it, less any blank ones."""
        array = self._arrays[0]
        left, top = blank.start
        right, bottom = blank.stop
        outer_left, outer_top = np.maximum(blank.start - 1, 0)
        outer_right, outer_bottom = np.minimum(blank.stop + 1, array.size)
        edges = [
            ((left, outer_top), (right, outer_top + 1)),
            ((left, outer_bottom - 1), (right, outer_bottom)),
            ((outer_left, top), (outer_left + 1, bottom)),
            ((outer_right - 1, top), (outer_right, bottom)),
        ]
        lines = []
        for start, stop in edges:
            line = array.read(blank.plane, start, stop).reshape(-1, len(blank.channels))
            lines.append(line[~_equals(line, blank.value).all(axis=1)])
        return lines


def _holds_chunks(folder: Path) -> bool:
    """Return whether an array's folder has more than its metadata, or cannot be listed."""
    if isinstance(folder, RemotePath):
        if not folder.is_listable:
            return True
        return any(child.name != "zarr.json" for child in folder.glob("[!.]*"))
    for _, _, names in os.walk(folder, followlinks=True):
        if any(not name.startswith(".") and name != "zarr.json" for name in names):
            return True
    return False


def _equals(samples: np.ndarray, value: float) -> np.ndarray:
    return np.isnan(samples) if np.isnan(value) else samples == value
