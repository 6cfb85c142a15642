"""Read pictures with their outlined nuclei, at the network's resolution."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely
from skimage.measure import label

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.models.nuclei.maps import MPP
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.annotation_files import is_mask_image
from wsikit.tiling.annotations import SlideFrame, is_ignored, read_outlines
from wsikit.tiling.mask_images import read_mask
from wsikit.training.nuclei.layers import UNKNOWN, Field

MAX_FIELD_PX = 4096
LARGEST_NUCLEUS_UM2 = 1000
_SMALLEST_USUAL_NUCLEUS_UM2 = 5
_USUAL_DIAMETER_UM = 7
_COARSEST_LABELS_MPP = 1.0
_PIECE_PX = 320


def read_fields(slide: Slide, sample: Sample, may_guess_scale: bool) -> list[Field]:
    """Return the parts of a file in which every nucleus is outlined.

    With `may_guess_scale`, a label image of no known resolution is scaled by its nuclei's size.
    """
    assert sample.annotation is not None
    box = sample.region or slide.bounds
    if is_mask_image(sample.annotation):
        return [_masked_field(slide, box, sample.annotation, may_guess_scale)]
    return list(_outlined_fields(slide, box, sample.annotation))


def read_pixels(slide: Slide, box: Box, mpp: tuple[float, float] | None = None) -> np.ndarray:
    """Return a box at the network's resolution: in colour, or else as one plane of brightness."""
    mpp_across, mpp_down = mpp or slide.require_resolution(MPP)
    size_px = (
        max(round(box.width * mpp_across / MPP), 1),
        max(round(box.height * mpp_down / MPP), 1),
    )
    if max(size_px) > MAX_FIELD_PX:
        raise WsikitError(
            f"A field of {slide.path} is over the limit of {MAX_FIELD_PX * MPP / 1000:.0f} mm a "
            "side. Draw a box round each part in which every nucleus is outlined, or give the "
            "table the columns x, y, width and height."
        )
    pixels = slide.read_box(box, size_px)
    is_fluorescence = not slide.is_brightfield_rgb and np.median(pixels) < pixels.max() / 2
    return pixels.max(axis=2) if is_fluorescence else pixels


def pieces_of(plane: np.ndarray) -> list[np.ndarray]:
    """Return a picture or its labels in pieces of about one size, which are quick to crop from."""
    rows, cols = (math.ceil(side / _PIECE_PX) for side in plane.shape[:2])
    strips = np.array_split(plane, rows)
    return [piece.copy() for strip in strips for piece in np.array_split(strip, cols, axis=1)]


def _masked_field(slide: Slide, box: Box, path: Path, may_guess_scale: bool) -> Field:
    """Return a field whose nuclei are the connected pixels of one value in a label image."""
    mask = read_mask(path, slide, most_values=None)
    numbers = label(mask.pixels, connectivity=1)
    mask_px_level0 = mask.box.width / numbers.shape[1]
    areas_level0 = np.bincount(numbers.ravel())[1:] * mask_px_level0**2
    if slide.mpp is None and may_guess_scale and len(areas_level0):
        diameter_level0 = 2 * math.sqrt(np.median(areas_level0) / math.pi)
        guessed = min(_USUAL_DIAMETER_UM / diameter_level0, MPP)
        mpp = guessed, guessed
    else:
        mpp = slide.require_resolution(MPP)
        _require_size_of_nuclei(areas_level0 * mpp[0] * mpp[1], path)
    if mask_px_level0 * mpp[0] > _COARSEST_LABELS_MPP:
        raise WsikitError(f"{path} is too coarse for nuclei. Save it at the size of its picture.")
    pixels = read_pixels(slide, box, mpp)
    xs, ys = _pixel_centres(box, pixels)
    rows = np.floor(ys / mask.box.height * numbers.shape[0]).astype(int)
    cols = np.floor(xs / mask.box.width * numbers.shape[1]).astype(int)
    # What overhangs the picture falls on this border.
    padded = np.pad(numbers, 1).take(rows + 1, axis=0, mode="clip")
    return Field(pixels, padded.take(cols + 1, axis=1, mode="clip").astype(np.int32))


def _outlined_fields(slide: Slide, box: Box, path: Path) -> Iterator[Field]:
    """Yield a field for each area that was drawn round nuclei, or else one for the whole box."""
    mpp_across, mpp_down = slide.require_resolution(MPP)
    outlines, _ = read_outlines(path, SlideFrame.of(slide), of_nuclei=True)
    ignored = [outline.shape for outline in outlines if is_ignored(outline)]
    shapes = np.array([outline.shape for outline in outlines if not is_ignored(outline)])
    areas_um2 = shapely.area(shapes) * mpp_across * mpp_down
    is_nucleus = areas_um2 <= LARGEST_NUCLEUS_UM2
    if not is_nucleus.any():
        raise WsikitError(
            f"{path} has no outline as small as a nucleus, which is at most "
            f"{LARGEST_NUCLEUS_UM2:,} µm². Export the nuclei too, and check {Option('mpp')}."
        )
    _require_size_of_nuclei(areas_um2[is_nucleus], path)
    nuclei = shapely.STRtree(shapes[is_nucleus])
    known = shapely.box(box.x, box.y, box.x + box.width, box.y + box.height)
    if not is_nucleus.all():
        known &= shapely.union_all(shapes[~is_nucleus])
    # An area with no nucleus outlined was more likely drawn for another purpose than found empty.
    areas = [area for area in shapely.get_parts(known) if len(nuclei.query(area, "intersects"))]
    if not areas:
        raise WsikitError(
            f"No nucleus of {path} lies in its larger outlines, or in the row's region. Those say "
            "where every nucleus is outlined: move them, or leave them out."
        )
    for area in areas:
        left, top, right, bottom = area.bounds
        area_box = Box(left, top, right - left, bottom - top)
        pixels = read_pixels(slide, area_box)
        xs, ys = _pixel_centres(area_box, pixels)
        labels = _painted(nuclei.geometries[np.sort(nuclei.query(area))], xs, ys)
        is_known = _painted([area - shapely.union_all(ignored)], xs, ys) > 0
        yield Field(pixels, np.where(is_known, labels, UNKNOWN))


def _require_size_of_nuclei(areas_um2: np.ndarray, path: Path) -> None:
    """Refuse objects that are no nuclei at this resolution, such as a mask of tumour."""
    if not len(areas_um2):
        return
    usual_um2 = np.median(areas_um2)
    if not _SMALLEST_USUAL_NUCLEUS_UM2 <= usual_um2 <= LARGEST_NUCLEUS_UM2:
        raise WsikitError(
            f"A typical object in {path} covers {usual_um2:,.1f} µm², which no nucleus does. Check "
            f"{Option('mpp')}, and that the file marks nuclei, with 0 between them."
        )


def _pixel_centres(box: Box, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the level-0 x of each column, and y of each row, of pixels that span a box."""
    height, width = pixels.shape[:2]
    xs = box.x + (np.arange(width) + 0.5) * box.width / width
    ys = box.y + (np.arange(height) + 0.5) * box.height / height
    return xs, ys


def _painted(
    shapes: Sequence[shapely.Geometry] | np.ndarray, xs: np.ndarray, ys: np.ndarray
) -> np.ndarray:
    """Return the number, from 1, of the last shape that holds each pixel's centre, or else 0."""
    labels = np.zeros((len(ys), len(xs)), np.int32)
    for number, shape in enumerate(shapes, 1):
        left, top, right, bottom = shape.bounds
        rows = slice(*np.searchsorted(ys, [top, bottom]))
        cols = slice(*np.searchsorted(xs, [left, right]))
        labels[rows, cols][shapely.contains_xy(shape, xs[cols], ys[rows, None])] = number
    return labels
