"""GeoJSON, as QuPath and scripts write it."""

from collections.abc import Iterator
from typing import Any

from wsikit.tiling.annotation_files.outlines import AnnotationFile, Outline, clean_name, polygon

_GEOJSON_NAMES = ("class", "label", "name")
_QUPATH_DETECTIONS = ("PathCellObject", "PathDetectionObject", "PathTileObject", "TMACoreObject")


def parse_geojson(document: Any) -> AnnotationFile:
    top = document if isinstance(document, list) else document.get("features", [document])
    items = list(_present_objects(top))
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
            elif label == "Region*":
                file.reviewed.append(shape)
            else:
                # A star marks a class that QuPath itself leaves out of analysis.
                file.outlines.append(Outline(None if label and label[-1] == "*" else label, shape))
    return file


def _present_objects(items: Any) -> Iterator[Any]:
    """With their children. A TMA's grid keeps a place, even off the slide, for a missing core."""
    for item in items:
        properties = item.get("properties") or {}
        if str(properties.get("isMissing")).lower() != "true":
            yield item
            yield from _present_objects(properties.get("childObjects") or ())


def _is_qupath_annotation(item: Any) -> bool:
    """Not a cell or a tile. QuPath 0.2 says which in `id`, and 0.3 in `object_type`."""
    properties = item.get("properties") or {}
    if kind := properties.get("objectType") or properties.get("object_type"):
        return kind == "annotation"
    return item.get("id") not in _QUPATH_DETECTIONS


def _qupath_class(classification: Any) -> str | None:
    if isinstance(classification, dict):
        return clean_name(classification.get("name") or ": ".join(classification.get("names", ())))
    return clean_name(classification)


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
