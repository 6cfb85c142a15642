"""Plain TIFF, OME-TIFF and Aperio's slides, read without OpenSlide."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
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
JPEG_2000_COMPRESSIONS = *_MAYBE_YCBCR, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)
_PILLOW_COLOURS = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.SEPARATED,
    PHOTOMETRIC.YCBCR,
    PHOTOMETRIC.CIELAB,
)
# A level has a quarter of the pixels or so. An image of nearly the main one's size is another.
_LARGEST_LEVEL_SHARE = 0.6
_USUAL_FACTORS = {first * 2**doublings for first in (1, 3, 5) for doublings in range(16)}
_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*([^|\s]+)")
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
    readable = []
    label_sizes = []
    for series, facts in images:
        if _is_plain_colour(series.keyframe) or contents.names_an_extra(facts.name):
            readable.append((series, facts))
        elif facts.mpp and max(facts.mpp) < FINEST_MACRO_MPP:
            check_one_picture(path, len(images), "images, not all in RGB")
        else:
            label_sizes.append(facts.size)
    if not readable:
        check_one_picture(path, len(images), "images, not all in RGB")
    described = [facts for _, facts in readable]
    reader = open_scans(path, described, lambda index: TiffReader(path, tiff, *readable[index]))
    reader.notes += left_out_note(label_sizes)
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
    """Open a TIFF's only scan, by whichever reader can decode it."""
    first = tiff.pages.first
    if _is_left_to_openslide(path, first, main):
        _require_compressed_end(path, first)
        return OpenSlideReader(path)
    keyframe = main.keyframe
    if keyframe.compression not in TIFF.DECOMPRESSORS:
        raise WsikitError(f"{path} uses an unknown compression. Save it as a JPEG or LZW TIFF.")
    if not _is_plain_colour(keyframe) or _is_turned_photograph(tiff, keyframe):
        return _open_with_pillow(path, first, main)
    if len(main.pages) == 1 and _has_huge_strips(keyframe):
        strip = keyframe.imagewidth, keyframe.rowsperstrip
        strip_samples = math.prod(strip) * keyframe.samplesperpixel
        limits.check_level(path, size_of(keyframe), strip)
        limits.check_decoding(path, strip_samples * keyframe.bitspersample // 8)
        return spilled(path, lambda: TiffReader(path, tiff, main, facts))
    return TiffReader(path, tiff, main, facts)


def _is_left_to_openslide(path: Path, first: TiffPage, main: TiffPageSeries) -> bool:
    """Return whether this is an Aperio slide of a kind that OpenSlide reads better."""
    if not is_aperio(first):
        return False
    if first.imagedepth > 1:
        return True
    # OpenSlide has no focal planes, and takes the tag's word for the colours of JPEG 2000.
    is_jpeg = first.compression in (COMPRESSION.JPEG, *JPEG_2000_COMPRESSIONS)
    return not (is_jpeg or len(main.pages) > 1 or isinstance(path, RemotePath))


def _open_with_pillow(path: Path, first: TiffPage, main: TiffPageSeries) -> Reader:
    """Open a TIFF of one page through Pillow, after the checks for damage that Pillow lacks."""
    keyframe = main.keyframe
    check_one_picture(path, len(main.pages), "pages")
    if keyframe.offset != first.offset or keyframe.photometric not in _PILLOW_COLOURS:
        name = getattr(keyframe.photometric, "name", "unknown")
        raise WsikitError(f"{path} holds {name} colours, which wsikit cannot read. Save it as RGB.")
    if not keyframe.is_subsampled:
        with closing(shared_file(path)) as file:
            for plane in planes_of(file, keyframe):
                plane.require_whole()
    _require_compressed_end(path, keyframe)
    return open_image(path)


def needs_local_file(path: Path) -> bool:
    """Return whether OpenSlide or Pillow must read a TIFF, by the marks that OpenSlide goes by."""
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
    """Reads one image of a TIFF, with its levels and focal planes."""

    def __init__(self, path: Path, tiff: TiffFile, main: TiffPageSeries, facts: Series) -> None:
        keyframe = main.keyframe
        self.from_scanner = is_aperio(tiff.pages.first)
        self.from_camera = "Make" in keyframe.tags
        self.format = _format_name(tiff)
        self._settle_mpp(facts.mpp, _tagged_mpp(tiff, keyframe))
        if is_tagged_as_turned(keyframe):
            self.notes += (
                "The orientation tag is ignored. The pixels are read in their stored order, as "
                "OpenSlide reads them.",
            )
        self._profile_range = _profile_range(keyframe) or _profile_range(tiff.pages.first)
        self._is_ycbcr = False
        check_samples(path, keyframe.dtype)
        self._file = shared_file(path)
        try:
            self._lay_out(tiff, main, facts)
        except Exception:
            self.close()
            raise

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        parts = []
        for plane in self._stacks[level.index][self.plane]:
            if level.index and (plane.lost_tables or plane.reaches_zeros(col, row)):
                raise ValueError("the level may have lost its end")
            part = plane.read(col, row, level.shrink)
            if part is None:
                if level.index and self._was_scanned(level, col, row):
                    raise ValueError("the tile is missing from this level")
                return None
            if plane.is_raw and damage.has_hole(part):
                raise ValueError("a run of zeros cuts the chunk")
            parts.append(part)
        samples = parts[0] if len(parts) == 1 else np.dstack(parts)
        if self._is_ycbcr:
            size = samples.shape[1], samples.shape[0]
            return np.asarray(Image.frombytes("YCbCr", size, samples.tobytes()).convert("RGB"))
        is_in_order = self._order == list(range(samples.shape[2]))
        return samples if is_in_order else samples[..., self._order]

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:
        self._file.expect(self._ranges(level, chunks))

    def icc_profile(self) -> bytes | None:
        offset, length = self._profile_range or (0, 0)
        return self._file.read(offset, min(length, self._file.size)) if length else None

    def close(self) -> None:
        self._file.close()

    def _settle_mpp(self, described: Mpp | None, tagged: Mpp | None) -> None:
        """Take the OME description's resolution, unless it is a default and the tags have one."""
        self.mpp = described or tagged
        if not (described and tagged and resolution.differ(described, tagged)):
            return
        if resolution.is_default(tagged):
            return
        if resolution.is_default(described):
            used, overruled = tagged, described
        else:
            used, overruled = described, tagged
        self.mpp = used
        self.notes += (
            f"The file states both {resolution.describe(used)} and "
            f"{resolution.describe(overruled)}. The first is taken as its own.",
        )

    def _lay_out(self, tiff: TiffFile, main: TiffPageSeries, facts: Series) -> None:
        """Find the planes, channels and levels, and then measure what only the pixels tell."""
        keyframe = main.keyframe
        samples = keyframe.samplesperpixel
        places = page_places(self._file.path, main)
        self.planes = len(places)
        self.plane = len(places) // 2
        has_alpha = samples in (2, 4) and keyframe.extrasamples[-1:] in _ALPHAS
        self._arrange_channels(main, facts, places.shape[1], has_alpha)

        stored_levels = level_pages(tiff, main)
        wanted_places = places[:, : max(self._order) // samples + 1]
        # For each stored level, and in that each focal plane, the planes of its channels.
        self._stacks = [self._stack_of(pages, wanted_places) for pages in stored_levels]
        first_planes = [stack[0][0] for stack in self._stacks]
        for plane in first_planes:
            limits.check_level(self._file.path, plane.size, plane.chunk, plane.samples)
        self._require_whole()

        sizes = [plane.size for plane in first_planes]
        chunks = [plane.chunk for plane in first_planes]
        spacings = [_spacing(pages[0].keyframe) for pages in stored_levels]
        self.levels = []
        for level in levels.pyramid(sizes, chunks, spacings):
            self.levels += levels.with_shrinks(level, first_planes[level.index].shrinks)
        if self.format == "tiff" and keyframe.is_tiled:
            self.bounds = _bounds(first_planes[0])
        self._measure_colours(keyframe, facts, has_alpha)
        self.levels = levels.confirmed(self, sizes)

    def _arrange_channels(
        self, main: TiffPageSeries, facts: Series, pages_a_plane: int, has_alpha: bool
    ) -> None:
        """Set what the channels show, and the order in which to read them."""
        count = pages_a_plane * main.keyframe.samplesperpixel
        colour_count = count - 1 if has_alpha else count
        self.colour, self._order = contents.arrange_channels(colour_count, facts.channels)
        if pages_a_plane > 1 and "C" not in main.axes:
            self.colour = "multichannel"
        elif main.keyframe.photometric == PHOTOMETRIC.RGB and count > 3:
            self._order = self._order[:3]
            if self.colour == "multichannel":
                self.colour = "rgb"
        if has_alpha:
            self._order.append(count - 1)

    def _stack_of(
        self, pages: list[TiffPage | TiffFrame | None], places: np.ndarray
    ) -> list[list[Plane]]:
        """Return the planes of each focal plane of a level, given the (Z, C) indices of pages."""
        stack = []
        for page_indices in places:
            planes = []
            for index in page_indices:
                page = pages[index]
                if page is None:
                    raise WsikitError(f"{self._file.path} lacks one of its planes. Copy it again.")
                planes += planes_of(self._file, page)
            stack.append(planes[: max(self._order) + 1])
        return stack

    def _require_whole(self) -> None:
        """Refuse a full resolution that lost its end. A spare channel may be all zeros."""
        for planes in self._stacks[0]:
            for index, plane in enumerate(planes):
                is_colour = index in self._order[:3] and self.colour == "rgb"
                plane.require_whole(may_be_blank=index > 0 and not is_colour)

    def _measure_colours(self, keyframe: TiffPage, facts: Series, has_alpha: bool) -> None:
        """Find from the pixels whether they decode to YCbCr, and how many bits they fill."""
        dtype = np.dtype(keyframe.dtype)
        is_in_planes = keyframe.photometric == PHOTOMETRIC.YCBCR and len(self._stacks[0][0]) == 3
        is_jpeg_2000 = keyframe.compression in JPEG_2000_COMPRESSIONS
        if is_in_planes or (is_jpeg_2000 and keyframe.samplesperpixel == 3 and dtype == np.uint8):
            self._is_ycbcr = self._decodes_to_ycbcr(keyframe)
        if self._is_ycbcr and keyframe.compression == COMPRESSION.JPEG_2000_LOSSY:
            # Some versions of vips convert the colours once more for each level.
            self.levels = self.levels[:1]
        if len(self._order) == 4 and not has_alpha:
            has_alpha = contents.fourth_is_opacity(self, dtype)
        bits = keyframe.bitspersample
        if bits % 8 == 0:  # Whole bytes may hold fewer bits.
            bits = max(facts.significant_bits, min(bits, 8))
        self.measure_depth(dtype, bits, alpha=has_alpha)

    def _ranges(self, level: Level, chunks: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Yield the (offset, length) of each piece of the file that these chunks are read from."""
        planes = self._stacks[level.index][self.plane]
        for col, row in chunks:
            for plane in planes:
                yield from plane.ranges(col, row)

    def _was_scanned(self, level: Level, col: int, row: int) -> bool:
        """Return whether level 0 holds any tile under this one."""
        full = self._stacks[0][self.plane][0]
        span = np.multiply(level.chunk, level.downsample) / full.chunk
        left, top = (span * (col, row)).astype(int)
        right, bottom = np.ceil(span * (col + 1, row + 1)).astype(int)
        return bool(full.lengths[top:bottom, left:right].any())

    def _decodes_to_ycbcr(self, keyframe: TiffPage) -> bool:
        """Return what the pixels show, since writers tag RGB as YCbCr and YCbCr as RGB."""
        components = []
        for col, row in busiest_chunks(self._stacks[0][self.plane][0]):
            # Damage is reported when its tiles are read.
            with suppress(ValueError, RuntimeError):
                samples = self.read_samples(self.levels[0], col, row)
                if samples is not None:
                    components.append(samples.reshape(-1, 3))
        is_tagged = (
            keyframe.photometric == PHOTOMETRIC.YCBCR or keyframe.compression in _MAYBE_YCBCR
        )
        return holds_ycbcr(np.concatenate(components), is_tagged) if components else is_tagged


def _format_name(tiff: TiffFile) -> str:
    if is_aperio(tiff.pages.first):
        return "aperio"
    return "ome-tiff" if tiff.is_ome else "tiff"


def _profile_range(page: TiffPage) -> tuple[int, int] | None:
    """Return the offset and the length of a page's ICC profile, if it has one."""
    tag = page.tags.get("InterColorProfile")
    return (tag.valueoffset, tag.valuebytecount) if tag else None


def _is_plain_colour(page: TiffPage) -> bool:
    """Return whether a page decodes to RGB or grey with no palette or other conversion."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression in (*JPEG_COMPRESSIONS, *JPEG_2000_COMPRESSIONS)
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK) and page.bitspersample > 1


def is_tagged_as_turned(page: TiffPage) -> bool:
    """Return whether a page's orientation tag asks for it to be turned or mirrored."""
    return page.tags.valueof("Orientation", 1) in range(2, 9)


def _is_turned_photograph(tiff: TiffFile, page: TiffPage) -> bool:
    """Return whether to obey the orientation tag, as viewers of photos but not of slides do."""
    if not is_tagged_as_turned(page) or page.is_tiled or tiff.is_ome:
        return False
    is_pyramid = len(tiff.series[0].levels) > 1
    return not is_pyramid and max(size_of(page)) <= limits.LARGEST_PHOTOGRAPH_PX


def _has_huge_strips(page: TiffPage) -> bool:
    """Return whether one compressed strip is too large to decode anew for every read."""
    if page.is_tiled or page.compression == COMPRESSION.NONE:
        return False
    return page.imagewidth * page.rowsperstrip > MOST_HELD_PIXELS


def _require_compressed_end(path: Path, page: TiffPage) -> None:
    """Refuse a page that lost its end, before another library decodes it without complaint."""
    end = np.add(page.dataoffsets, page.databytecounts).max()
    if end > path.stat().st_size:
        raise damage.cut_short(path)
    is_raw = page.compression == COMPRESSION.NONE
    if not is_raw and end > damage.filled_length(path) + damage.MOST_CLOSING_ZEROS:
        raise damage.ends_in_zeros(path)


def _bounds(plane: Plane) -> Box:
    """Return the box round the stored tiles, as OpenSlide gives it. QuPath crops to that."""
    cols = np.flatnonzero(plane.lengths.any(axis=0))
    rows = np.flatnonzero(plane.lengths.any(axis=1))
    start = np.multiply((cols[0], rows[0]), plane.chunk)
    end = np.minimum(np.multiply((cols[-1] + 1, rows[-1] + 1), plane.chunk), plane.size)
    return Box(*start.tolist(), *(end - start).tolist())


def _spacing(page: TiffPage) -> Mpp | None:
    """Return the µm/px of a page's resolution tags, however coarse."""
    unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    return resolution.spacing(*page.resolution, unit) if "XResolution" in page.tags else None


def _tagged_mpp(tiff: TiffFile, page: TiffPage) -> Mpp | None:
    """Return the resolution in Aperio's description, or else that of the resolution tags."""
    stated = _APERIO_MPP.search(page.description)
    mpp = resolution.from_length(stated[1], stated[1]) if stated else None
    if mpp or "XResolution" not in page.tags:
        return mpp
    unit = (tiff.imagej_metadata or {}).get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit)
    return resolution.from_density(*page.resolution, unit)
