"""The few facts that are taken from an OME-TIFF's XML."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.formats.contents import Channel, Series


def read_series(path: Path, xml: str) -> list[Series]:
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
