"""Work out how far each stored level of a pyramid is shrunk."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from wsikit.slides.geometry import Box
from wsikit.slides.limits import count_chunks
from wsikit.slides.reader import Level, Mpp, Reader
from wsikit.slides.resampling import read_overview

Size = tuple[int, int]

# Spacings are written with few digits, so a stated 3.97 means 4.
_STATED_TOLERANCE = 0.011
# Tiles are a multiple of this, and so is whatever was padded to them.
_PADDING_STEP_PX = 16
_LARGEST_PADDING_PX = 1024
_MOST_CHUNKS_COMPARED = 512
_COMPARED_PX = 128


def pyramid(
    sizes: Sequence[Size], chunks: Sequence[Size], spacings: Sequence[Mpp | None] = ()
) -> list[Level]:
    """The levels, finest first, with their padding cut off. `spacings` may be in any one unit.

    A level whose scale is in doubt is left out, since a finer one can always serve for it.
    """
    levels, padded = [Level(0, sizes[0], chunks[0])], False
    spacings = spacings or [None] * len(sizes)
    for index in range(1, len(sizes)):
        size, chunk, own, first = sizes[index], chunks[index], spacings[index], spacings[0]
        scale = _stated(levels[0], size, chunk, np.divide(own, first)) if own and first else None
        scale = scale or _inferred(levels[0], levels[-1], size, chunk, padded)
        if scale and scale[0] > levels[-1].downsample[0]:
            used = np.minimum(size, np.ceil(np.divide(sizes[0], scale))).astype(int).tolist()
            padded |= max(np.subtract(size, used)) > 1
            levels.append(Level(index, (used[0], used[1]), chunk, scale))
    return levels


def confirmed(reader: Reader, stored_sizes: Sequence[Size]) -> list[Level]:
    """The reader's levels, less any that does not show what the finer one does.

    A level of a few whole tiles may be mostly padding, and its size then fits a wrong factor.
    """
    kept = [level for level in reader.levels if not level.index]
    box = Box(0, 0, *kept[0].size)
    for index in sorted({level.index for level in reader.levels} - {0}):
        finer = [level for level in kept if level.index == kept[-1].index]
        own = [level for level in reader.levels if level.index == index]
        is_cheap = count_chunks(finer[0].size, finer[0].chunk) <= _MOST_CHUNKS_COMPARED
        if is_cheap and not np.mod(stored_sizes[index], own[0].chunk).any():
            size = box.fitted(min(_COMPARED_PX, max(own[0].size)))
            (ours, lost), (theirs, also_lost) = (
                read_overview(reader, box, size, each) for each in (own, finer)
            )
            change = np.where((lost | also_lost)[..., None], 0, ours.astype(np.float32) - theirs)
            # Blurred, since the two are resampled differently.
            if np.abs(ndimage.uniform_filter(change, (7, 7, 1))).max() > 30:
                continue
        kept += own
    return kept


def with_shrinks(level: Level, shrinks: Sequence[int]) -> list[Level]:
    """The level as it is decoded at each fraction of its size."""
    (width, height), (across, down), (x, y) = level.size, level.chunk, level.downsample
    return [
        Level(
            level.index,
            (-(-width // by), -(-height // by)),
            (across // by, down // by),
            (x * by, y * by),
            by,
        )
        for by in shrinks
    ]


def has_shape_of(full: Size, size: Size) -> bool:
    return abs(size[0] * full[1] / full[0] - size[1]) <= 1 + full[1] / full[0]


def _stated(base: Level, size: Size, chunk: Size, stated: np.ndarray) -> tuple[float, float] | None:
    """Some writers repeat level 0's spacing, or state one at which the level falls short."""
    if not (np.isfinite(stated).all() and stated.min() > 1 + _STATED_TOLERANCE):
        return None
    whole = _whole_factor(base.size, size)
    padded = _may_be_padded(size, chunk)
    if whole and (not padded or np.allclose(stated, whole, rtol=0.05)):
        return whole, whole
    nearest = round(stated[0])
    is_near = padded and np.allclose(stated, nearest, rtol=_STATED_TOLERANCE)
    # A writer that resizes to a rounded size may state the exact ratio, which is then the truth.
    is_ratio = np.abs(base.size / stated - size).max() < 0.5
    scale = np.full(2, float(nearest)) if is_near and not is_ratio else stated
    padding = max(_LARGEST_PADDING_PX, *base.chunk) * _may_be_padded(base.size, base.chunk)
    shortfall = (base.size - np.add(size, 1) * scale).clip(0)
    fits = (shortfall <= np.minimum(padding, np.divide(base.size, 2.5))).all()
    return (float(scale[0]), float(scale[1])) if fits else None


def _inferred(
    base: Level, finer: Level, size: Size, chunk: Size, padded: bool
) -> tuple[float, float] | None:
    """From the sizes alone. Writers shrink by a whole factor, and round or pad to whole tiles."""
    whole = _whole_factor(base.size, size)
    if whole and not padded:
        return whole, whole
    if not np.mod(size, np.lcm(chunk, _PADDING_STEP_PX)).any():
        # Level 0 may be padded too.
        least = np.subtract(base.size, 0 if np.mod(base.size, base.chunk).any() else base.chunk)
        factors = [
            factor
            for factor in (finer.downsample[0] * step for step in range(2, 33))
            if (np.divide(base.size, factor) > np.subtract(size, chunk)).all()
            and (least / factor < np.add(size, 1)).all()
        ]
        return (factors[0], factors[0]) if len(factors) == 1 else None
    if whole:
        return whole, whole
    ratios = base.size[0] / size[0], base.size[1] / size[1]
    return ratios if has_shape_of(base.size, size) else None


def _whole_factor(full: Size, size: Size) -> float | None:
    """Sizes are rounded, so a ratio of 4.0003 means 4."""
    whole = max(round(np.divide(full, size)[np.argmax(size)]), 1)
    return float(whole) if (np.abs(np.divide(full, whole) - size) < 1).all() else None


def _may_be_padded(size: Size, chunk: Size) -> bool:
    return not (np.mod(size, _PADDING_STEP_PX).any() and np.mod(size, chunk).any())
