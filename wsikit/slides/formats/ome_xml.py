"""The few facts that are taken from an OME-TIFF's XML."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.source import Mpp

_EXTRA_NAME = re.compile(r"(.* - )?(label|macro|thumbnail|overview)( mask)?( image)?", re.I)


@dataclass(frozen=True)
class OmeScan:
    size: tuple[int, int]
    mpp: Mpp | None
    significant_bits: int
    """0 if the file does not say."""
    channels: tuple[str | None, ...]


def names_an_extra(name: str) -> bool:
    """Whether this is what writers call the label or another picture that comes with a slide."""
    return bool(_EXTRA_NAME.fullmatch(name))


def read_scans(path: Path, xml: str) -> list[OmeScan]:
    """Call this before tifffile acts on the XML: it makes room for every plane that is claimed."""
    root = ElementTree.fromstring(xml)
    if len({root.get("UUID"), *(it.text for it in root.iterfind(".//{*}UUID"))} - {None}) > 1:
        raise WsikitError(f"{path} is one of several files. Export it as one.")
    limits.check_pages(path, max(map(_planes_claimed, root.iter())))
    return [
        _scan(pixels)
        for image in root.iterfind("{*}Image")
        if not names_an_extra(image.get("Name", ""))
        for pixels in image.iterfind("{*}Pixels")
    ]


def _planes_claimed(element: Element) -> float:
    facts = element.attrib
    if "Along" in element.tag and "Start" in facts:
        return (float(facts["End"]) - float(facts["Start"])) / float(facts.get("Step", 1))
    planes = math.prod(int(facts.get(f"Size{axis}", 1)) for axis in "ZCT")
    return max(planes, int(facts.get("PlaneCount", 0)), int(facts.get("NumPlanes", 0)))


def _scan(pixels: Element) -> OmeScan:
    facts = pixels.attrib
    across = facts.get("PhysicalSizeX"), facts.get("PhysicalSizeXUnit", "um")
    down = facts.get("PhysicalSizeY"), facts.get("PhysicalSizeYUnit", "um")
    if down[0] is None:
        down = across
    mpp = resolution.from_length(across[0], down[0], (across[1], down[1]))
    channels = tuple(it.get("Fluor") or it.get("Name") for it in pixels.iterfind("{*}Channel"))
    size = int(facts["SizeX"]), int(facts["SizeY"])
    return OmeScan(size, mpp, int(facts.get("SignificantBits", 0)), channels)
