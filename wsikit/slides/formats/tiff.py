"""Plain TIFF, OME-TIFF and Aperio's JPEG slides, read without OpenSlide."""

import logging
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage, TiffPageSeries

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution, source
from wsikit.slides.formats.image import ImageSource
from wsikit.slides.formats.ome_xml import OmeScan, names_an_extra, read_scans
from wsikit.slides.formats.scanner import OpenSlideSource
from wsikit.slides.formats.tiff_planes import Plane, SharedFile, planes_of
from wsikit.slides.source import Level, Mpp, Source

_EXTRA_WORD = re.compile(r"\b(label|macro|thumbnail|overview)\b", re.IGNORECASE)
_LARGEST_LEVEL_SHARE = 0.6
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
# For these microscopes' layouts tifffile would open other files, or follow pages without a limit.
_AS_PLAIN_TIFF: dict[str, Any] = {"_multifile": False} | {
    f"is_{layout}": False for layout in ("lsm", "mmstack", "ndpi", "ndtiff", "scanimage")
}

# With no handler, Python would print tifffile's complaints, which quote a file's free text.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(path: Path) -> Source:
    """Read it directly if we can; Pillow and OpenSlide take the rarer layouts."""
    with TiffFile(path, **_AS_PLAIN_TIFF) as tiff:
        page = tiff.pages.first
        limits.check_size(path, (page.imagewidth, page.imagelength))
        # Counting the pages would never end if they form a loop.
        with suppress(IndexError):
            limits.check_pages(path, tiff.pages[limits.MAX_PAGES].treeindex[0] + 1)
        scans = read_scans(path, tiff.ome_metadata) if tiff.ome_metadata else []
        if _is_aperio(page):
            if page.compression != COMPRESSION.JPEG or page.imagedepth > 1:
                return OpenSlideSource(path)
        elif page.compression not in TIFF.DECOMPRESSORS:
            raise WsikitError(f"{path} uses an unknown compression. Save it as a JPEG or LZW TIFF.")
        elif not _is_plain_colour(page) or page.tags.valueof("Orientation", 1) != 1:
            source.check_one_picture(path, len(tiff.series[0].pages), "pages")
            return ImageSource(path)
        return TiffSource(path, tiff, scans)


class TiffSource(Source):
    def __init__(self, path: Path, tiff: TiffFile, scans: list[OmeScan]) -> None:
        self.from_scanner = _is_aperio(tiff.pages.first)
        self.format = "aperio" if self.from_scanner else "ome-tiff" if tiff.is_ome else "tiff"
        main = max(tiff.series, key=lambda it: (not _is_extra(it), math.prod(_size(it))))
        key = main.keyframe
        source.check_samples(path, key.dtype)
        self._bits = key.bitspersample
        self._alpha = key.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        self.colour = self._colour(path, main)
        self.mpp = _tagged_mpp(tiff, key)
        source.check_one_picture(
            path, source.count_scenes([it.mpp for it in scans]), "scanned regions"
        )
        if scan := next((it for it in scans if it.size == _size(main)), None):
            self.mpp = scan.mpp or self.mpp
            self._bits = max(scan.significant_bits or self._bits, 8)
            if self.colour == "rgb":
                self.colour = source.colour_of(3, scan.channels)
        if not self.from_scanner and not (tiff.is_ome and self.mpp):
            source.check_one_picture(path, _count_pictures(tiff, main), "images")

        self._file = SharedFile(path)
        try:
            self._planes = [self._planes_of(series) for series in _pyramid(tiff, main)]
            firsts = [planes[0] for planes in self._planes]
            for plane in firsts:
                limits.check_level(path, plane.size, plane.chunk, plane.samples)
        except Exception:
            self.close()
            raise
        stored = source.pyramid([it.size for it in firsts], [it.chunk for it in firsts])
        self.levels = [_shrunk(it, by) for it in stored for by in firsts[it.index].shrinks]

    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray | None:
        parts = []
        for plane in self._planes[level.index]:
            if (part := plane.read(col, row, level.shrink)) is None:
                return None
            parts.append(part)
        samples = parts[0] if len(parts) == 1 else np.dstack(parts)
        return source.to_rgb(samples, self._bits, alpha=self._alpha)

    def close(self) -> None:
        self._file.close()

    def _colour(self, path: Path, main: TiffPageSeries) -> source.Colour:
        key = main.keyframe
        if len(main.pages) == 1:
            return source.colour_of(key.samplesperpixel - self._alpha)
        if key.samplesperpixel > 1 or "Z" in main.axes or "T" in main.axes:
            source.check_one_picture(path, len(main.pages), "pages, focal planes or time points")
        # Bio-Formats may store 8-bit RGB as three channels, a page each.
        is_rgb = main.axes == "CYX" and len(main.pages) == 3 and key.bitspersample == 8
        return "rgb" if is_rgb else "multichannel"

    def _planes_of(self, series: TiffPageSeries) -> list[Plane]:
        planes = []
        for page in series.pages[:3]:
            if page is None:
                raise WsikitError(f"{self._file.path} lacks one of its channels. Copy it again.")
            planes += planes_of(self._file, page)
        return planes if self._alpha else planes[:3]


def _is_aperio(page: TiffPage) -> bool:
    return page.is_tiled and page.description.startswith("Aperio")


def _is_plain_colour(page: TiffPage) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK) and page.bitspersample > 1


def _size(series: TiffPageSeries) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _is_extra(series: TiffPageSeries) -> bool:
    """A label or macro image, which can be larger than a small scan."""
    return names_an_extra(series.name) or _described_as_extra(series.keyframe)


def _described_as_extra(page: TiffPage) -> bool:
    """The first page's description is about the whole file, and Aperio's fields are free text."""
    return page.treeindex != (0,) and bool(_EXTRA_WORD.search(page.description.partition("|")[0]))


def _count_pictures(tiff: TiffFile, main: TiffPageSeries) -> int:
    """Where no resolutions tell them apart, an image of nearly the main one's size is another."""
    return sum(
        math.prod(_size(series)) > _LARGEST_LEVEL_SHARE * math.prod(_size(main))
        and not series.keyframe.subfiletype
        and not _is_extra(series)
        for series in tiff.series
    )


def _pyramid(tiff: TiffFile, main: TiffPageSeries) -> list[TiffPageSeries]:
    """The main image and its smaller copies. A label or macro image is never one of them."""
    width, height = _size(main)
    found = {(width, height): main}
    for series in [main] if tiff.is_ome else tiff.series:
        for level in series.levels:
            key, (across, down) = level.keyframe, _size(level)
            if (
                abs(across * height / width - down) <= 1 + height / width
                and (key.is_tiled or key.is_subifd)
                and (key.dtype, level.axes) == (main.keyframe.dtype, main.axes)
                and not _described_as_extra(key)
            ):
                found.setdefault((across, down), level)
    return [found[size] for size in sorted(found, reverse=True)]


def _shrunk(level: Level, by: int) -> Level:
    (width, height), (chunk_width, chunk_height) = level.size, level.chunk
    size, chunk = (-(-width // by), -(-height // by)), (chunk_width // by, chunk_height // by)
    return Level(level.index, size, chunk, (level.downsample[0] * by, level.downsample[1] * by), by)


def _tagged_mpp(tiff: TiffFile, page: TiffPage) -> Mpp | None:
    stated = re.search(r"\|\s*MPP\s*=\s*([^|\s]+)", page.description)
    if stated and (mpp := resolution.from_length(stated[1], stated[1])):
        return mpp
    if "XResolution" not in page.tags:
        return None
    unit = (tiff.imagej_metadata or {}).get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit)
    return resolution.from_density(*page.resolution, unit)
