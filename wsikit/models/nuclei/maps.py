"""What the network for nuclei gives, and how that becomes separate nuclei. It needs no torch.

The network answers for each *cell* of 2 × 2 pixels. As in Cheng et al., "Panoptic-DeepLab",
CVPR 2020, the peaks of one map are the centres, and every cell points to the centre of its nucleus.
"""

import numpy as np
from skimage.measure import label

MPP = 0.5
"""The resolution at which the network sees tissue, in µm/px."""
CELL_PX = 2
STRIDE_PX = 8
"""A window's sides are multiples of this. So is any shift that leaves the maps as they are."""
MARGIN_PX = 24
"""Nearer than this to a window's edge, the maps suffer from what the network could not see."""
REACH_PX = 32
"""No pixel of a nucleus is further than this from its peak, along either axis."""
LEAST_AREA_PX = 20
"""Anything smaller is no nucleus."""

INSIDE = slice(0, 4)
"""The channels with the logit that each pixel of a cell, row by row, lies in a nucleus."""
CENTRE = 4
"""The channel with the logit of a map that peaks at each nucleus's centre."""
OFFSET = slice(5, 7)
"""The channels with the way from a cell to the centre of its nucleus: rows and columns of cells."""
CHANNELS = 7

_LEAST_CENTRE_LOGIT = -0.5
# Without a floor, the sure background on both sides would flatten a thin nucleus's peak.
_CENTRE_FLOOR = -2.5
_LEAST_INSIDE_LOGIT = -0.7
# In cells: how far a peak must be the highest point, and by how far a cell may miss its peak.
_PEAK_RADIUS = 3
_CATCH_RADIUS = 3
_LONGEST_OFFSET = REACH_PX // CELL_PX - _CATCH_RADIUS - 1


def separate_nuclei(maps: np.ndarray) -> np.ndarray:
    """Return the nuclei in the network's maps as a label image.

    A nucleus depends only on the maps within `2 * REACH_PX` of its peak, so it comes out the
    same from any crop that holds those.

    Parameters
    ----------
    maps : (rows, cols, CHANNELS) array of float
        Of one window, or of several that were joined.

    Returns
    -------
    (rows * CELL_PX, cols * CELL_PX) array of int32
        0 outside nuclei, which are numbered from 1 with no gap. Each is one 4-connected piece.
    """
    rows, cols = maps.shape[:2]
    is_inside = np.empty((rows * CELL_PX, cols * CELL_PX), bool)
    is_occupied = np.zeros((rows, cols), bool)
    for channel, (row, col) in enumerate(np.ndindex(CELL_PX, CELL_PX)):
        is_pixel_inside = maps[..., channel] > _LEAST_INSIDE_LOGIT
        is_inside[row::CELL_PX, col::CELL_PX] = is_pixel_inside
        is_occupied |= is_pixel_inside
    peaks = _peaks(_smoothed(maps[..., CENTRE]), is_occupied)
    owners = _owners(maps, is_occupied, peaks)
    labels = owners.repeat(CELL_PX, axis=1).repeat(CELL_PX, axis=0)
    labels *= is_inside
    return _pieces_at(labels, peaks)


def _smoothed(centre: np.ndarray) -> np.ndarray:
    """Return the map of centres without the ripples that would give one nucleus two peaks."""
    padded = np.pad(np.maximum(centre, _CENTRE_FLOOR), 1, mode="edge")
    down = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return (down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]) / 16


def _steps_within(radius: int) -> list[tuple[int, int]]:
    """Return the steps (rows, cols) to every cell of a disc, with the longest first."""
    span = range(-radius, radius + 1)
    steps = [(row, col) for row in span for col in span if row**2 + col**2 <= radius**2 + 1]
    return sorted(steps, key=np.linalg.norm, reverse=True)


def _peaks(centre: np.ndarray, is_occupied: np.ndarray) -> np.ndarray:
    """Return the cells (N, 2) where the map of centres peaks. Of equal ones, the first counts."""
    padded = np.pad(centre, _PEAK_RADIUS, constant_values=-np.inf)
    width = padded.shape[1]
    heights = padded.ravel()
    is_candidate = np.pad(is_occupied & (centre > _LEAST_CENTRE_LOGIT), _PEAK_RADIUS)
    places = np.flatnonzero(is_candidate)
    for row, col in reversed(_steps_within(_PEAK_RADIUS)):
        step = row * width + col
        beats = np.greater if step < 0 else np.greater_equal
        places = places[beats(heights[places], heights[places + step])]
    return np.column_stack(np.divmod(places, width)) - _PEAK_RADIUS


def _owners(maps: np.ndarray, is_occupied: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """Return for each cell the number of the peak that it points to, from 1, or else 0."""
    rows, cols = is_occupied.shape
    border = _LONGEST_OFFSET
    nearest_peak = np.zeros((rows + 2 * border, cols + 2 * border), np.int32)
    numbers = np.arange(1, len(peaks) + 1)
    peak_rows, peak_cols = peaks.T
    for row, col in _steps_within(_CATCH_RADIUS):
        nearest_peak[peak_rows + border + row, peak_cols + border + col] = numbers
    cell_rows, cell_cols = np.divmod(np.flatnonzero(is_occupied), cols)
    row_steps, col_steps = _steps_to_centre(maps, cell_rows, cell_cols).T + border
    owners = np.zeros((rows, cols), np.int32)
    owners[is_occupied] = nearest_peak[cell_rows + row_steps, cell_cols + col_steps]
    owners[peak_rows, peak_cols] = numbers
    return owners


def _steps_to_centre(maps: np.ndarray, cell_rows: np.ndarray, cell_cols: np.ndarray) -> np.ndarray:
    """Return the way (N, 2) from cells to their centres, corrected by the cells it leads to."""
    offsets = maps[cell_rows, cell_cols, OFFSET]
    first = np.rint(offsets.clip(-_LONGEST_OFFSET, _LONGEST_OFFSET)).astype(np.intp)
    nearer_rows = (cell_rows + first[:, 0]).clip(0, maps.shape[0] - 1)
    nearer_cols = (cell_cols + first[:, 1]).clip(0, maps.shape[1] - 1)
    offsets = first + maps[nearer_rows, nearer_cols, OFFSET]
    return np.rint(offsets.clip(-_LONGEST_OFFSET, _LONGEST_OFFSET)).astype(np.intp)


def _pieces_at(labels: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """Return only the connected piece at each peak, if it is large enough, numbered anew."""
    pieces, count = label(labels, connectivity=1, return_num=True)
    peak_rows, peak_cols = peaks.T * CELL_PX
    at_peaks = np.zeros(len(peaks), pieces.dtype)
    for row, col in np.ndindex(CELL_PX, CELL_PX):
        at_peaks = np.maximum(at_peaks, pieces[peak_rows + row, peak_cols + col])
    is_labelled = labels > 0
    piece_of_pixel = pieces[is_labelled]
    areas = np.bincount(piece_of_pixel, minlength=count + 1)
    kept = at_peaks[areas[at_peaks] >= LEAST_AREA_PX]
    numbers = np.zeros(count + 1, np.int32)
    numbers[kept] = np.arange(1, len(kept) + 1)
    labels[is_labelled] = numbers[piece_of_pixel]
    return labels
