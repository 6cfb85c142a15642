"""Tell a file's scans from its other images, and work out what their channels show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides.reader import ColourMode, Mpp, Reader

_EXTRA_NAME = re.compile(
    r"(.* - )?(slide ?)?(label|macro|thumbnail|overview|preview)( mask)?([ _]?(image|\d+))*", re.I
)
_OVERVIEW_WORD = re.compile("overview|preview", re.I)
_FLUOROPHORE = re.compile(r"dapi|hoechst|fitc|tritc|[gry]fp|cy\d|alexa|af ?\d{3}|opal|texas", re.I)
_PRIMARIES = {"FF0000": "r(ed)?", "00FF00": "g(reen)?", "0000FF": "b(lue)?"}
# Of the pixels of a channel that is opacity, this many are wholly clear or wholly opaque.
_LEAST_CLEAR_OR_OPAQUE_SHARE = 0.95


@dataclass(frozen=True)
class Channel:
    """What a header says of one channel."""

    name: str = ""
    shown_as: str = ""
    """The colour that viewers give it, as RRGGBB."""


@dataclass(frozen=True)
class Series:
    """What a header says of one image."""

    name: str
    size: tuple[int, int]
    mpp: Mpp | None
    channels: tuple[Channel, ...] = ()
    significant_bits: int = 0


def names_an_extra(name: str) -> bool:
    """Return whether this is what writers call the label, or another picture beside a scan."""
    return bool(_EXTRA_NAME.fullmatch(name.strip()))


def names_an_overview(name: str) -> bool:
    """Return whether this is what writers call a low-power scan of the whole glass."""
    return names_an_extra(name) and bool(_OVERVIEW_WORD.search(name.rpartition(" - ")[2]))


def check_one_picture(path: Path, count: int, what: str) -> None:
    """Refuse a file of several pictures. Reading the first would answer for only a part of it."""
    if count > 1:
        raise WsikitError(f"{path} holds {count:,} {what}. Export each as a file of its own.")


def arrange_channels(count: int, channels: Sequence[Channel] = ()) -> tuple[ColourMode, list[int]]:
    """Return what `count` channels show, and which to read: red, green, blue and any fourth."""
    order = list(range(min(count, 3)))
    if any(_FLUOROPHORE.search(channel.name) for channel in channels):
        return "fluorescence", order
    if count == 1:
        return "grey", order
    if count not in (3, 4):
        return "multichannel", order
    if len(channels) == count:
        order = _primaries_by_name(channels) or _primaries_by_colour(channels) or order
    fourth = [index for index in range(count) if index not in order]
    return "rgb", order + fourth


def _primaries_by_name(channels: Sequence[Channel]) -> list[int] | None:
    """Return which channels are named red, green and blue, if that is clear."""
    matches = []
    for word in _PRIMARIES.values():
        pattern = re.compile(rf"(^|[^a-z]){word}($|[^a-z])", re.IGNORECASE)
        matches.append([bool(pattern.search(channel.name)) for channel in channels])
    return _only_matches(matches)


def _primaries_by_colour(channels: Sequence[Channel]) -> list[int] | None:
    """Return which channels are shown as red, green and blue, if that is clear."""
    matches = []
    for colour in _PRIMARIES:
        matches.append([channel.shown_as.upper() == colour for channel in channels])
    return _only_matches(matches)


def _only_matches(matches: list[list[bool]]) -> list[int] | None:
    """Return the channel that matches each primary colour, if each has one of its own."""
    order = [row.index(True) for row in matches if sum(row) == 1]
    return order if len(set(order)) == len(_PRIMARIES) else None


def fourth_is_opacity(reader: Reader, dtype: np.dtype) -> bool:
    """Return whether a fourth channel that no header explains is opacity.

    If it holds a picture of its own, the reader's colour is set to `multichannel`.
    """
    samples = reader.spread_samples(dtype)
    fourth = samples[:, -1]
    if not len(fourth) or fourth.min() == fourth.max():
        return False
    is_clear = fourth == 0
    if np.mean(is_clear | (fourth == fourth.max())) < _LEAST_CLEAR_OR_OPAQUE_SHARE:
        reader.colour = "multichannel"
        return False
    if not is_clear.any():
        return False
    # What is clear has no picture under it.
    return not np.ptp(samples[is_clear, :3], axis=0).any()
