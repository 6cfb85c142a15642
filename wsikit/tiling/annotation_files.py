"""Parse the outlines in QuPath GeoJSON, ASAP XML and ImageScope XML."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree
from shapely import affinity

from wsikit.errors import WsikitError

MAX_VERTICES = 2_000_000
MAX_BYTES = 128 * 2**20

_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(SyntaxError, OverflowError, RecursionError),
)
_GEOJSON_NAMES = ("class", "label", "name")
_CAMELYON16_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion"}
_QUPATH_DETECTIONS = ("PathCellObject", "PathDetectionObject", "PathTileObject", "TMACoreObject")
_ASAP_MARKS = ("dot", "pointset", "measurement")
_IMAGESCOPE_RECTANGLE, _IMAGESCOPE_ELLIPSE = "1", "2"
_IMAGESCOPE_MARKS = ("3", "4", "5")


class Outline(NamedTuple):
    label: str | None
    shape: shapely.Geometry


@dataclass
class AnnotationFile:
    """Outlines with their holes cut, in the file's own frame. Points and lines are left out."""

    outlines: list[Outline] = field(default_factory=list)
    ignored: list[shapely.Geometry] = field(default_factory=list)
    from_bounds: bool = False
    """Coordinates count from the scanned bounds' corner, not from level 0's."""
    mpp: float | None = None


def polygon(shell: Any, holes: Any = ()) -> shapely.Geometry:
    """A valid area. Where a line crosses itself, all that it encloses counts."""
    rings = [np.array(ring, float) for ring in (shell, *holes)]
    if not all(np.isfinite(ring).all() for ring in rings):
        raise ValueError("a coordinate is not a number")
    if len(rings[0]) < 3:
        return shapely.Polygon()
    shape = shapely.Polygon(rings[0][:, :2], [it[:, :2] for it in rings[1:] if len(it) > 2])
    if shape.is_valid:
        return shape
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def parse_annotations(path: Path) -> AnnotationFile:
    data = _read_modest(path)
    try:
        if _is_json(data):
            return _qupath(json.loads(data))
        root = ElementTree.fromstring(data)
        return {"ASAP_Annotations": _asap, "Annotations": _imagescope}[root.tag](root)
    except DefusedXmlException as error:
        raise WsikitError(f"{path} defines XML entities, which are unsafe. Remove them.") from error
    except _MALFORMED as error:
        raise WsikitError(
            f"{path} is not QuPath GeoJSON, ASAP XML or ImageScope XML, or it is damaged "
            f"({type(error).__name__}: {error!s:.100}). Export it again."
        ) from error


def _read_modest(path: Path) -> bytes:
    """Each vertex opens a bracket or a tag, so they are counted before any is parsed."""
    try:
        data = path.read_bytes() if path.stat().st_size <= MAX_BYTES else None
    except OSError as error:
        raise WsikitError(f"{path} cannot be opened: {error.strerror}.") from error
    if data is None or sum(map(data.count, b"[{<")) - data.count(b"</") > MAX_VERTICES:
        raise WsikitError(
            f"{path} is over the limit of {MAX_VERTICES:,} vertices or {MAX_BYTES >> 20} MiB. "
            "Export only the annotations, without cells."
        )
    if not re.search(rb"[!-~]", data):
        raise WsikitError(f"{path} is empty. Export it again.")
    return data


def _is_json(data: bytes) -> bool:
    opening = re.search(rb"[\[{<]", data)
    return opening is not None and opening[0] != b"<"


def _qupath(document: Any) -> AnnotationFile:
    items = document if isinstance(document, list) else document.get("features", [document])
    features = [
        (item["geometry"], item.get("properties") or {}) if "geometry" in item else (item, {})
        for item in list(filter(_is_qupath_annotation, items)) or items
    ]
    labels = [_qupath_class(properties.get("classification")) for _, properties in features]
    if not any(labels):
        labels = [_geojson_name(properties) for _, properties in features]

    file = AnnotationFile(from_bounds=True)
    for (geometry, _), label in zip(features, labels, strict=True):
        for rings in _geojson_polygons(geometry):
            shape = polygon(rings[0], rings[1:])
            if label == "Ignore*":
                file.ignored.append(shape)
            else:
                # A star marks a class that QuPath itself leaves out of analysis, such as Region*.
                file.outlines.append(Outline(None if label and label[-1] == "*" else label, shape))
    return file


def _is_qupath_annotation(item: Any) -> bool:
    """Not a cell or a tile. QuPath 0.2 says which in `id`, and 0.3 in `object_type`."""
    properties = item.get("properties") or {}
    if kind := properties.get("objectType") or properties.get("object_type"):
        return kind == "annotation"
    return item.get("id") not in _QUPATH_DETECTIONS


def _qupath_class(classification: Any) -> str | None:
    if isinstance(classification, dict):
        return _text(classification.get("name") or ": ".join(classification.get("names", ())))
    return _text(classification)


def _geojson_name(properties: Any) -> str | None:
    """Scripts and other viewers put the class in a property of their own."""
    names = (_qupath_class(properties.get(key)) for key in _GEOJSON_NAMES)
    return next(filter(None, names), None)


def _geojson_polygons(geometry: Any) -> Iterator[Any]:
    kind = "Point" if geometry is None else geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _geojson_polygons(part)
    elif kind in ("Polygon", "MultiPolygon"):
        coordinates = geometry["coordinates"]
        yield from filter(None, [coordinates] if kind == "Polygon" else coordinates)
    elif kind not in ("Point", "MultiPoint", "LineString", "MultiLineString"):
        raise ValueError(f"'{kind}' is not a kind of geometry")


def _asap(root: Element) -> AnnotationFile:
    annotations = root.findall("Annotations/Annotation")
    groups = [_text(annotation.get("PartOfGroup")) for annotation in annotations]
    renamed = _CAMELYON16_GROUPS if set(groups) <= {*_CAMELYON16_GROUPS, "None"} else {}
    outlines, holes = [], []
    for annotation, group in zip(annotations, groups, strict=True):
        if annotation.get("Type", "").lower() in _ASAP_MARKS:
            continue
        corners = sorted(annotation.iter("Coordinate"), key=lambda it: float(it.get("Order", 0)))
        shape = polygon(_points(corners))
        label = None if group in (None, "None") else renamed.get(str(group), group)
        if str(label).lower() == "exclusion":
            holes.append(shape)
        else:
            outlines.append(Outline(label, shape))
    return AnnotationFile(_cut(outlines, holes))


def _imagescope(root: Element) -> AnnotationFile:
    file = AnnotationFile(mpp=_number(root.get("MicronsPerPixel") or "0") or None)
    layers = [layer for layer in root.findall("Annotation") if layer.findall("Regions/Region")]
    for number, layer in enumerate(layers, start=1):
        # Layers are how ImageScope keeps classes apart, named or not.
        numbered = f"Layer {layer.get('Id', number)}" if len(layers) > 1 else None
        name = _text(layer.get("Name")) or _imagescope_attribute(layer)
        outlines, holes = [], []
        for region in layer.findall("Regions/Region"):
            if region.get("Type") in _IMAGESCOPE_MARKS:
                continue
            shape = polygon(_imagescope_points(region))
            if region.get("NegativeROA") == "1":
                holes.append(shape)
            else:
                own = _text(region.get("Text")) or _imagescope_attribute(region)
                outlines.append(Outline(name or own or numbered, shape))
        file.outlines += _cut(outlines, holes)
    return file


def _imagescope_attribute(owner: Element) -> str | None:
    for attribute in owner.iterfind("Attributes/Attribute"):
        name = _text(attribute.get("Name"))
        is_heading = name is None or name == "Description" or name.isdigit()
        if label := _text(attribute.get("Value")) or (None if is_heading else name):
            return label
    return None


def _imagescope_points(region: Element) -> Any:
    points = _points(list(region.iter("Vertex")))
    if len(points) != 2 or region.get("Type") not in (_IMAGESCOPE_RECTANGLE, _IMAGESCOPE_ELLIPSE):
        return points
    (x0, y0), (x1, y1) = points
    if region.get("Type") == _IMAGESCOPE_RECTANGLE:
        return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
    circle = shapely.Point((x0 + x1) / 2, (y0 + y1) / 2).buffer(0.5, quad_segs=32)
    return affinity.scale(circle, x1 - x0, y1 - y0).exterior.coords


def _cut(outlines: list[Outline], holes: list[shapely.Geometry]) -> list[Outline]:
    """An outline drawn wholly inside a hole is an island, and stays."""
    tree = shapely.STRtree(holes)
    cut = []
    for label, shape in outlines:
        near = [hole for hole in tree.geometries[tree.query(shape)] if not hole.covers(shape)]
        cut.append(Outline(label, shape - shapely.union_all(near) if near else shape))
    return cut


def _points(vertices: list[Element]) -> list[tuple[float, float]]:
    return [(_number(it.attrib["X"]), _number(it.attrib["Y"])) for it in vertices]


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _text(value: object) -> str | None:
    text = "" if value is None else str(value).replace("\0", "")
    return " ".join(unicodedata.normalize("NFC", text).split()) or None
