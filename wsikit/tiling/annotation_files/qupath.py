"""GeoJSON, as QuPath, the Digital Slide Archive and scripts write it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely import affinity

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    ShapeKind,
    UnclearOutlineError,
    clean_name,
    polygon,
    vertices,
)
from wsikit.tiling.annotation_files.pen import Stroke, add_lines
from wsikit.tiling.annotation_files.properties import (
    Properties,
    classes_of,
    differing_property,
    plain_keys,
    qupath_classes,
)

# QuPath takes an object of any other type for an annotation.
_NOT_ANNOTATIONS = {
    "cell": ShapeKind.CELL,
    "PathCellObject": ShapeKind.CELL,
    "detection": ShapeKind.DETECTION,
    "PathDetectionObject": ShapeKind.DETECTION,
    "tile": ShapeKind.DETECTION,
    "PathTileObject": ShapeKind.DETECTION,
    "tmaCore": ShapeKind.CORE,
    "tma_core": ShapeKind.CORE,
    "TMACoreObject": ShapeKind.CORE,
}
_STRUCTURE = ("type", "geometry", "nucleusGeometry", "properties", "coordinates", "bbox")
_BOX_VERTICES = 5


class _Feature(NamedTuple):
    geometry: Any
    properties: Properties
    kind: ShapeKind | None
    """None for an annotation."""
    nucleus: Any = None
    """The geometry of a cell's nucleus."""


def parse_geojson(document: Any, *, of_nuclei: bool = False) -> AnnotationFile:
    """Return the outlines of a document's annotations, or of its other objects if it has none.

    With `of_nuclei`, every object counts, and a cell has the outline of its nucleus.
    """
    file = AnnotationFile(from_bounds=True)
    top = document if isinstance(document, list) else [document]
    features = list(_features(top, file))
    drawn = [feature for feature in features if feature.kind is None]
    if of_nuclei:
        drawn = [cell._replace(geometry=cell.nucleus or cell.geometry) for cell in features]
    elif drawn:
        _leave_out([feature for feature in features if feature.kind is not None], file)
    else:
        drawn = features

    lines = []
    area_properties = []
    labels = classes_of([feature.properties for feature in drawn])
    for feature, label in zip(drawn, labels, strict=True):
        parts = list(_parts(feature.geometry))
        if not parts:
            file.left_out[ShapeKind.FLAT] += 1
        name = _name_of(feature.properties)
        has_area = False
        for kind, coordinates in parts:
            if kind == "Polygon":
                area = _area(coordinates, feature.properties)
                file.outlines.append(Outline(label, area, name, continues=has_area))
                has_area = True
                area_properties.append(feature.properties)
            elif kind == "LineString":
                lines.append(Stroke(label, vertices(coordinates), name))
                if len(coordinates) > 2:
                    area_properties.append(feature.properties)
            else:
                file.add_points(label, vertices([coordinates]))
    add_lines(file, lines)
    if not any(labels):
        file.told_apart_by = differing_property(area_properties)
    return file


def _name_of(properties: Properties) -> str | None:
    name = properties.get("name")
    return clean_name(name) if isinstance(name, str | int) else None


def _features(items: Any, file: AnnotationFile) -> Iterator[_Feature]:
    """Yield each feature that has a geometry, and then its children."""
    for item in items:
        if "features" in item:
            yield from _features(item["features"], file)
            continue
        if "type" not in item and ("elements" in item or "elements" in item.get("annotation", ())):
            raise UnclearOutlineError(
                "the outlines are in the Digital Slide Archive's own JSON, which wsikit cannot "
                "read. Download them as GeoJSON."
            )
        beside = {key: value for key, value in item.items() if key not in _STRUCTURE}
        properties = plain_keys(beside | (item.get("properties") or {}))
        # A TMA's grid keeps a place, even off the slide, for a missing core.
        if str(properties.get("ismissing")).lower() == "true":
            file.left_out[ShapeKind.MISSING_CORE] += 1
            continue
        # The root of QuPath's hierarchy has an empty geometry.
        geometry = item.get("geometry", item)
        if geometry:
            # QuPath 0.2 gives the type in `id`.
            kind = properties.get("objecttype") or properties.get("type") or item.get("id")
            nucleus = item.get("nucleusGeometry")
            yield _Feature(geometry, properties, _NOT_ANNOTATIONS.get(str(kind)), nucleus)
        elif any(classes_of([properties])) and properties.get("objecttype") != "root":
            file.left_out[ShapeKind.FLAT] += 1
        children = properties.get("childobjects") or properties.get("children") or ()
        yield from _features(children, file)


def _leave_out(features: list[_Feature], file: AnnotationFile) -> None:
    """Count the objects that are no annotations. A large one with a class is a doubt."""
    for feature in features:
        assert feature.kind is not None
        file.left_out[feature.kind] += 1
    large = [feature for feature in features if feature.kind != ShapeKind.CELL]
    labels = qupath_classes([feature.properties for feature in large])
    for feature, label in zip(large, labels, strict=True):
        for kind, coordinates in _parts(feature.geometry):
            if label and feature.kind and kind == "Polygon":
                file.add_doubt(feature.kind, label, _area(coordinates, feature.properties))


def _parts(geometry: Any) -> Iterator[tuple[str, Any]]:
    """Yield the type and the coordinates of each point, line and polygon."""
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _parts(part)
        return
    single = kind.removeprefix("Multi")
    if single not in ("Point", "LineString", "Polygon"):
        raise ValueError(f"'{kind}' is not a kind of geometry")
    parts = [geometry["coordinates"]] if kind == single else geometry["coordinates"]
    for coordinates in filter(None, parts):
        yield single, coordinates


def _area(rings: Any, properties: Properties) -> shapely.Geometry:
    """Return a polygon's area. The Digital Slide Archive writes an ellipse as the box round it."""
    is_round = properties.get("type") in ("circle", "ellipse")
    if not is_round or len(rings[0]) != _BOX_VERTICES:
        return polygon(rings[0], rings[1:])
    corners = vertices(rings[0])
    sides = np.column_stack([corners[1] - corners[0], corners[3] - corners[0]])
    in_unit_square = shapely.Point(0.5, 0.5).buffer(0.5, quad_segs=32)
    return affinity.affine_transform(in_unit_square, [*sides.ravel(), *corners[0]])
