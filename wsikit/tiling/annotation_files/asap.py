"""ASAP's XML, as in the CAMELYON challenges."""

import re
from xml.etree.ElementTree import Element

import shapely

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    ShapeKind,
    clean_name,
    cut_holes,
    polygon,
    xml_points,
)

_CAMELYON16_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion"}
_DEFAULT_NAME = re.compile(r"(Annotation ?|_)?\d*")


def parse_asap(root: Element) -> AnnotationFile:
    """Return the outlines, each under its group's name, with the exclusions cut out of them."""
    annotations = root.findall("Annotations/Annotation")
    groups = [clean_name(annotation.get("PartOfGroup")) for annotation in annotations]
    renamed = _CAMELYON16_GROUPS if set(groups) <= {*_CAMELYON16_GROUPS, "None"} else {}
    file = AnnotationFile()
    outlines = []
    holes = []
    colours = set()
    names = set()
    for annotation, group in zip(annotations, groups, strict=True):
        kind = annotation.get("Type", "").strip().lower()
        points = xml_points(sorted(annotation.iter("Coordinate"), key=_order))
        label = None if group in (None, "None") else renamed.get(str(group), group)
        if kind in ("dot", "pointset"):
            file.add_points(label, points)
            continue
        if kind == "measurement":
            file.left_out[ShapeKind.RULER] += 1
            continue
        is_two_corners = kind == "rectangle" and len(points) == 2
        shape = shapely.box(*points.ravel()) if is_two_corners else polygon(points)
        if str(label).lower() == "exclusion":
            holes.append(shape)
        else:
            outlines.append(Outline(label, shape, clean_name(annotation.get("Name"))))
            colours.add(annotation.get("Color", "").lower())
            names.add(_DEFAULT_NAME.sub("", annotation.get("Name", "")).strip().casefold())
    file.outlines = cut_holes(outlines, holes)
    if len(names - {""}) > 1:
        file.told_apart_by = "name"
    elif len(colours) > 1:
        file.told_apart_by = "colour"
    return file


def _order(coordinate: Element) -> float:
    return float(coordinate.get("Order", 0))
