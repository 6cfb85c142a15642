"""The NDPA files of Hamamatsu's NDP.view, which count in nm from the centre of the glass slide."""

from xml.etree.ElementTree import Element

import shapely

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Kind,
    Outline,
    clean_name,
    decimal,
    polygon,
    vertices,
)
from wsikit.tiling.annotation_files.pen import Stroke, add_lines


def parse_ndpa(root: Element) -> AnnotationFile:
    file = AnnotationFile(in_nanometres=True)
    lines, colours = [], set()
    for view in root.iter("ndpviewstate"):
        if view.findtext("coordformat", "nanometers").strip() != "nanometers":
            raise ValueError("its coordinates are not in nanometers")
        label = clean_name(view.findtext("title"))
        for drawn in view.iterfind("annotation"):
            kind = drawn.get("type", "").strip().lower()
            points = vertices(list(map(_pair, drawn.iter("point"))))
            if kind == "circle":
                centre, (radius, _) = vertices([_pair(drawn), _pair(drawn, "radius", "radius")])
                circle = shapely.Point(centre).buffer(radius, quad_segs=64)
                file.outlines.append(Outline(label, circle))
            elif kind == "pin":
                file.add_points(label, vertices([_pair(drawn)]))
            elif not len(points):
                file.left_out[Kind.RULER] += 1
            elif kind == "freehand" and drawn.findtext("closed", "").strip() != "0":
                file.outlines.append(Outline(label, polygon(points)))
            else:
                lines.append(Stroke(label, points))
            if kind == "circle" or len(points) > 2:
                colours.add(drawn.get("color", "").lower())
    add_lines(file, lines)
    if len(colours) > 1:
        file.told_apart_by = "colour"
    return file


def _pair(element: Element, x: str = "x", y: str = "y") -> tuple[float, float]:
    return decimal(element.findtext(x, "")), decimal(element.findtext(y, ""))
