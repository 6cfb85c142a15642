"""Which of a file's images is the slide, and what its channels are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides.reader import Colour, Mpp, Reader

_EXTRA_NAME = re.compile(
    r"(.* - )?(slide ?)?(label|macro|thumbnail|overview|preview)( mask)?([ _]?(image|\d+))*", re.I
)
_OVERVIEW_WORD = re.compile("overview|preview", re.I)
_FLUOROPHORE = re.compile(r"dapi|hoechst|fitc|tritc|[gry]fp|cy\d|alexa|af ?\d{3}|opal|texas", re.I)
_PRIMARIES = {"FF0000": "r(ed)?", "00FF00": "g(reen)?", "0000FF": "b(lue)?"}


@dataclass(frozen=True)
class Channel:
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
    """Whether this is what writers call the label or another picture that comes with a slide."""
    return bool(_EXTRA_NAME.fullmatch(name.strip()))


def names_an_overview(name: str) -> bool:
    """Return whether this is what writers call a low-power scan of the whole glass."""
    return names_an_extra(name) and bool(_OVERVIEW_WORD.search(name.rpartition(" - ")[2]))


def check_one_picture(path: Path, count: int, what: str) -> None:
    """Reading the first of several would answer for a part of the file as if it were the whole."""
    if count > 1:
        raise WsikitError(f"{path} holds {count:,} {what}. Export each as a file of its own.")


def arrange_channels(count: int, channels: Sequence[Channel] = ()) -> tuple[Colour, list[int]]:
    """What `count` channels show, and which to read: red, green, blue and any fourth."""
    order = list(range(min(count, 3)))
    if any(_FLUOROPHORE.search(it.name) for it in channels):
        return "fluorescence", order
    if count not in (3, 4):
        return "grey" if count == 1 else "multichannel", order
    named = [
        [
            at
            for at, it in enumerate(channels)
            if re.search(rf"(?i)(^|[^a-z]){word}($|[^a-z])", it.name)
        ]
        for word in _PRIMARIES.values()
    ]
    shown = [
        [at for at, it in enumerate(channels) if it.shown_as.upper() == code] for code in _PRIMARIES
    ]
    for found in (named, shown) if len(channels) == count else ():
        if len({each[0] for each in found if len(each) == 1}) == 3:
            order = [each[0] for each in found]
            break
    return "rgb", order + [at for at in range(count) if at not in order]


def fourth_is_opacity(reader: Reader, dtype: np.dtype) -> bool:
    """For a fourth channel that no header explains. One that holds a picture is no spare."""
    samples = reader.spread_samples(dtype)
    fourth = samples[:, -1]
    if not len(fourth) or fourth.min() == fourth.max():
        return False
    is_clear = fourth == 0
    if np.mean(is_clear | (fourth == fourth.max())) < 0.95:
        reader.colour = "multichannel"
        return False
    return not np.ptp(samples[is_clear, :3], axis=0).any() if is_clear.any() else False
