"""The NDPA files of Hamamatsu's NDP.view, which count in nm from the centre of the glass slide."""

from xml.etree.ElementTree import Element

import shapely

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    clean_name,
    decimal,
    polygon,
    vertices,
)


def parse_ndpa(root: Element) -> AnnotationFile:
    outlines = []
    for view in root.iter("ndpviewstate"):
        if view.findtext("coordformat", "nanometers").strip() != "nanometers":
            raise ValueError("its coordinates are not in nanometers")
        label = clean_name(view.findtext("title"))
        for drawn in view.iterfind("annotation"):
            if drawn.get("type") == "circle":
                centre, (radius, _) = vertices([_pair(drawn), _pair(drawn, "radius", "radius")])
                outlines.append(Outline(label, shapely.Point(centre).buffer(radius, quad_segs=64)))
            elif drawn.get("type") == "freehand" and drawn.findtext("closed", "").strip() != "0":
                outlines.append(Outline(label, polygon(list(map(_pair, drawn.iter("point"))))))
    return AnnotationFile(outlines, in_nanometres=True)


def _pair(element: Element, x: str = "x", y: str = "y") -> tuple[float, float]:
    return decimal(element.findtext(x, "")), decimal(element.findtext(y, ""))
