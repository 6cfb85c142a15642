"""Choose the scans of a TIFF, and who reads them: wsikit itself, OpenSlide or Pillow."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import (
    COMPRESSION,
    PHOTOMETRIC,
    TIFF,
    TiffFile,
    TiffPage,
    TiffPageSeries,
)

from wsikit.errors import WsikitError
from wsikit.slides import limits
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.decoding.shared_file import shared_file
from wsikit.slides.formats.decoding.spill import MOST_HELD_PIXELS, spilled
from wsikit.slides.formats.image import open_image
from wsikit.slides.formats.layout import contents, levels
from wsikit.slides.formats.layout.contents import Series, check_one_picture
from wsikit.slides.formats.layout.overlaps import is_copy
from wsikit.slides.formats.layout.scans import (
    FINEST_MACRO_MPP,
    is_photograph,
    left_out_note,
    open_scans,
    overview_notes,
    scans_among,
    tissue_places,
)
from wsikit.slides.formats.scanner import OpenSlideReader, vendor_of
from wsikit.slides.formats.tiff.pages import (
    ONE_PAGE,
    fills_its_tiles,
    is_aperio,
    size_of,
    stored_images,
    unexplained_pages,
)
from wsikit.slides.formats.tiff.planes import (
    JPEG_COMPRESSIONS,
    planes_of,
)
from wsikit.slides.formats.tiff.reader import (
    JPEG_2000_COMPRESSIONS,
    TiffReader,
    is_tagged_as_turned,
)
from wsikit.slides.reader import Reader
from wsikit.slides.remote.paths import RemotePath

_READ_WITHOUT_OPENSLIDE = "aperio", "generic-tiff"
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
# For these microscopes' layouts tifffile would open other files, or follow pages without a limit.
_AS_PLAIN_TIFF: dict[str, Any] = {"_multifile": False} | {
    f"is_{layout}": False for layout in ("lsm", "mmstack", "ndpi", "ndtiff", "scanimage")
}

# With no handler, Python would print tifffile's complaints, which quote a file's free text.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(path: Path) -> Reader:
    """Open a local TIFF. OpenSlide takes one that a scanner other than Aperio's wrote."""
    return open_scanner_tiff(path) or _open_pages(path)


def open_scanner_tiff(path: Path) -> Reader | None:
    """Open a local TIFF if OpenSlide knows its layout."""
    vendor = vendor_of(path)
    if vendor is None:
        return None
    return _open_pages(path) if vendor in _READ_WITHOUT_OPENSLIDE else OpenSlideReader(path)


def open_by_ranges(path: Path) -> Reader | None:
    """Open a remote TIFF, unless the library that reads it needs a local file."""
    return None if _needs_local_file(path) else _open_pages(path)


def _open_pages(path: Path) -> Reader:
    """Open the scans among a TIFF's pages. Pillow and OpenSlide take the rarer layouts."""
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


def _needs_local_file(path: Path) -> bool:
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


def _is_plain_colour(page: TiffPage) -> bool:
    """Return whether a page decodes to RGB or grey with no palette or other conversion."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression in (*JPEG_COMPRESSIONS, *JPEG_2000_COMPRESSIONS)
    return page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK) and page.bitspersample > 1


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
