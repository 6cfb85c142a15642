"""The layered XML of Aperio's ImageScope, and HALO's, which differs only in its words."""

import re
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import affinity

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    ShapeKind,
    UnclearOutlineError,
    clean_name,
    cut_holes,
    decimal,
    xml_points,
)
from wsikit.tiling.annotation_files.pen import Stroke, join_strokes

# ImageScope numbers the types of region, and HALO names them.
_RECTANGLES = ("1", "rectangle")
_ELLIPSES = ("2", "ellipse")
_ARROWS_AND_RULERS = ("3", "4", "ruler", "arrow")
_POINTS = ("5", "pin")
_DEFAULT_LAYER_NAME = re.compile(r"Layer \d+")


def parse_layers(root: Element) -> AnnotationFile:
    """Return the outlines of every layer, each under its own class or its layer's name."""
    file = AnnotationFile(mpp=decimal(root.get("MicronsPerPixel") or "0") or None)
    layers = root.findall("Annotation")
    file.overruled_texts = _overruled_texts(layers)
    for number, layer in enumerate(layers, start=1):
        outlines = _outlines(layer, file)
        file.is_one_unnamed_layer = len(layers) == 1 and not any(area.label for area in outlines)
        # Layers are how ImageScope keeps classes apart, named or not.
        name = clean_name(layer.get("Name")) or clean_name(f"Layer {layer.get('Id', number)}")
        file.outlines += [area._replace(label=area.label or name) for area in outlines]
    return file


def _overruled_texts(layers: list[Element]) -> list[str]:
    """Return the words on the outlines of named layers, and refuse those that name another."""
    names = [_class_of(layer) for layer in layers]
    classes = {name.casefold() for name in names if name}
    overruled = []
    for layer, name in zip(layers, names, strict=True):
        for region in layer.findall("Regions/Region"):
            text = clean_name(region.get("Text")) or ""
            is_outline = _kind_of(region) not in _ARROWS_AND_RULERS + _POINTS
            if not name or not is_outline or _is_negative(region):
                continue
            if text.casefold() in classes - {name.casefold()}:
                raise UnclearOutlineError(
                    f"an outline in the layer '{name}' has the text '{text}', and either could be "
                    "its class. Move it to the other layer, or remove its text."
                )
            if any(map(str.isalpha, text)) and name.casefold() not in text.casefold():
                overruled.append(text)
    return overruled


def _class_of(layer: Element) -> str | None:
    """Return the class that a layer gives to all of its regions, if any."""
    name = clean_name(layer.get("Name"))
    if name is None or _DEFAULT_LAYER_NAME.fullmatch(name):
        return _attribute(layer)
    return name


def _kind_of(region: Element) -> str:
    return region.get("Type", "").strip().lower()


def _is_negative(region: Element) -> bool:
    return region.get("NegativeROA", "").strip().lower() in ("1", "true")


def _outlines(layer: Element, file: AnnotationFile) -> list[Outline]:
    """Return a layer's outlines with their holes cut, and tell `file` what is left out."""
    name = _class_of(layer)
    drawn = []
    negative = []
    for region in layer.findall("Regions/Region"):
        kind = _kind_of(region)
        if kind in _ARROWS_AND_RULERS:
            file.left_out[ShapeKind.RULER] += 1
            continue
        label = name or clean_name(region.get("Text")) or _attribute(region)
        points = xml_points(vertex for vertex in region.iter() if vertex.tag in ("Vertex", "V"))
        if kind in _POINTS:
            file.add_points(label, points)
        elif len(points) < 2:
            file.left_out[ShapeKind.FLAT] += 1
        elif _is_negative(region):
            negative.append(Stroke(None, _path(kind, points)))
        else:
            drawn.append(Stroke(label, _path(kind, points), clean_name(region.get("Text"))))
    outlines = join_strokes(drawn)
    holes = [hole.shape for hole in join_strokes(negative)]
    tree = shapely.STRtree([area.shape for area in outlines])
    for hole in holes:
        if not len(tree.query(hole, "intersects")):
            file.left_out[ShapeKind.STRAY_HOLE] += 1
            file.add_doubt(ShapeKind.STRAY_HOLE, None, hole)
    return cut_holes(outlines, holes)


def _attribute(owner: Element) -> str | None:
    """Return the class that the attributes of a layer or a region give it, if any."""
    for attribute in owner.iterfind("Attributes/Attribute"):
        value = clean_name(attribute.get("Value"))
        if value:
            return value
        name = clean_name(attribute.get("Name"))
        if name and name != "Description" and not name.isdigit():
            return name
    return None


def _path(kind: str, points: np.ndarray) -> np.ndarray:
    """Return the (N, 2) line of a region. That of a ready-made shape ends where it starts."""
    if len(points) == 2 and kind in _ELLIPSES:
        circle = shapely.Point(points.mean(0)).buffer(0.5, quad_segs=32)
        return shapely.get_coordinates(affinity.scale(circle, *np.ptp(points, axis=0)))
    if len(points) == 2 and kind in _RECTANGLES:
        return shapely.get_coordinates(shapely.box(*points.ravel()))
    # Real files also give freehand lines the rectangle's type.
    return points[[0, 1, 2, 3, 0]] if len(points) == 4 and kind in _RECTANGLES else points
