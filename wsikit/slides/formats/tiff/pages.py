"""Work out which of a TIFF's pages are the slide's levels, focal planes and channels."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree
from tifffile import TiffFile, TiffPage, TiffPageSeries

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.layout import contents, levels
from wsikit.slides.formats.layout.contents import Channel, Series, check_one_picture
from wsikit.slides.formats.layout.scans import scans_among

ONE_PAGE = "one page"
"""The kind of a series that is made to look at a single page, and so has no levels."""

_EXTRA_WORD = re.compile(r"\b(label|macro|thumbnail|overview)\b", re.IGNORECASE)


def is_aperio(page: TiffPage) -> bool:
    """Return whether a file that starts with this page is an Aperio slide."""
    return page.is_tiled and page.description.startswith("Aperio")


def size_of(page: TiffPage) -> tuple[int, int]:
    """Return a page's width and height."""
    return page.imagewidth, page.imagelength


def stored_images(path: Path, tiff: TiffFile) -> list[tuple[TiffPageSeries, Series]]:
    """Return every image that an OME-TIFF describes, or the main image of any other TIFF."""
    first = tiff.pages.first
    if is_aperio(first):
        return [(_aperio_stack(tiff), Series("", size_of(first), None))]
    if tiff.ome_metadata:
        images = _ome_images(path, tiff)
        if images is not None:
            return images
    main = max(_unnamed_series(tiff), key=lambda series: math.prod(size_of(series.keyframe)))
    labels = (tiff.imagej_metadata or {}).get("Labels")
    channels = tuple(Channel(label) for label in labels) if isinstance(labels, list) else ()
    return [(main, Series("", size_of(main.keyframe), None, channels))]


def _aperio_stack(tiff: TiffFile) -> TiffPageSeries:
    """Return the focal planes of an Aperio slide at full resolution."""
    first = tiff.pages.first
    pages = [
        page for page in _possible_levels(tiff) if page.shape == first.shape and not page.is_reduced
    ]
    pages = pages or [first]
    return TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, "Z" + first.axes)


def _ome_images(path: Path, tiff: TiffFile) -> list[tuple[TiffPageSeries, Series]] | None:
    """Pair the images of the OME description with their pages. Return None if they do not fit."""
    described = _ome_series(path, str(tiff.ome_metadata))
    if not described:
        return None
    if len(tiff.series) == len(described):
        return list(zip(tiff.series, described, strict=True))
    wanted = [described[index] for index in scans_among(described)]
    sizes = [facts.size for facts in wanted]
    fitting = [series for series in tiff.series if size_of(series.keyframe) in sizes]
    if [size_of(series.keyframe) for series in fitting] == sizes:
        return list(zip(fitting, wanted, strict=True))
    if len(described) > len(tiff.series):
        raise damage.cut_short(path)
    return None


def unexplained_pages(tiff: TiffFile, main: TiffPageSeries) -> list[TiffPage]:
    """Return the first page of each other image that no tag or name calls a level or an extra."""
    if is_aperio(tiff.pages.first) or main.kind == "ome":
        return []
    unexplained = []
    for series in _unnamed_series(tiff):
        for level in series.levels:
            page = level.keyframe
            if page.offset == main.keyframe.offset:
                continue
            if not (page.is_reduced or page.is_mask or page.is_subifd or _is_extra(page)):
                unexplained.append(page)
    return unexplained


def _unnamed_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Return the series that are not named as a label or another extra, or else all of them."""
    unnamed = [
        series
        for series in tiff.series
        if not (contents.names_an_extra(series.name) or _is_extra(series.keyframe))
    ]
    return unnamed or list(tiff.series)


def page_places(path: Path, main: TiffPageSeries) -> np.ndarray:
    """Return the index of the page for each focal plane and channel, as (Z, C)."""
    keyframe = main.keyframe
    page_count = len(main.pages)
    if page_count == 1 and main.size == keyframe.size:
        return np.zeros((1, 1), int)
    lengths = _axes_across_pages(main)
    if keyframe.samplesperpixel == 1 and "T" not in lengths and "Z" not in lengths:
        return np.arange(page_count)[None]
    pictures = math.prod(length for axis, length in lengths.items() if axis not in "ZC")
    check_one_picture(path, pictures, "pages or time points")
    if math.prod(lengths.values()) != page_count:
        raise WsikitError(f"{path} keeps several planes in one page. Export it as OME-TIFF.")
    if keyframe.samplesperpixel > 1:
        check_one_picture(path, lengths.get("C", 1), "colour images")
    places = np.arange(page_count).reshape(list(lengths.values()))
    if list(lengths) == ["C", "Z"]:
        places = places.T
    return places.reshape(lengths.get("Z", 1), -1)


def _axes_across_pages(series: TiffPageSeries) -> dict[str, int]:
    """Return the length of each axis that runs from page to page, and not within one."""
    axes = zip(series.axes, series.shape, strict=True)
    long_axes = [(axis, length) for axis, length in axes if length > 1]
    within_a_page = sum(length > 1 for length in series.keyframe.shape)
    return dict(long_axes[: len(long_axes) - within_a_page])


def level_pages(tiff: TiffFile, main: TiffPageSeries) -> list[list[Any]]:
    """Return the pages of the main image, then those of each smaller copy."""
    keyframe = main.keyframe
    pages_by_size: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
    if tiff.is_ome or main.kind == ONE_PAGE:
        for level in main.levels[1:]:
            pages_by_size.setdefault(size_of(level.keyframe), list(level.pages))
    else:
        for page in _possible_levels(tiff):
            if page.dtype == keyframe.dtype and page.samplesperpixel == keyframe.samplesperpixel:
                pages_by_size[size_of(page)].append(page)

    full_size = size_of(keyframe)
    stored_levels: list[list[Any]] = [list(main.pages)]
    for size, pages in sorted(pages_by_size.items(), reverse=True):
        if size >= full_size or len(pages) < len(main.pages) or None in pages:
            continue
        if levels.has_shape_of(full_size, size) or fills_its_tiles(pages[0].keyframe):
            stored_levels.append(pages)
    return stored_levels


def _possible_levels(tiff: TiffFile) -> list[TiffPage]:
    """Return every page and sub-page that may be a level."""
    pages = [page.aspage() for page in tiff.pages]
    pages += [sub_page.aspage() for page in pages for sub_page in page.pages or ()]
    return [page for page in pages if (page.is_tiled or page.is_subifd) and not _is_extra(page)]


def _is_extra(page: TiffPage) -> bool:
    """Return whether a page is a label or a macro image, which can be larger than a small scan."""
    # The first page's description is about the whole file, and vips repeats it on every level.
    if page.description == page.parent.pages.first.description:
        return False
    # Aperio's fields, which follow a bar, are free text.
    return bool(_EXTRA_WORD.search(page.description.partition("|")[0]))


def fills_its_tiles(page: TiffPage) -> bool:
    """Return whether a page's size is a whole number of tiles, as a padded level's is."""
    return page.is_tiled and not np.mod(size_of(page), (page.tilewidth, page.tilelength)).any()


def _ome_series(path: Path, xml: str) -> list[Series]:
    """Return the images that an OME description lists.

    Call this before tifffile acts on the XML, since it makes room for every plane that is claimed.
    """
    root = ElementTree.fromstring(xml)
    file_ids = {element.text for element in root.iterfind(".//{*}UUID")} | {root.get("UUID")}
    if len(file_ids - {None}) > 1:
        raise WsikitError(f"{path} is one of several files. Export it as one.")
    limits.check_pages(path, max(_planes_claimed(element) for element in root.iter()))
    return [
        _describe(image.get("Name", ""), pixels)
        for image in root.iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _planes_claimed(element: Element) -> float:
    """Return how many planes an element of an OME description asks for."""
    facts = element.attrib
    if "Along" in element.tag and "Start" in facts:
        return (float(facts["End"]) - float(facts["Start"])) / float(facts.get("Step", 1))
    planes = math.prod(int(facts.get(f"Size{axis}", 1)) for axis in "ZCT")
    return max(planes, int(facts.get("PlaneCount", 0)), int(facts.get("NumPlanes", 0)))


def _describe(name: str, pixels: Element) -> Series:
    """Return what an OME `Pixels` element says of its image."""
    facts = pixels.attrib
    y_axis = "Y" if "PhysicalSizeY" in facts else "X"
    units = facts.get("PhysicalSizeXUnit", "um"), facts.get(f"PhysicalSize{y_axis}Unit", "um")
    mpp = resolution.from_length(
        facts.get("PhysicalSizeX"), facts.get(f"PhysicalSize{y_axis}"), units
    )
    channels = tuple(_channel(element) for element in pixels.iterfind("{*}Channel"))
    size = int(facts["SizeX"]), int(facts["SizeY"])
    return Series(name, size, mpp, channels, int(facts.get("SignificantBits", 0)))


def _channel(channel: Element) -> Channel:
    name = f"{channel.get('Name', '')} {channel.get('Fluor', '')}"
    # A colour is RGBA in one signed integer, and -1 is white.
    colour = channel.get("Color", "")
    rgba = int(colour) if colour.lstrip("-").isdecimal() else -1
    rgb = (rgba >> 8) & 0xFFFFFF
    return Channel(name, f"{rgb:06X}")
