"""What a file format must supply: levels, each a grid of chunks that decode one at a time."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box

WHITE = 255
_FLUOROPHORE = re.compile(r"dapi|hoechst|fitc|tritc|[gry]fp|cy\d|alexa|af ?\d{3}|opal|texas", re.I)

Colour = Literal["rgb", "grey", "multichannel", "fluorescence"]
Mpp = tuple[float, float]


@dataclass(frozen=True)
class Level:
    """A stored level, decoded at `1 / shrink` of its size. Sizes are in the decoded pixels."""

    index: int
    size: tuple[int, int]
    chunk: tuple[int, int]
    downsample: tuple[float, float] = (1.0, 1.0)
    shrink: int = 1


class Source(ABC):
    """An open file. `levels[0]` is the full resolution."""

    format: str
    levels: list[Level]
    mpp: Mpp | None = None
    bounds: Box | None = None
    colour: Colour = "rgb"
    from_scanner = False
    planes = 1
    """How many focal planes there are. `plane` is the one that is read."""
    plane = 0

    @abstractmethod
    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray | None:
        """uint8 (H, W, 3), or None where nothing was scanned. Thread-safe; raises if damaged.

        A chunk at the level's edge may be cropped or padded.
        """

    @abstractmethod
    def close(self) -> None: ...


def pyramid(
    sizes: Sequence[tuple[int, int]],
    chunks: Sequence[tuple[int, int]],
    stated: Sequence[float] | None = None,
) -> list[Level]:
    """Writers shrink by a whole factor and round the size, so a ratio of 4.0003 means 4.

    A level that fits no whole factor has its `stated` downsample, or else the ratio of the sizes.
    """

    def downsample(index: int) -> tuple[float, float]:
        ratios = np.divide(sizes[0], sizes[index])
        whole = max(round(ratios[np.argmax(sizes[index])]), 1)
        if (np.abs(np.divide(sizes[0], whole) - sizes[index]) < 1).all():
            return float(whole), float(whole)
        return (stated[index], stated[index]) if stated else (float(ratios[0]), float(ratios[1]))

    return [
        Level(index, size, chunk, downsample(index))
        for index, (size, chunk) in enumerate(zip(sizes, chunks, strict=True))
    ]


def check_samples(path: Path, dtype: np.dtype | None) -> None:
    if dtype is None or dtype.kind != "u" or dtype.itemsize > 2:
        raise WsikitError(f"{path} holds {dtype} values. Save it as 8-bit or 16-bit RGB.")


def check_one_picture(path: Path, count: int, what: str) -> None:
    """Reading the first of several would answer for a part of the file as if it were the whole."""
    if count > 1:
        raise WsikitError(f"{path} holds {count:,} {what}. Export each as a file of its own.")


def count_scenes(mpps: Sequence[Mpp | None]) -> int:
    """How many images were scanned as finely as the finest. Labels and overviews were not."""
    known = [mpp[0] for mpp in mpps if mpp]
    return sum(mpp < 1.5 * min(known) for mpp in known)


def colour_of(channels: int, names: Sequence[object] = ()) -> Colour:
    if any(_FLUOROPHORE.search(str(name)) for name in names):
        return "fluorescence"
    return "rgb" if channels == 3 else "grey" if channels == 1 else "multichannel"


def to_rgb(samples: np.ndarray, bits: int, *, alpha: bool = False) -> np.ndarray:
    """(H, W, C) unsigned samples as uint8 RGB: the first three channels, over white."""
    if bits > 8:
        samples = np.minimum(samples >> (bits - 8), 255).astype(np.uint8)
    elif bits < 8:
        samples = samples * np.uint8(255 // (2**bits - 1))
    if alpha:
        samples, opacity = samples[..., :-1], samples[..., -1:]
        if opacity.min() < 255:
            ink = (WHITE - samples).astype(np.uint16) * opacity
            samples = (WHITE - (ink + 127) // 255).astype(np.uint8)
    if samples.shape[2] < 3:
        return samples[..., :1].repeat(3, axis=2)
    return samples[..., :3]
