"""Scanners' own formats, through OpenSlide."""

import re
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.formats.layout.levels import pyramid
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Reader

_CHUNK_PX = 512
_HANDY_TILE_PX = 128, 2048
# What follows a quotation mark or a line break in OpenSlide's messages may be the file's own text.
_QUOTATION = re.compile(r"[\"'`] ?(?!t\b)|\n")
# OpenSlide's other messages are about damage, and may quote the file's free text.
_UNSUPPORTED = re.compile(
    r"unsupported(?! or)|not support|n't support|dissimilar|direction attr", re.I
)


def vendor_of(path: Path) -> str | None:
    """Return OpenSlide's name for a file's format, or None if it knows none."""
    return openslide.OpenSlide.detect_format(path)


def open_with_openslide(path: Path) -> Reader | None:
    """Open a file if OpenSlide knows its format."""
    return OpenSlideReader(path) if vendor_of(path) else None


class OpenSlideReader(Reader):
    """Reads a slide through as many OpenSlide handles as there are threads that read it."""

    from_scanner = True

    def __init__(self, path: Path) -> None:
        self._path = path
        handle = _open_handle(path)
        # One read error spoils a handle for good, so no two reads share one at a time.
        self._idle = [handle]
        facts = dict(handle.properties)
        self.format = facts["openslide.vendor"]
        self.mpp = resolution.from_length(
            facts.get("openslide.mpp-x"), facts.get("openslide.mpp-y")
        )
        self._background = "#" + facts.get("openslide.background-color", "ffffff")
        sizes = handle.level_dimensions
        tiles = [_stored_tile(facts, index) for index in range(len(sizes))]
        for size, tile in zip(sizes, tiles, strict=True):
            limits.check_level(path, size, tile)
        self._openslide_downsamples = handle.level_downsamples
        spacings = [(downsample, downsample) for downsample in handle.level_downsamples]
        self.levels = pyramid(sizes, [_chunk_to_read(tile) for tile in tiles], spacings)
        centre_x = facts.get("hamamatsu.XOffsetFromSlideCentre")
        centre_y = facts.get("hamamatsu.YOffsetFromSlideCentre")
        if centre_x and centre_y:
            self.centre_nm = float(centre_x), float(centre_y)
        self._has_profile = "openslide.icc-size" in facts
        if "openslide.bounds-width" in facts:
            self.bounds = Box(*(int(facts[f"openslide.bounds-{side}"]) for side in Box._fields))

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        try:
            handle = self._idle.pop()
        except IndexError:
            handle = openslide.OpenSlide(self._path)
        # OpenSlide divides the corner by its own 4.0003, to find the place in the level.
        downsample = self._openslide_downsamples[level.index]
        width, height = level.chunk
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

    def icc_profile(self) -> bytes | None:
        if not self._has_profile:
            return None
        with openslide.OpenSlide(self._path) as handle:
            return handle.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _open_handle(path: Path) -> openslide.OpenSlide:
    """Open a file, and put it into words if OpenSlide says that it is of an unsupported kind."""
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        reason = _QUOTATION.split(str(error))[0]
        if not _UNSUPPORTED.search(reason):
            raise
        raise WsikitError(
            f"{path} is of a kind that OpenSlide cannot read ({reason.strip(': ')}). "
            "Convert it to OME-TIFF or OME-Zarr."
        ) from error


def _stored_tile(facts: dict[str, str], index: int) -> tuple[int, int]:
    width, height = (
        int(facts.get(f"openslide.level[{index}].tile-{side}", _CHUNK_PX))
        for side in ("width", "height")
    )
    return width, height


def _chunk_to_read(tile: tuple[int, int]) -> tuple[int, int]:
    """Return the stored tile where it is a handy size, so that damage is confined to it."""
    smallest, largest = _HANDY_TILE_PX
    return tile if min(tile) >= smallest and max(tile) <= largest else (_CHUNK_PX, _CHUNK_PX)
