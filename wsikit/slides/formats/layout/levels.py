"""Work out how far each stored level of a pyramid is shrunk."""

import math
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
_WHOLE_FACTOR_TOLERANCE = 0.05
_LARGEST_STEP = 32
"""The most by which a padded level is taken to be smaller than the one before it."""
# Padding is at most one part in this many of level 0.
_PARTS_TO_ONE_OF_PADDING = 2.5
# Tiles are a multiple of this, and so is whatever was padded to them.
_PADDING_STEP_PX = 16
_LARGEST_PADDING_PX = 1024
_MOST_CHUNKS_COMPARED = 512
_COMPARED_PX = 128
_BLUR_PX = 7
_MOST_GREY_CHANGE = 30


def pyramid(
    sizes: Sequence[Size], chunks: Sequence[Size], spacings: Sequence[Mpp | None] = ()
) -> list[Level]:
    """Return the levels, finest first, with their padding cut off.

    `spacings` may be in any one unit. A level whose scale is in doubt is left out, since a finer
    one can always serve for it.
    """
    base = Level(0, sizes[0], chunks[0])
    levels = [base]
    spacings = spacings or [None] * len(sizes)
    base_spacing = spacings[0]
    has_padding = False
    for index in range(1, len(sizes)):
        size = sizes[index]
        chunk = chunks[index]
        spacing = spacings[index]
        scale = None
        if spacing and base_spacing:
            scale = _stated_scale(base, size, chunk, np.divide(spacing, base_spacing))
        if scale is None:
            scale = _inferred_scale(base, levels[-1], size, chunk, has_padding)
        if scale is None or not scale[0] > levels[-1].downsample[0]:
            continue
        unpadded_size = np.ceil(np.divide(base.size, scale))
        width, height = np.minimum(size, unpadded_size).astype(int).tolist()
        has_padding |= max(size[0] - width, size[1] - height) > 1
        levels.append(Level(index, (width, height), chunk, scale))
    return levels


def confirmed(reader: Reader, stored_sizes: Sequence[Size]) -> list[Level]:
    """Return the reader's levels, less any that does not show what the finer one does.

    A level of a few whole tiles may be mostly padding, and its size then fits a wrong factor.
    """
    kept = [level for level in reader.levels if level.index == 0]
    box = Box(0, 0, *kept[0].size)
    for index in sorted({level.index for level in reader.levels} - {0}):
        finer = [level for level in kept if level.index == kept[-1].index]
        coarser = [level for level in reader.levels if level.index == index]
        is_cheap = count_chunks(finer[0].size, finer[0].chunk) <= _MOST_CHUNKS_COMPARED
        is_in_doubt = is_cheap and _is_multiple(stored_sizes[index], coarser[0].chunk)
        if not is_in_doubt or _look_alike(reader, box, coarser, finer):
            kept += coarser
    return kept


def _look_alike(reader: Reader, box: Box, coarser: list[Level], finer: list[Level]) -> bool:
    """Return whether two stored levels show the same picture, wherever both can be read."""
    size_px = box.fitted(min(_COMPARED_PX, max(coarser[0].size)))
    coarse_pixels, coarse_lost = read_overview(reader, box, size_px, coarser)
    fine_pixels, fine_lost = read_overview(reader, box, size_px, finer)
    change = coarse_pixels.astype(np.float32) - fine_pixels
    change[coarse_lost | fine_lost] = 0
    # Blurred, since the two are resampled differently.
    blurred = ndimage.uniform_filter(change, (_BLUR_PX, _BLUR_PX, 1))
    return bool(np.abs(blurred).max() <= _MOST_GREY_CHANGE)


def with_shrinks(level: Level, shrinks: Sequence[int]) -> list[Level]:
    """Return the level as it is decoded at each fraction of its size."""
    decodes = []
    for shrink in shrinks:
        size = math.ceil(level.size[0] / shrink), math.ceil(level.size[1] / shrink)
        chunk = level.chunk[0] // shrink, level.chunk[1] // shrink
        downsample = level.downsample[0] * shrink, level.downsample[1] * shrink
        decodes.append(Level(level.index, size, chunk, downsample, shrink))
    return decodes


def has_shape_of(full: Size, size: Size) -> bool:
    """Return whether two sizes have the same proportions, but for rounding."""
    return abs(size[0] * full[1] / full[0] - size[1]) <= 1 + full[1] / full[0]


def _stated_scale(
    base: Level, size: Size, chunk: Size, stated: np.ndarray
) -> tuple[float, float] | None:
    """Return the downsample that a header states, or None if it cannot be true.

    Some writers repeat level 0's spacing, or state one at which the level falls short.
    """
    if not (np.isfinite(stated).all() and stated.min() > 1 + _STATED_TOLERANCE):
        return None
    whole = _whole_factor(base.size, size)
    may_be_padded = _may_be_padded(size, chunk)
    if whole and (not may_be_padded or np.allclose(stated, whole, rtol=_WHOLE_FACTOR_TOLERANCE)):
        return whole, whole
    nearest = round(stated[0])
    is_near = may_be_padded and np.allclose(stated, nearest, rtol=_STATED_TOLERANCE)
    # A writer that resizes to a rounded size may state the exact ratio, which is then the truth.
    is_ratio = np.abs(base.size / stated - size).max() < 0.5
    scale = np.full(2, float(nearest)) if is_near and not is_ratio else stated

    # At this scale the level must cover all of level 0 that is not padding.
    most_padding = 0
    if _may_be_padded(base.size, base.chunk):
        most_padding = max(_LARGEST_PADDING_PX, *base.chunk)
    most_shortfall = np.minimum(most_padding, np.divide(base.size, _PARTS_TO_ONE_OF_PADDING))
    shortfall = (base.size - np.add(size, 1) * scale).clip(0)
    if (shortfall <= most_shortfall).all():
        return float(scale[0]), float(scale[1])
    return None


def _inferred_scale(
    base: Level, finer: Level, size: Size, chunk: Size, has_padding: bool
) -> tuple[float, float] | None:
    """Return the downsample that the sizes alone suggest, or None if it is in doubt.

    Writers shrink by a whole factor, and then round or pad to whole tiles. `has_padding` says
    that a finer level was padded.
    """
    whole = _whole_factor(base.size, size)
    if whole and not has_padding:
        return whole, whole
    if _is_multiple(size, np.lcm(chunk, _PADDING_STEP_PX)):
        factors = _padded_factors(base, finer, size, chunk)
        return (factors[0], factors[0]) if len(factors) == 1 else None
    if whole:
        return whole, whole
    ratios = base.size[0] / size[0], base.size[1] / size[1]
    return ratios if has_shape_of(base.size, size) else None


def _padded_factors(base: Level, finer: Level, size: Size, chunk: Size) -> list[float]:
    """Return the factors that shrink level 0 to `size`, once it is padded to whole tiles."""
    least_base_size = np.array(base.size)
    if _is_multiple(base.size, base.chunk):  # Level 0 may be padded too.
        least_base_size -= base.chunk
    factors = []
    for step in range(2, _LARGEST_STEP + 1):
        factor = finer.downsample[0] * step
        reaches_last_tile = (np.divide(base.size, factor) > np.subtract(size, chunk)).all()
        fits = (least_base_size / factor < np.add(size, 1)).all()
        if reaches_last_tile and fits:
            factors.append(factor)
    return factors


def _whole_factor(full: Size, size: Size) -> float | None:
    """Return the whole number that shrinks `full` to `size`, but for rounding, if there is one."""
    longer_axis = np.argmax(size)
    whole = max(round(np.divide(full, size)[longer_axis]), 1)
    fits = (np.abs(np.divide(full, whole) - size) < 1).all()
    return float(whole) if fits else None


def _may_be_padded(size: Size, chunk: Size) -> bool:
    return _is_multiple(size, _PADDING_STEP_PX) or _is_multiple(size, chunk)


def _is_multiple(size: Size, step: Size | np.ndarray | int) -> bool:
    """Return whether both sides are a whole number of steps."""
    return not np.mod(size, step).any()
