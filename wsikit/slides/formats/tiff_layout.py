"""Which of a TIFF's pages are the slide's levels, focal planes and channels."""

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
from wsikit.slides.formats import contents, damage, levels
from wsikit.slides.formats.contents import Channel, Series, check_one_picture
from wsikit.slides.formats.scans import scans_among

ONE_PAGE = "one page"
"""The kind of a series that is made to look at a single page, and so has no levels."""

_EXTRA_WORD = re.compile(r"\b(label|macro|thumbnail|overview)\b", re.IGNORECASE)


def is_aperio(page: TiffPage) -> bool:
    return page.is_tiled and page.description.startswith("Aperio")


def size_of(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def stored_images(path: Path, tiff: TiffFile) -> list[tuple[TiffPageSeries, Series]]:
    """Return every image that an OME-TIFF describes, or the main image of any other TIFF."""
    first = tiff.pages.first
    if is_aperio(first):
        stack = [it for it in _pages(tiff) if it.shape == first.shape and not it.is_reduced]
        stack = stack or [first]
        main = TiffPageSeries(stack, (len(stack), *first.shape), first.dtype, "Z" + first.axes)
        return [(main, Series("", size_of(first), None))]
    if tiff.ome_metadata and (described := _ome_series(path, tiff.ome_metadata)):
        if len(tiff.series) == len(described):
            return list(zip(tiff.series, described, strict=True))
        wanted = [described[index] for index in scans_among(described)]
        sizes = [facts.size for facts in wanted]
        fitting = [series for series in tiff.series if size_of(series.keyframe) in sizes]
        if [size_of(series.keyframe) for series in fitting] == sizes:
            return list(zip(fitting, wanted, strict=True))
        if len(described) > len(tiff.series):
            raise damage.cut_short(path)
    main = max(_unnamed_series(tiff), key=lambda series: math.prod(size_of(series.keyframe)))
    labels = (tiff.imagej_metadata or {}).get("Labels", ())
    channels = tuple(map(Channel, labels if isinstance(labels, list) else ()))
    return [(main, Series("", size_of(main.keyframe), None, channels))]


def unexplained_pages(tiff: TiffFile, main: TiffPageSeries) -> list[TiffPage]:
    """Return the first page of each other image that no tag or name calls a level or an extra."""
    if is_aperio(tiff.pages.first) or main.kind == "ome":
        return []
    keys = [level.keyframe for series in _unnamed_series(tiff) for level in series.levels]
    return [
        key
        for key in keys
        if key.offset != main.keyframe.offset
        and not (key.is_reduced or key.is_mask or key.is_subifd or _is_extra(key))
    ]


def _unnamed_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Return the series that are not named as a label or another extra, or else all of them."""
    unnamed = [
        series
        for series in tiff.series
        if not (contents.names_an_extra(series.name) or _is_extra(series.keyframe))
    ]
    return unnamed or list(tiff.series)


def page_places(path: Path, main: TiffPageSeries) -> np.ndarray:
    """The index of the page for each focal plane and channel, as (Z, C)."""
    key, count = main.keyframe, len(main.pages)
    if count == 1 and main.size == key.size:
        return np.zeros((1, 1), int)
    lengths = [(axis, n) for axis, n in zip(main.axes, main.shape, strict=True) if n > 1]
    outer = dict(lengths[: len(lengths) - sum(n > 1 for n in key.shape)])
    pictures = math.prod(n for axis, n in outer.items() if axis not in "ZC")
    if key.samplesperpixel == 1 and "T" not in outer and "Z" not in outer:
        return np.arange(count)[None]
    check_one_picture(path, pictures, "pages or time points")
    if math.prod(outer.values()) != count:
        raise WsikitError(f"{path} keeps several planes in one page. Export it as OME-TIFF.")
    if key.samplesperpixel > 1:
        check_one_picture(path, outer.get("C", 1), "colour images")
    places = np.arange(count).reshape(list(outer.values()))
    return (places.T if list(outer) == ["C", "Z"] else places).reshape(outer.get("Z", 1), -1)


def level_pages(tiff: TiffFile, main: TiffPageSeries) -> list[list[Any]]:
    """The pages of the main image, then those of each smaller copy."""
    key, full = main.keyframe, size_of(main.keyframe)
    found: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
    if tiff.is_ome or main.kind == ONE_PAGE:
        for level in main.levels[1:]:
            found.setdefault(size_of(level.keyframe), list(level.pages))
    else:
        for page in _pages(tiff):
            if (page.dtype, page.samplesperpixel) == (key.dtype, key.samplesperpixel):
                found[size_of(page)].append(page)
    return [list(main.pages)] + [
        pages
        for size, pages in sorted(found.items(), reverse=True)
        if size < full
        and len(pages) >= len(main.pages)
        and None not in pages
        and (levels.has_shape_of(full, size) or fills_its_tiles(pages[0].keyframe))
    ]


def _pages(tiff: TiffFile) -> list[TiffPage]:
    """Every page and sub-page that may be a level."""
    pages = [page.aspage() for page in tiff.pages]
    pages += [sub.aspage() for page in pages for sub in page.pages or ()]
    return [page for page in pages if (page.is_tiled or page.is_subifd) and not _is_extra(page)]


def _is_extra(page: TiffPage) -> bool:
    """A label or macro image, which can be larger than a small scan.

    The first page's description is about the whole file, and vips repeats it on every level.
    Aperio's fields are free text.
    """
    is_own = page.description != page.parent.pages.first.description
    return is_own and bool(_EXTRA_WORD.search(page.description.partition("|")[0]))


def fills_its_tiles(page: TiffPage) -> bool:
    return page.is_tiled and not np.mod(size_of(page), (page.tilewidth, page.tilelength)).any()


def _ome_series(path: Path, xml: str) -> list[Series]:
    """Call this before tifffile acts on the XML: it makes room for every plane that is claimed."""
    root = ElementTree.fromstring(xml)
    if len({root.get("UUID"), *(it.text for it in root.iterfind(".//{*}UUID"))} - {None}) > 1:
        raise WsikitError(f"{path} is one of several files. Export it as one.")
    limits.check_pages(path, max(map(_planes_claimed, root.iter())))
    return [
        _series(image.get("Name", ""), pixels)
        for image in root.iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _planes_claimed(element: Element) -> float:
    facts = element.attrib
    if "Along" in element.tag and "Start" in facts:
        return (float(facts["End"]) - float(facts["Start"])) / float(facts.get("Step", 1))
    planes = math.prod(int(facts.get(f"Size{axis}", 1)) for axis in "ZCT")
    return max(planes, int(facts.get("PlaneCount", 0)), int(facts.get("NumPlanes", 0)))


def _series(name: str, pixels: Element) -> Series:
    facts = pixels.attrib
    across = facts.get("PhysicalSizeX"), facts.get("PhysicalSizeXUnit", "um")
    down = facts.get("PhysicalSizeY"), facts.get("PhysicalSizeYUnit", "um")
    if down[0] is None:
        down = across
    mpp = resolution.from_length(across[0], down[0], (across[1], down[1]))
    channels = tuple(map(_channel, pixels.iterfind("{*}Channel")))
    size = int(facts["SizeX"]), int(facts["SizeY"])
    return Series(name, size, mpp, channels, int(facts.get("SignificantBits", 0)))


def _channel(channel: Element) -> Channel:
    name = f"{channel.get('Name', '')} {channel.get('Fluor', '')}"
    # A colour is RGBA in one signed integer.
    rgba = int(code) if (code := channel.get("Color", "")).lstrip("-").isdecimal() else -1
    return Channel(name, f"{rgba >> 8 & 0xFFFFFF:06X}")
