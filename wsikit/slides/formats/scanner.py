"""Scanners' own formats, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from wsikit.slides import resolution
from wsikit.slides.geometry import Box
from wsikit.slides.source import Level, Source, check_size

_CHUNK_PX = 512


def vendor_of(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


class OpenSlideSource(Source):
    from_scanner = True

    def __init__(self, path: Path) -> None:
        self._path = path
        handle = openslide.OpenSlide(path)
        # One read error spoils a handle for good, so no two reads share one at a time.
        self._idle = [handle]
        facts = dict(handle.properties)
        self.format = facts["openslide.vendor"]
        self.mpp = resolution.from_length(
            facts.get("openslide.mpp-x"), facts.get("openslide.mpp-y")
        )
        self._background = "#" + facts.get("openslide.background-color", "ffffff")
        self.levels = [
            Level(index, size, _chunk(facts, index), (downsample, downsample))
            for index, (size, downsample) in enumerate(
                zip(handle.level_dimensions, handle.level_downsamples, strict=True)
            )
        ]
        check_size(path, handle.dimensions, self.levels[0].chunk)
        if "openslide.bounds-width" in facts:
            self.bounds = Box(*(int(facts[f"openslide.bounds-{side}"]) for side in Box._fields))

    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray:
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = openslide.OpenSlide(self._path)
        (width, height), downsample = level.chunk, level.downsample[0]
        corner = round(col * width * downsample), round(row * height * downsample)
        try:
            region = handle.read_region(corner, level.index, level.chunk)
        except openslide.OpenSlideError:
            handle.close()
            raise
        self._idle.append(handle)
        opaque = Image.new("RGB", level.chunk, self._background)
        opaque.paste(region, mask=region)
        return np.asarray(opaque)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _chunk(facts: dict[str, str], index: int) -> tuple[int, int]:
    """The stored tile where it is a handy size, so that damage is confined to it."""
    width, height = (
        int(facts.get(f"openslide.level[{index}].tile-{side}", 0)) for side in ("width", "height")
    )
    handy = 128 <= width <= 2048 and 128 <= height <= 2048
    return (width, height) if handy else (_CHUNK_PX, _CHUNK_PX)
