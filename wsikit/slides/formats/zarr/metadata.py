"""Read what the metadata of OME-Zarr 0.1 to 0.6 says of a store's images.

A `multiscale` is the entry that describes one image: its axes, and a `dataset` for each level.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.slides import limits, resolution
from wsikit.slides.formats.layout.contents import Channel, Series
from wsikit.slides.reader import Mpp

_PLAIN_TRANSFORMATIONS = {"scale", "translation", "identity"}


def list_images(path: Path, root: Any) -> list[tuple[Any, Any]]:
    """Return each image's group and multiscale. Entries that share level 0 are one image."""
    images: dict[tuple[str, str], tuple[Any, Any]] = {}
    for group in _image_groups(path, root):
        attributes = _attributes(group)
        # A series that was not written yet may be the slide, so its lack of metadata is an error.
        if group is root and "multiscales" not in attributes:
            continue
        for multiscale in attributes["multiscales"]:
            level0 = group.path, multiscale["datasets"][0]["path"]
            images.setdefault(level0, (group, multiscale))
    return list(images.values())


def describe_image(group: Any, multiscale: Any) -> Series:
    """Return an image's name, size, resolution and channels."""
    full = multiscale["datasets"][0]
    shape = dict(zip(axis_names(multiscale), group[full["path"]].shape, strict=True))
    spacing = level_spacing(multiscale, full)
    _, system = _shared_transformations(multiscale)
    units = _units(multiscale, system)
    mpp = resolution.from_length(*spacing, units) if spacing else None
    channels = []
    for channel in _attributes(group).get("omero", {}).get("channels", []):
        colour = str(channel.get("color", "")).lstrip("#")
        channels.append(Channel(str(channel.get("label", "")), colour))
    name = str(multiscale.get("name", ""))
    return Series(name, (shape["x"], shape["y"]), mpp, tuple(channels))


def axis_names(multiscale: Any) -> list[str]:
    """Return the names of an image's axes in lower case, with `c` for that of the channels."""
    return [axis["name"] for axis in _axes(multiscale)]


def level_spacing(multiscale: Any, dataset: Any) -> Mpp | None:
    """Return the width and height of a level's pixel in the axes' own units, if they are stated."""
    names = axis_names(multiscale)
    shared, _ = _shared_transformations(multiscale)
    scales = []
    for transformation in (*dataset.get("coordinateTransformations", []), *shared):
        for step in _steps(transformation):
            if "scale" in step:
                scales.append(step["scale"])
            elif step.get("type") == "identity":
                scales.append([1] * len(names))
    if not scales:
        return None
    sides = dict(zip(names, np.prod(scales, axis=0).tolist(), strict=True))
    if sides["x"] > 0 and sides["y"] > 0:
        return sides["x"], sides["y"]
    return None


def _attributes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _image_groups(path: Path, root: Any) -> list[Any]:
    """Return the groups that hold images: the root, or each series that bioformats2raw wrote."""
    if "bioformats2raw.layout" not in _attributes(root):
        return [root]
    numbers = map(str, itertools.count())
    names = list(itertools.takewhile(lambda name: name in root, numbers))
    if "OME" in root:
        names = _attributes(root["OME"]).get("series", names)
    limits.check_pages(path, len(names))
    return [root[name] for name in names]


def _axes(multiscale: Any, system: str | None = None) -> list[dict[str, Any]]:
    """Return the axes of a coordinate system: by default, the one that the levels are placed in.

    Coordinate systems came with version 0.6. Before 0.4 an axis is only a name, and before 0.3
    there are always five.
    """
    systems = multiscale.get("coordinateSystems", [multiscale])
    system = system or _levels_system(multiscale)
    named = [candidate for candidate in systems if candidate.get("name") == system]
    owner = named[0] if named else systems[0]
    axes = []
    for listed in owner.get("axes", "tczyx"):
        axis = {"name": listed} if isinstance(listed, str) else listed
        name = "c" if axis.get("type") == "channel" else axis["name"].lower()
        axes.append(axis | {"name": name})
    return axes


def _system_name(end: Any) -> str | None:
    """Return the name of a transformation's input or output. Drafts of 0.6 give it bare."""
    return end.get("name") if isinstance(end, dict) else end


def _levels_system(multiscale: Any) -> str | None:
    """Return the name of the coordinate system that the levels are placed in."""
    transformations = multiscale["datasets"][0].get("coordinateTransformations")
    return _system_name(transformations[0].get("output")) if transformations else None


def _units(multiscale: Any, system: str | None) -> tuple[object, object]:
    units = {axis["name"]: axis.get("unit") for axis in _axes(multiscale, system)}
    return units.get("x"), units.get("y")


def _steps(transformation: Any) -> list[Any]:
    """Return the steps of a sequence of transformations, or a single one as its only step."""
    return transformation.get("transformations", [transformation])


def _shared_transformations(multiscale: Any) -> tuple[list[Any], str | None]:
    """Return the transformations that all levels share, and the coordinate system they end in.

    In 0.6 they are other views of the image, which count only if its own system has no unit.
    """
    transformations = multiscale.get("coordinateTransformations", [])
    system = _levels_system(multiscale)
    if "coordinateSystems" not in multiscale:
        return transformations, system
    if any(_units(multiscale, system)):
        return [], system
    for transformation in transformations:
        is_plain = {step["type"] for step in _steps(transformation)} <= _PLAIN_TRANSFORMATIONS
        if is_plain and _system_name(transformation.get("input")) == system:
            return [transformation], _system_name(transformation.get("output"))
    return [], system
