"""Read the levels, focal planes and channels of one image of a TIFF."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    TiffFile,
    TiffFrame,
    TiffPage,
    TiffPageSeries,
)

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import check_samples
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.decoding.shared_file import shared_file
from wsikit.slides.formats.decoding.ycbcr import holds_ycbcr
from wsikit.slides.formats.layout import contents, levels
from wsikit.slides.formats.layout.contents import Series
from wsikit.slides.formats.tiff.pages import (
    is_aperio,
    level_pages,
    page_places,
)
from wsikit.slides.formats.tiff.planes import (
    Plane,
    busiest_chunks,
    planes_of,
)
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Mpp, Reader

# JPEG 2000 as Aperio and vips write it, with nothing that tells the decoder to convert.
_MAYBE_YCBCR = COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY
JPEG_2000_COMPRESSIONS = *_MAYBE_YCBCR, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)
_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*([^|\s]+)")
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}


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


def is_tagged_as_turned(page: TiffPage) -> bool:
    """Return whether a page's orientation tag asks for it to be turned or mirrored."""
    return page.tags.valueof("Orientation", 1) in range(2, 9)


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
