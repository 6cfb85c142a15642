"""What every format's parser returns, and the pieces that they build it from."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely

_MAX_COORDINATE = 1e12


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
    mpp: float | None = None


def vertices(points: Any) -> np.ndarray:
    """(N, 2), with any third coordinate dropped."""
    array = np.array(points, float)
    if not (abs(array) < _MAX_COORDINATE).all():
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
    # JSON can spell half of a surrogate pair, which no file name or table can hold.
    text = "" if value is None else str(value).replace("\0", "").encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFC", text).split()) or None
