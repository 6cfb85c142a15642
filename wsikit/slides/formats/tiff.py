"""Plain TIFF, OME-TIFF and Aperio's JPEG slides, read without OpenSlide."""

import math
import re
from pathlib import Path

import numpy as np
from defusedxml import ElementTree
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage, TiffPageSeries

from wsikit.errors import WsikitError
from wsikit.slides import resolution, source
from wsikit.slides.formats.image import ImageSource
from wsikit.slides.formats.scanner import OpenSlideSource
from wsikit.slides.formats.tiff_planes import Plane, SharedFile, planes_of
from wsikit.slides.source import Level, Mpp, Source

_NOT_THE_SLIDE = re.compile(r"\b(label|macro|thumbnail|overview)\b", re.IGNORECASE)
_LARGEST_LEVEL_SHARE = 0.6
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}


def open_tiff(path: Path) -> Source:
    """Read it directly if we can; Pillow and OpenSlide take the rarer layouts."""
    with TiffFile(path) as tiff:
        page = tiff.pages.first
        source.check_size(path, (page.imagewidth, page.imagelength), (1, 1))
        if _is_aperio(page):
            if page.compression != COMPRESSION.JPEG or page.imagedepth > 1:
                return OpenSlideSource(path)
        elif page.compression not in TIFF.DECOMPRESSORS:
            raise WsikitError(f"{path} uses an unknown compression. Save it as a JPEG or LZW TIFF.")
        elif not _is_plain_colour(page) or page.tags.valueof("Orientation", 1) != 1:
            source.check_one_picture(path, len(tiff.series[0].pages), "pages")
            return ImageSource(path)
        return TiffSource(path, tiff)


class TiffSource(Source):
    def __init__(self, path: Path, tiff: TiffFile) -> None:
        self.from_scanner = _is_aperio(tiff.pages.first)
        self.format = "aperio" if self.from_scanner else "ome-tiff" if tiff.is_ome else "tiff"
        main = max(tiff.series, key=lambda series: math.prod(_size(series)))
        key = main.keyframe
        source.check_samples(path, key.dtype)
        self._bits = key.bitspersample
        self._alpha = key.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        self.colour = self._colour(path, main)
        self.mpp = _tagged_mpp(tiff, key)
        if tiff.is_ome:
            self._read_ome(path, tiff, main)
        if not self.from_scanner and not (tiff.is_ome and self.mpp):
            source.check_one_picture(path, _count_pictures(tiff, main), "images")

        self._file = SharedFile(path)
        try:
            self._planes = [self._planes_of(series) for series in _pyramid(tiff, main)]
            firsts = [planes[0] for planes in self._planes]
            for plane in firsts:
                source.check_size(path, plane.size, plane.chunk)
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

    def _read_ome(self, path: Path, tiff: TiffFile, main: TiffPageSeries) -> None:
        scans = [
            pixels
            for image in ElementTree.fromstring(tiff.ome_metadata).iterfind("{*}Image")
            if not _NOT_THE_SLIDE.match(image.get("Name", ""))
            for pixels in image.iterfind("{*}Pixels")
        ]
        mpps = [
            resolution.from_length(
                pixels.get("PhysicalSizeX"),
                pixels.get("PhysicalSizeY", pixels.get("PhysicalSizeX")),
                (pixels.get("PhysicalSizeXUnit", "um"), pixels.get("PhysicalSizeYUnit", "um")),
            )
            for pixels in scans
        ]
        source.check_one_picture(path, source.count_scenes(mpps), "scanned regions")
        for pixels, mpp in zip(scans, mpps, strict=True):
            if (int(pixels.get("SizeX")), int(pixels.get("SizeY"))) == _size(main):
                self.mpp = mpp or self.mpp
                self._bits = max(int(pixels.get("SignificantBits", self._bits)), 8)
                names = [it.get("Fluor") or it.get("Name") for it in pixels.iterfind("{*}Channel")]
                if self.colour == "rgb":
                    self.colour = source.colour_of(3, names)
                break

    def _planes_of(self, series: TiffPageSeries) -> list[Plane]:
        planes = []
        for page in series.pages[:3]:
            if page is None or not self._file.path.samefile(page.parent.filehandle.path):
                raise WsikitError(f"{self._file.path} is one of several files. Export it as one.")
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


def _count_pictures(tiff: TiffFile, main: TiffPageSeries) -> int:
    """Where no resolutions tell them apart, an image of nearly the main one's size is another."""
    return sum(
        math.prod(_size(series)) > _LARGEST_LEVEL_SHARE * math.prod(_size(main))
        and not series.keyframe.subfiletype
        and not _NOT_THE_SLIDE.search(
            series.name if tiff.is_ome else series.keyframe.description.partition("|")[0]
        )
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
                and not _NOT_THE_SLIDE.search(key.description.partition("|")[0])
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
