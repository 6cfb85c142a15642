"""ASAP's XML, as in the CAMELYON challenges."""

from xml.etree.ElementTree import Element

from wsikit.tiling.annotation_files.outlines import (
    AnnotationFile,
    Outline,
    clean_name,
    cut_holes,
    polygon,
    xml_points,
)

_CAMELYON16_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Exclusion"}
_MARKS = ("dot", "pointset", "measurement")


def parse_asap(root: Element) -> AnnotationFile:
    annotations = root.findall("Annotations/Annotation")
    groups = [clean_name(annotation.get("PartOfGroup")) for annotation in annotations]
    renamed = _CAMELYON16_GROUPS if set(groups) <= {*_CAMELYON16_GROUPS, "None"} else {}
    outlines, holes = [], []
    for annotation, group in zip(annotations, groups, strict=True):
        if annotation.get("Type", "").lower() in _MARKS:
            continue
        corners = sorted(annotation.iter("Coordinate"), key=lambda it: float(it.get("Order", 0)))
        shape = polygon(xml_points(corners))
        label = None if group in (None, "None") else renamed.get(str(group), group)
        if str(label).lower() == "exclusion":
            holes.append(shape)
        else:
            outlines.append(Outline(label, shape))
    return AnnotationFile(cut_holes(outlines, holes))
