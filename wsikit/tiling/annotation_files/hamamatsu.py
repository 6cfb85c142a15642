"""The NDPA files of Hamamatsu's NDP.view, which count in nm from the centre of the glass slide."""

from xml.etree.ElementTree import Element

import shapely

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    ShapeKind,
    clean_name,
    decimal,
    polygon,
    vertices,
)
from wsikit.tiling.annotation_files.pen import Stroke, add_lines


def parse_ndpa(root: Element) -> AnnotationFile:
    """Return the outlines, each under the title of the view that it was drawn in."""
    file = AnnotationFile(in_nanometres=True)
    lines = []
    colours = set()
    for view in root.iter("ndpviewstate"):
        if view.findtext("coordformat", "nanometers").strip() != "nanometers":
            raise ValueError("its coordinates are not in nanometers")
        label = clean_name(view.findtext("title"))
        for drawn in view.iterfind("annotation"):
            kind = drawn.get("type", "").strip().lower()
            points = vertices([_pair(point) for point in drawn.iter("point")])
            if kind == "circle":
                file.outlines.append(Outline(label, _circle(drawn), label))
            elif kind == "pin":
                file.add_points(label, vertices([_pair(drawn)]))
            elif not len(points):
                file.left_out[ShapeKind.RULER] += 1
            elif kind == "freehand" and drawn.findtext("closed", "").strip() != "0":
                file.outlines.append(Outline(label, polygon(points), label))
            else:
                lines.append(Stroke(label, points, label))
            if kind == "circle" or len(points) > 2:
                colours.add(drawn.get("color", "").lower())
    add_lines(file, lines)
    if len(colours) > 1:
        file.told_apart_by = "colour"
    return file


def _circle(drawn: Element) -> shapely.Geometry:
    # As vertices, both are checked to be numbers of a sane size.
    centre, radii = vertices([_pair(drawn), _pair(drawn, "radius", "radius")])
    return shapely.Point(centre).buffer(radii[0], quad_segs=64)


def _pair(element: Element, x: str = "x", y: str = "y") -> tuple[float, float]:
    return decimal(element.findtext(x, "")), decimal(element.findtext(y, ""))
