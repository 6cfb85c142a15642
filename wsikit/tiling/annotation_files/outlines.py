"""What every format's parser returns, and the pieces that they build it from."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely

MAX_COORDINATE = 1e12
# Control characters, and the halves of surrogate pairs that JSON can spell. No class may hold them.
_UNWRITABLE = re.compile(r"(?!\s)[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Outline(NamedTuple):
    label: str | None
    shape: shapely.Geometry


@dataclass
class AnnotationFile:
    """Outlines with their holes cut, in the file's own frame. Points and lines are left out."""

    outlines: list[Outline] = field(default_factory=list)
    ignored: list[shapely.Geometry] = field(default_factory=list)
    reviewed: list[shapely.Geometry] = field(default_factory=list)
    """Where the annotator looked, if the file says so."""
    is_one_unnamed_layer: bool = False
    from_bounds: bool = False
    """Coordinates count from the scanned bounds' corner, not from level 0's."""
    in_nanometres: bool = False
    """Coordinates count in nm from the centre of the glass slide."""
    mpp: float | None = None


def vertices(points: Any) -> np.ndarray:
    """(N, 2), with any third coordinate dropped."""
    array = np.array(points, float)
    if not (abs(array) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number, or is far too large")
    return array[:, [0, 1]] if len(array) else np.empty((0, 2))


def polygon(shell: Any, holes: Any = ()) -> shapely.Geometry:
    """A valid area. Where a line crosses itself, all that it encloses counts."""
    rings = [vertices(ring) for ring in (shell, *holes)]
    if len(rings[0]) < 3:
        return shapely.Polygon()
    shape = shapely.Polygon(rings[0], [it for it in rings[1:] if len(it) > 2])
    if shape.is_valid:
        return shape
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def cut_holes(outlines: list[Outline], holes: list[shapely.Geometry]) -> list[Outline]:
    """An outline drawn wholly inside a hole is an island, and stays."""
    tree = shapely.STRtree(holes)
    cut = []
    for label, shape in outlines:
        near = [hole for hole in tree.geometries[tree.query(shape)] if not hole.covers(shape)]
        cut.append(Outline(label, shape - shapely.union_all(near) if near else shape))
    return cut


def xml_points(elements: Iterable[Element]) -> np.ndarray:
    return vertices([(decimal(it.attrib["X"]), decimal(it.attrib["Y"])) for it in elements])


def decimal(text: str) -> float:
    return float(text.replace(",", "."))


def clean_name(value: object) -> str | None:
    text = "" if value is None else _UNWRITABLE.sub("", str(value))
    return " ".join(unicodedata.normalize("NFC", text).split()) or None
