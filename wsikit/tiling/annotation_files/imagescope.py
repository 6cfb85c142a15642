"""The layered XML of Aperio's ImageScope, and HALO's, which differs only in its words."""

from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import affinity

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    clean_name,
    cut_holes,
    decimal,
    xml_points,
)
from wsikit.tiling.annotation_files.pen import Stroke, join_strokes

_RECTANGLES, _ELLIPSES = ("1", "rectangle"), ("2", "ellipse")
_MARKS = ("3", "4", "5", "ruler", "pin")


def parse_layers(root: Element) -> AnnotationFile:
    file = AnnotationFile(mpp=decimal(root.get("MicronsPerPixel") or "0") or None)
    layers = root.findall("Annotation")
    for number, layer in enumerate(layers, start=1):
        name = clean_name(layer.get("Name")) or _attribute(layer)
        drawn, holes = [], []
        for region in layer.findall("Regions/Region"):
            if region.get("NegativeROA", "").strip().lower() in ("1", "true"):
                holes.append(Stroke(None, _path(region)))
            else:
                own = clean_name(region.get("Text")) or _attribute(region)
                drawn.append(Stroke(name or own, _path(region)))
        outlines = cut_holes(join_strokes(drawn), [shape for _, shape in join_strokes(holes)])
        file.is_one_unnamed_layer = len(layers) == 1 and not any(label for label, _ in outlines)
        # Layers are how ImageScope keeps classes apart, named or not.
        numbered = clean_name(f"Layer {layer.get('Id', number)}")
        file.outlines += [Outline(label or numbered, shape) for label, shape in outlines]
    return file


def _attribute(owner: Element) -> str | None:
    for attribute in owner.iterfind("Attributes/Attribute"):
        name = clean_name(attribute.get("Name"))
        is_heading = name is None or name == "Description" or name.isdigit()
        if label := clean_name(attribute.get("Value")) or (None if is_heading else name):
            return label
    return None


def _path(region: Element) -> np.ndarray:
    """The (N, 2) line of a region. That of a ready-made shape ends where it starts."""
    kind = region.get("Type", "").strip().lower()
    if kind in _MARKS:
        return np.empty((0, 2))
    points = xml_points(it for it in region.iter() if it.tag in ("Vertex", "V"))
    if len(points) == 2 and kind in _ELLIPSES:
        circle = shapely.Point(points.mean(0)).buffer(0.5, quad_segs=32)
        return shapely.get_coordinates(affinity.scale(circle, *np.ptp(points, axis=0)))
    if len(points) == 2 and kind in _RECTANGLES:
        return shapely.get_coordinates(shapely.box(*points.ravel()))
    # Real files also give freehand lines the rectangle's type.
    return points[[0, 1, 2, 3, 0]] if len(points) == 4 and kind in _RECTANGLES else points
