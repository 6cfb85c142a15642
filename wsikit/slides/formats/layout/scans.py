"""Sort a file's images into scans of tissue, copies of those, and pictures of the glass slide.

Each piece of tissue is read once. An image that may hold other tissue is read, named in a note or
refused.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides import resolution
from wsikit.slides.focus import patches_on_tissue, sharpest_plane
from wsikit.slides.formats.layout import levels, overlaps
from wsikit.slides.formats.layout.contents import Series, names_an_extra, names_an_overview
from wsikit.slides.formats.layout.regions import SAME_OBJECTIVE, RegionsReader
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Reader
from wsikit.slides.resampling import read_overview

# A 10x objective gives up to this. A coarser image beside a finer one is there to find the tissue.
_COARSEST_SCAN_MPP = 1.1
# A 4x objective gives up to this, and whole sections are scanned with one too.
_COARSEST_SECTION_MPP = 2.75
# An overview shows crumbs and margins that were not worth scanning.
_MOST_UNSCANNED_SHARE = 0.25
FINEST_MACRO_MPP = 4.0
"""Photographs of the glass slide are coarser than this."""
_LARGEST_MACRO_PX = 4096
_GLASS_SLIDE_ASPECT = 2.2
_PHOTOGRAPH_SKETCH_PX = 256
_LEAST_STAIN_CHROMA = 12
_LEAST_STAIN_GRAIN = 3
_LEAST_STAINED_SHARE = 0.002
# Every pair is compared, and more images than this are the cores of a microarray.
_MOST_COMPARED = 16
# Two scans never agree on the very edge of the tissue.
_MOST_LEFT_OVER_SHARE = 0.01


def scans_among(series: Sequence[Series]) -> list[int]:
    """Return the indices of the images whose names do not rule them out as scans."""
    unnamed = [image for image in series if not names_an_extra(image.name)]
    kept = []
    for index, image in enumerate(series):
        if not unnamed or image in unnamed or _is_scanned_overview(image, unnamed):
            kept.append(index)
    return kept


def overview_notes(series: Sequence[Series]) -> tuple[str, ...]:
    """Return a note for the images that are left out because they are named as overviews."""
    kept = scans_among(series)
    left_out = [image for index, image in enumerate(series) if index not in kept]
    return left_out_note([image.size for image in left_out if names_an_overview(image.name)])


def open_scans(path: Path, series: Sequence[Series], open_image: Callable[[int], Reader]) -> Reader:
    """Return one reader for all the tissue in a file. `open_image` takes an index of `series`."""
    images = [open_image(index) for index in scans_among(series)]
    notes = overview_notes(series)
    if len(images) == 1:
        images[0].notes += notes
        return images[0]
    for image in images:
        if image.planes > 1:
            image.plane = sharpest_plane(path, image)
            notes += (f"Of a scan's {image.planes:,} focal planes, only the sharpest is read.",)
    pyramids = _joined_into_pyramids(images)
    if len(pyramids) < len(images):
        copies = len(images) - len(pyramids)
        notes += (
            f"Of the file's {len(images):,} images, {copies:,} repeat another one whole, so their "
            "tissue is counted once and their own µm/px is not used.",
        )
    scans, pictures = _split_off_pictures(path, pyramids)
    notes += left_out_note([picture.levels[0].size for picture in pictures])
    hidden, repeats = _repeated_tissue(scans)
    kept = [scan for scan in scans if scan not in repeats]
    if repeats or hidden:
        notes += (
            f"Of the file's {len(scans):,} scans, {len(repeats) + len(hidden):,} show tissue that "
            "another shows too. That tissue is counted once.",
        )
    reader = kept[0] if len(kept) == 1 else RegionsReader(path, kept, hidden)
    reader.notes = tuple(dict.fromkeys(reader.notes + notes))
    return reader


def is_photograph(image: Reader) -> bool:
    """Return whether an image is small, and has a glass slide's shape or nothing like a stain."""
    size = image.levels[0].size
    if max(size) > _LARGEST_MACRO_PX:
        return False
    if max(size) >= _GLASS_SLIDE_ASPECT * min(size):
        return True
    box = Box(0, 0, *size)
    pixels, _ = read_overview(image, box, box.fitted(_PHOTOGRAPH_SKETCH_PX), image.levels)
    grey = pixels.mean(2)
    is_grainy = np.abs(np.diff(grey, axis=1, prepend=grey[:, :1])) > _LEAST_STAIN_GRAIN
    is_coloured = np.ptp(pixels, axis=2) > _LEAST_STAIN_CHROMA
    # Every stain for brightfield takes out green, or is brown.
    is_stain_hue = pixels[..., 1] < np.maximum(pixels[..., 0], pixels[..., 2])
    return bool(np.mean(is_grainy & is_coloured & is_stain_hue) < _LEAST_STAINED_SHARE)


def tissue_places(image: Reader) -> np.ndarray:
    """Return (N, 2) points on an image's tissue, as shares of its width and height."""
    rects = np.array(patches_on_tissue(image))
    return (rects[:, :2] + rects[:, 2:]) / 2 / image.levels[0].size


def left_out_note(sizes: Sequence[tuple[int, int]]) -> tuple[str, ...]:
    """Return the note for images of these sizes that are not read, if there are any."""
    if not sizes:
        return ()
    width, height = max(sizes, key=math.prod)
    if len(sizes) == 1:
        images = f"1 image of {width:,} × {height:,} px is"
    else:
        images = f"{len(sizes):,} images of up to {width:,} × {height:,} px are"
    return (
        f"{images} left out as an overview or a label. Tissue that shows only there is not "
        "examined.",
    )


class SeriesPyramid(Reader):
    """An image and the smaller copies that a converter wrote as images of their own."""

    def __init__(self, images: Sequence[Reader]) -> None:
        self._images = images
        self.describe_as(images[0])
        firsts = [image.levels[0] for image in images]
        pyramid = levels.pyramid(
            [first.size for first in firsts], [first.chunk for first in firsts]
        )
        self._stored: dict[Level, Level] = {}
        for level in pyramid:
            decodes = [stored for stored in images[level.index].levels if not stored.index]
            shrunk = levels.with_shrinks(level, [stored.shrink for stored in decodes])
            for placed, stored in zip(shrunk, decodes, strict=True):
                self._stored[replace(placed, chunk=stored.chunk)] = stored
        self.levels = list(self._stored)

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        return self._images[level.index].read_chunk(self._stored[level], col, row)

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:
        self._images[level.index].expect(self._stored[level], chunks)

    def icc_profile(self) -> bytes | None:
        return self._images[0].icc_profile()

    def close(self) -> None:
        for image in self._images:
            image.close()


def _is_scanned_overview(image: Series, scans: Sequence[Series]) -> bool:
    """Return whether an image that is named as an overview is fine enough to be a scan.

    Converters repeat the scan's µm/px on every image, so it must state one of its own.
    """
    if not names_an_overview(image.name) or not image.mpp or resolution.is_default(image.mpp):
        return False
    is_repeated = any(scan.mpp == image.mpp for scan in scans)
    return max(image.mpp) <= _COARSEST_SCAN_MPP and not is_repeated


def _pixel_count(image: Reader) -> int:
    return math.prod(image.levels[0].size)


def _joined_into_pyramids(images: list[Reader]) -> list[Reader]:
    """Return the images in order, with each whole copy of another folded into that one."""
    # Of two that are alike, the later is the copy.
    by_size = sorted(images, key=lambda image: (_pixel_count(image), -images.index(image)))
    copies: dict[Reader, list[Reader]] = {image: [] for image in images}
    for position, image in enumerate(by_size):
        size = image.levels[0].size
        larger = [
            other
            for other in by_size[position + 1 :]
            if levels.has_shape_of(other.levels[0].size, size)
        ]
        if len(images) > _MOST_COMPARED:
            larger = [other for other in larger if other.levels[0].size != size]
        if not larger:
            continue
        # The smallest copy is the quickest in which to find the tissue.
        smallest = copies[image][-1] if copies[image] else image
        places = tissue_places(smallest)
        for other in larger[:_MOST_COMPARED]:
            if overlaps.is_copy(other, image, other.levels[0].size[0] / size[0], places):
                copies[other] += [image, *copies.pop(image)]
                copies[other].sort(key=_pixel_count, reverse=True)
                break
    pyramids: list[Reader] = []
    for image, smaller in copies.items():
        has_levels = any(level.index for level in image.levels)
        pyramids.append(SeriesPyramid([image, *smaller]) if smaller and not has_levels else image)
    return pyramids


def _split_off_pictures(path: Path, images: list[Reader]) -> tuple[list[Reader], list[Reader]]:
    """Return the scans, and the images that only show the glass slide or its label."""
    stated = {image: max(image.mpp) for image in images if image.mpp}
    trusted = {image: mpp for image, mpp in stated.items() if not resolution.is_default(image.mpp)}
    if not trusted or min(trusted.values()) > resolution.DEFAULT_MPP:
        trusted = stated
    finest_mpp = min(trusted.values(), default=0)
    coarsest_mpp = max(_COARSEST_SCAN_MPP, SAME_OBJECTIVE * finest_mpp)
    scans = [image for image, mpp in trusted.items() if mpp <= coarsest_mpp]
    unscaled = [image for image in images if image not in trusted]
    if unscaled and all(trusted[scan] > FINEST_MACRO_MPP for scan in scans):
        # With nothing finer than a photograph of the glass, the scan is one that states nothing.
        scans = [max(unscaled, key=_pixel_count)]
    doubtful = [image for image in unscaled if image not in scans and not is_photograph(image)]
    if doubtful:
        lacking = len(doubtful) + sum(scan in unscaled for scan in scans)
        raise WsikitError(
            f"{path} holds {len(scans) + len(doubtful):,} images of tissue, and states no true "
            f"resolution for {lacking:,} of them, so they cannot be read at one scale. "
            "Export each as a file of its own."
        )
    low_power = [
        image for image, mpp in trusted.items() if coarsest_mpp < mpp <= _COARSEST_SECTION_MPP
    ]
    scans += [image for image in low_power if _has_unscanned_tissue(image, scans)]
    scans.sort(key=images.index)
    return scans, [image for image in images if image not in scans]


def _has_unscanned_tissue(image: Reader, scans: list[Reader]) -> bool:
    """Return whether much of the tissue in a low-power image shows in none of the scans."""
    if len(scans) > _MOST_COMPARED:
        return False
    sketch, *scanned = overlaps.sketches([image, *scans])
    left_over = sketch.tissue
    for scan in scanned:
        box = overlaps.repeated_part(sketch, scan)
        if box:
            overlaps.crop(left_over, box)[:] = False
    return bool(left_over.sum() > _MOST_UNSCANNED_SHARE * sketch.tissue.sum())


def _repeated_tissue(scans: list[Reader]) -> tuple[dict[Reader, list[Box]], list[Reader]]:
    """Return the level-0 boxes to hide in each scan, and the scans that add no tissue at all.

    A scan is dropped if others show all of it, the coarsest first. Where two overlap in part, the
    larger keeps the shared tissue.
    """
    if not 1 < len(scans) <= _MOST_COMPARED:
        return {}, []
    sketches = overlaps.sketches(scans)
    shared = {}
    for pair in itertools.permutations(sketches, 2):
        repeated = overlaps.repeated_part(*pair)
        if repeated:
            shared[pair] = repeated
    kept = sorted(sketches, key=lambda sketch: sketch.grey.size, reverse=True)
    smallest_first = kept[::-1]
    coarsest_first = sorted(smallest_first, key=lambda sketch: -sketch.mpp.max())
    for sketch in coarsest_first:
        left_over = sketch.tissue
        boxes = [shared[sketch, other] for other in kept if (sketch, other) in shared]
        for box in boxes:
            overlaps.crop(left_over, box)[:] = False
        if boxes and left_over.sum() <= _MOST_LEFT_OVER_SHARE * sketch.tissue.sum():
            kept.remove(sketch)
    hidden: dict[Reader, list[Box]] = {}
    for position, sketch in enumerate(kept):
        for larger in kept[:position]:
            if (sketch, larger) in shared:
                box = sketch.in_level0(shared[sketch, larger])
                hidden.setdefault(sketch.reader, []).append(box)
    return hidden, [sketch.reader for sketch in sketches if sketch not in kept]
