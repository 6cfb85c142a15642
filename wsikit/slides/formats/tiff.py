"""Plain TIFF, OME-TIFF and Aperio's slides, read without OpenSlide."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    TIFF,
    TiffFile,
    TiffFrame,
    TiffPage,
    TiffPageSeries,
)

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import check_samples
from wsikit.slides.formats import contents, damage, levels
from wsikit.slides.formats.contents import Series, check_one_picture
from wsikit.slides.formats.image import open_image
from wsikit.slides.formats.overlaps import is_copy
from wsikit.slides.formats.scanner import OpenSlideReader
from wsikit.slides.formats.scans import (
    FINEST_MACRO_MPP,
    is_photograph,
    left_out_note,
    open_scans,
    overview_notes,
    scans_among,
    tissue_places,
)
from wsikit.slides.formats.spill import MOST_HELD_PIXELS, spilled
from wsikit.slides.formats.tiff_layout import (
    ONE_PAGE,
    fills_its_tiles,
    is_aperio,
    level_pages,
    page_places,
    size_of,
    stored_images,
    unexplained_pages,
)
from wsikit.slides.formats.tiff_planes import (
    JPEG_COMPRESSIONS,
    Plane,
    busiest_chunks,
    planes_of,
    shared_file,
)
from wsikit.slides.formats.ycbcr import holds_ycbcr
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Mpp, Reader
from wsikit.slides.remote.paths import RemotePath

# JPEG 2000 as Aperio and vips write it, with nothing that tells the decoder to convert.
_MAYBE_YCBCR = COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY
_JPEG_2000 = *_MAYBE_YCBCR, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)
# White is zero, black is zero, RGB, palette, CMYK, YCbCr and Lab.
_PILLOW_COLOURS = 0, 1, 2, 3, 5, 6, 8
# A level has a quarter of the pixels or so. An image of nearly the main one's size is another.
_LARGEST_LEVEL_SHARE = 0.6
_USUAL_FACTORS = {first * 2**doublings for first in (1, 3, 5) for doublings in range(16)}
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
# For these microscopes' layouts tifffile would open other files, or follow pages without a limit.
_AS_PLAIN_TIFF: dict[str, Any] = {"_multifile": False} | {
    f"is_{layout}": False for layout in ("lsm", "mmstack", "ndpi", "ndtiff", "scanimage")
}

# With no handler, Python would print tifffile's complaints, which quote a file's free text.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(path: Path) -> Reader:
    """Read it directly if we can; Pillow and OpenSlide take the rarer layouts."""
    with _parsed(path) as tiff:
        first = tiff.pages.first
        limits.check_size(path, size_of(first))
        # Counting the pages would never end if they form a loop.
        with suppress(IndexError):
            limits.check_pages(path, tiff.pages[limits.MAX_PAGES].treeindex[0] + 1)
        images = stored_images(path, tiff)
        described = [facts for _, facts in images]
        candidates = scans_among(described)
        if len(candidates) > 1:
            return _open_several(path, tiff, images)
        main, facts = images[candidates[0]]
        reader = _open_one(path, tiff, main, facts)
        notes = overview_notes(described) + _other_pages(path, tiff, main, reader)
        reader.notes = tuple(dict.fromkeys(reader.notes + notes))
        return reader


def _open_several(
    path: Path, tiff: TiffFile, images: list[tuple[TiffPageSeries, Series]]
) -> Reader:
    """Open an OME-TIFF of several images. Only a label may have colours that need Pillow."""
    readable, labels = [], []
    for series, facts in images:
        if _is_plain_colour(series.keyframe) or contents.names_an_extra(facts.name):
            readable.append((series, facts))
        elif facts.mpp and max(facts.mpp) < FINEST_MACRO_MPP:
            check_one_picture(path, len(images), "images, not all in RGB")
        else:
            labels.append(facts.size)
    if not readable:
        check_one_picture(path, len(images), "images, not all in RGB")
    described = [facts for _, facts in readable]
    reader = open_scans(path, described, lambda index: TiffReader(path, tiff, *readable[index]))
    reader.notes += left_out_note(labels)
    return reader


def _other_pages(
    path: Path, tiff: TiffFile, main: TiffPageSeries, reader: Reader
) -> tuple[str, ...]:
    """Return a note for the pages that are not read, and refuse one that shows other tissue.

    A plain TIFF need not mark its levels, so a page that has a level's size must prove to be one.
    """
    left_out = []
    full_size = reader.levels[0].size
    for page in unexplained_pages(tiff, main):
        size = size_of(page)
        if math.prod(size) > _LARGEST_LEVEL_SHARE * math.prod(full_size):
            raise _other_image(path)
        if not _is_plain_colour(page):
            left_out.append(size)
            continue
        series = TiffPageSeries([page], page.shape, page.dtype, page.axes, kind=ONE_PAGE)
        with closing(TiffReader(path, tiff, series, Series("", size, None))) as other:
            places = tissue_places(other)
            factors = _level_factors(full_size, page)
            # A blank page proves nothing, and holds no tissue.
            if any(is_copy(reader, other, factor, places) is not False for factor in factors):
                continue
            is_used_as_level = any(
                level.size == size for level in reader.levels if level.shrink == 1
            )
            if is_used_as_level or not is_photograph(other):
                raise _other_image(path)
            left_out.append(size)
    return left_out_note(left_out)


def _level_factors(full_size: tuple[int, int], page: TiffPage) -> list[float]:
    """Return the factors by which the full image could have been shrunk to this page."""
    size = size_of(page)
    factors = [full_size[0] / size[0]] if levels.has_shape_of(full_size, size) else []
    if fills_its_tiles(page):
        # Padding hides the factor. The full image may be padded too.
        least = float(np.divide(full_size, size).max())
        whole = range(max(math.floor(0.8 * least), 2), math.ceil(4 * least) + 1)
        factors += [factor for factor in whole if factor in _USUAL_FACTORS]
    return factors


def _other_image(path: Path) -> WsikitError:
    return WsikitError(
        f"{path} holds 2 images or more, and nothing in it says how they belong together. "
        "Export each as a file of its own."
    )


def _open_one(path: Path, tiff: TiffFile, main: TiffPageSeries, facts: Series) -> Reader:
    first = tiff.pages.first
    # OpenSlide has no focal planes, and takes the tag's word for the colours of JPEG 2000.
    is_ours = first.compression in (COMPRESSION.JPEG, *_JPEG_2000) or len(main.pages) > 1
    is_ours |= isinstance(path, RemotePath)
    if is_aperio(first) and (not is_ours or first.imagedepth > 1):
        _require_compressed_end(path, first)
        return OpenSlideReader(path)
    key = main.keyframe
    if key.compression not in TIFF.DECOMPRESSORS:
        raise WsikitError(f"{path} uses an unknown compression. Save it as a JPEG or LZW TIFF.")
    if _is_plain_colour(key) and not _is_turned_photograph(tiff, key):
        open_directly = partial(TiffReader, path, tiff, main, facts)
        if len(main.pages) == 1 and _has_huge_strips(key):
            strip_samples = key.imagewidth * key.rowsperstrip * key.samplesperpixel
            limits.check_level(path, size_of(key), (key.imagewidth, key.rowsperstrip))
            limits.check_decoding(path, strip_samples * key.bitspersample // 8)
            return spilled(path, open_directly)
        return open_directly()
    check_one_picture(path, len(main.pages), "pages")
    if key.offset != first.offset or key.photometric not in _PILLOW_COLOURS:
        name = getattr(key.photometric, "name", "unknown")
        raise WsikitError(f"{path} holds {name} colours, which wsikit cannot read. Save it as RGB.")
    with closing(shared_file(path)) as file:
        for plane in planes_of(file, key) if not key.is_subsampled else ():
            plane.require_whole()
    _require_compressed_end(path, key)
    return open_image(path)


def needs_local_file(path: Path) -> bool:
    """Whether OpenSlide or Pillow reads it. These are the marks by which OpenSlide knows a TIFF."""
    with _parsed(path) as tiff:
        first = tiff.pages.first
        if is_aperio(first):
            return first.imagedepth > 1
        return (
            first.is_ndpi
            or "leica-microsystems.com/scn" in first.description
            or first.software.startswith(("Philips", "MedScan"))
            or str(first.tags.valueof("Make", "")).startswith("Huron")
            or "iScan" in str(first.tags.valueof("XMP", ""))
            or _is_turned_photograph(tiff, first)
            or not _is_plain_colour(first)
        )


@contextmanager
def _parsed(path: Path) -> Iterator[TiffFile]:
    opened: Any = path.open("rb") if isinstance(path, RemotePath) else nullcontext(path)
    with opened as file, TiffFile(file, **_AS_PLAIN_TIFF) as tiff:
        yield tiff


class TiffReader(Reader):
    def __init__(self, path: Path, tiff: TiffFile, main: TiffPageSeries, facts: Series) -> None:
        key = main.keyframe
        self.from_scanner = is_aperio(tiff.pages.first)
        self.from_camera = "Make" in key.tags
        self.format = "aperio" if self.from_scanner else "ome-tiff" if tiff.is_ome else "tiff"
        self._settle_mpp(facts.mpp, _tagged_mpp(tiff, key))
        if _is_tagged_as_turned(key):
            self.notes += (
                "The orientation tag is ignored. The pixels are read in their stored order, as "
                "OpenSlide reads them.",
            )
        tags = (page.tags.get("InterColorProfile") for page in (key, tiff.pages.first))
        self._profile = next(((it.valueoffset, it.valuebytecount) for it in tags if it), (0, 0))
        check_samples(path, key.dtype)
        self._file = shared_file(path)
        try:
            self._lay_out(tiff, main, facts)
        except Exception:
            self.close()
            raise

    def _settle_mpp(self, described: Mpp | None, tagged: Mpp | None) -> None:
        """Take the OME description's resolution, unless it is a default and the tags have one."""
        self.mpp = described or tagged
        if not (described and tagged and resolution.differ(described, tagged)):
            return
        if resolution.is_default(tagged):
            return
        self.mpp, other = (
            (tagged, described) if resolution.is_default(described) else (described, tagged)
        )
        self.notes += (
            f"The file states both {resolution.describe(self.mpp)} and "
            f"{resolution.describe(other)}. The first is taken as its own.",
        )

    def _lay_out(self, tiff: TiffFile, main: TiffPageSeries, facts: Series) -> None:
        path, key = self._file.path, main.keyframe
        places = page_places(path, main)
        self.planes, self.plane = len(places), len(places) // 2
        samples = key.samplesperpixel
        count = places.shape[1] * samples
        alpha = samples in (2, 4) and key.extrasamples[-1:] in _ALPHAS
        self.colour, self._order = contents.arrange_channels(count - alpha, facts.channels)
        if places.shape[1] > 1 and "C" not in main.axes:
            self.colour = "multichannel"
        elif key.photometric == PHOTOMETRIC.RGB and count > 3:
            self.colour = "rgb" if self.colour == "multichannel" else self.colour
            self._order = self._order[:3]
        self._order += [count - 1] * alpha

        stored = level_pages(tiff, main)
        wanted = places[:, : max(self._order) // samples + 1]
        self._stacks = [
            [self._planes_of([pages[at] for at in row]) for row in wanted] for pages in stored
        ]
        firsts = [stack[0][0] for stack in self._stacks]
        for plane in firsts:
            limits.check_level(path, plane.size, plane.chunk, plane.samples)
        for planes in self._stacks[0]:
            for at, plane in enumerate(planes):
                is_colour = at in self._order[:3] and self.colour == "rgb"
                plane.require_whole(may_be_blank=at > 0 and not is_colour)
        spacings = [_spacing(pages[0].keyframe) for pages in stored]
        pyramid = levels.pyramid([it.size for it in firsts], [it.chunk for it in firsts], spacings)
        self.levels = [
            shrunk for it in pyramid for shrunk in levels.with_shrinks(it, firsts[it.index].shrinks)
        ]
        if self.format == "tiff" and key.is_tiled:
            self.bounds = _bounds(firsts[0])

        self._ycbcr = False
        is_in_planes = key.photometric == PHOTOMETRIC.YCBCR and len(self._stacks[0][0]) == 3
        is_jpeg_2000 = key.compression in _JPEG_2000 and samples == 3 and key.dtype == np.uint8
        if is_in_planes or is_jpeg_2000:
            self._ycbcr = self._decodes_to_ycbcr(key)
        if self._ycbcr and key.compression == COMPRESSION.JPEG_2000_LOSSY:
            # Some versions of vips convert the colours once more for each level.
            self.levels = self.levels[:1]
        dtype = np.dtype(key.dtype)
        if len(self._order) == 4 and not alpha:
            alpha = contents.fourth_is_opacity(self, dtype)
        bits = key.bitspersample if key.bitspersample % 8 else facts.significant_bits
        self.measure_depth(dtype, max(bits, min(key.bitspersample, 8)), alpha=alpha)
        self.levels = levels.confirmed(self, [it.size for it in firsts])

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        parts = []
        for plane in self._stacks[level.index][self.plane]:
            if level.index and (plane.lost_tables or plane.reaches_zeros(col, row)):
                raise ValueError("the level may have lost its end")
            if (part := plane.read(col, row, level.shrink)) is None:
                if level.index and self._was_scanned(level, col, row):
                    raise ValueError("the tile is missing from this level")
                return None
            if plane.is_raw and damage.has_hole(part):
                raise ValueError("a run of zeros cuts the chunk")
            parts.append(part)
        samples = parts[0] if len(parts) == 1 else np.dstack(parts)
        if self._ycbcr:
            size = samples.shape[1], samples.shape[0]
            return np.asarray(Image.frombytes("YCbCr", size, samples.tobytes()).convert("RGB"))
        is_in_order = self._order == list(range(samples.shape[2]))
        return samples if is_in_order else samples[..., self._order]

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:
        planes = self._stacks[level.index][self.plane]
        self._file.expect(it for at in chunks for plane in planes for it in plane.ranges(*at))

    def icc_profile(self) -> bytes | None:
        offset, length = self._profile
        return self._file.read(offset, min(length, self._file.size)) if length else None

    def close(self) -> None:
        self._file.close()

    def _planes_of(self, pages: list[TiffPage | TiffFrame | None]) -> list[Plane]:
        planes = []
        for page in pages:
            if page is None:
                raise WsikitError(f"{self._file.path} lacks one of its planes. Copy it again.")
            planes += planes_of(self._file, page)
        return planes[: max(self._order) + 1]

    def _was_scanned(self, level: Level, col: int, row: int) -> bool:
        """Whether level 0 holds any tile under this one."""
        full = self._stacks[0][self.plane][0]
        span = np.multiply(level.chunk, level.downsample) / full.chunk
        (left, top), (right, bottom) = span * (col, row), np.ceil(span * (col + 1, row + 1))
        return bool(full.lengths[int(top) : int(bottom), int(left) : int(right)].any())

    def _decodes_to_ycbcr(self, key: TiffPage) -> bool:
        """Return what the pixels show, since writers tag RGB as YCbCr and YCbCr as RGB."""
        found = []
        for col, row in busiest_chunks(self._stacks[0][self.plane][0]):
            # Damage is reported when its tiles are read.
            with suppress(ValueError, RuntimeError):
                samples = self.read_samples(self.levels[0], col, row)
                if samples is not None:
                    found.append(samples.reshape(-1, 3))
        is_tagged = key.photometric == PHOTOMETRIC.YCBCR or key.compression in _MAYBE_YCBCR
        return holds_ycbcr(np.concatenate(found), is_tagged) if found else is_tagged


def _is_plain_colour(page: TiffPage) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression in (*JPEG_COMPRESSIONS, *_JPEG_2000)
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK) and page.bitspersample > 1


def _is_tagged_as_turned(page: TiffPage) -> bool:
    return page.tags.valueof("Orientation", 1) in range(2, 9)


def _is_turned_photograph(tiff: TiffFile, page: TiffPage) -> bool:
    """Return whether to obey the orientation tag, as viewers of photos but not of slides do."""
    if not _is_tagged_as_turned(page) or page.is_tiled or tiff.is_ome:
        return False
    is_pyramid = len(tiff.series[0].levels) > 1
    return not is_pyramid and max(size_of(page)) <= limits.LARGEST_PHOTOGRAPH_PX


def _has_huge_strips(page: TiffPage) -> bool:
    """Return whether one compressed strip is too large to decode anew for every read."""
    if page.is_tiled or page.compression == COMPRESSION.NONE:
        return False
    return page.imagewidth * page.rowsperstrip > MOST_HELD_PIXELS


def _require_compressed_end(path: Path, page: TiffPage) -> None:
    """For a page that another library will decode."""
    end = np.add(page.dataoffsets, page.databytecounts).max()
    if end > path.stat().st_size:
        raise damage.cut_short(path)
    is_raw = page.compression == COMPRESSION.NONE
    if not is_raw and end > damage.filled_length(path) + damage.MOST_CLOSING_ZEROS:
        raise damage.ends_in_zeros(path)


def _bounds(plane: Plane) -> Box:
    """The box round the stored tiles, as OpenSlide gives it. QuPath crops to that."""
    rows, cols = (np.flatnonzero(plane.lengths.any(axis)) for axis in (1, 0))
    start = np.multiply((cols[0], rows[0]), plane.chunk)
    end = np.minimum(np.multiply((cols[-1] + 1, rows[-1] + 1), plane.chunk), plane.size)
    return Box(*start.tolist(), *(end - start).tolist())


def _spacing(page: TiffPage) -> Mpp | None:
    unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    return resolution.spacing(*page.resolution, unit) if "XResolution" in page.tags else None


def _tagged_mpp(tiff: TiffFile, page: TiffPage) -> Mpp | None:
    stated = re.search(r"\|\s*MPP\s*=\s*([^|\s]+)", page.description)
    if stated and (mpp := resolution.from_length(stated[1], stated[1])):
        return mpp
    if "XResolution" not in page.tags:
        return None
    unit = (tiff.imagej_metadata or {}).get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit)
    return resolution.from_density(*page.resolution, unit)
