"""What every format's parser returns, and the pieces that they build it from."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely

MAX_COORDINATE = 1e12
# Control characters, and the halves of surrogate pairs that JSON can spell. No class may hold them.
_UNWRITABLE = re.compile(r"(?!\s)[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class UnclearOutlineError(ValueError):
    """An outline or its class cannot be told. The message has the cause and the mend."""


class ShapeKind(StrEnum):
    """What a file may hold that labels no tile, by the name that users are told."""

    POINT = "point"
    OPEN_LINE = "open line"
    RULER = "straight line"
    FLAT = "empty outline"
    CELL = "cell"
    DETECTION = "detection"
    CORE = "TMA core"
    MISSING_CORE = "missing TMA core"
    STRAY_HOLE = "stray negative region"


class Doubt(NamedTuple):
    """Shapes that were left out, and that may have been meant to give their place a class."""

    kind: ShapeKind
    label: str | None
    shape: shapely.Geometry


class Outline(NamedTuple):
    """An area that was drawn, with its class and its own name if it has them."""

    label: str | None
    shape: shapely.Geometry
    name: str | None = None
    continues: bool = False
    """Whether it is a further piece of the outline before it."""


@dataclass
class AnnotationFile:
    """Outlines with their holes cut, in the file's own frame, and what was left out."""

    outlines: list[Outline] = field(default_factory=list)
    left_out: Counter[ShapeKind] = field(default_factory=Counter)
    doubts: list[Doubt] = field(default_factory=list)
    told_apart_by: str | None = None
    """What differs between outlines that have no class, such as their colour."""
    overruled_texts: list[str] = field(default_factory=list)
    """The words that were written on outlines which take their layer's class instead."""
    is_one_unnamed_layer: bool = False
    from_bounds: bool = False
    """Coordinates count from the scanned bounds' corner, not from level 0's."""
    in_nanometres: bool = False
    """Coordinates count in nm from the centre of the glass slide."""
    mpp: float | None = None

    def add_doubt(self, kind: ShapeKind, label: str | None, shape: shapely.Geometry) -> None:
        self.doubts.append(Doubt(kind, label, shape))

    def add_points(self, label: str | None, points: np.ndarray) -> None:
        """Count points (N, 2) as left out. One that has a class is a doubt."""
        self.left_out[ShapeKind.POINT] += len(points)
        if label is not None and len(points):
            self.add_doubt(ShapeKind.POINT, label, shapely.MultiPoint(points))


def vertices(points: Any) -> np.ndarray:
    """Return points as float (N, 2), with any third coordinate dropped."""
    array = np.array(points, float)
    if not (abs(array) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number, or is far too large")
    return array[:, [0, 1]] if len(array) else np.empty((0, 2))


def polygon(shell: Any, holes: Any = ()) -> shapely.Geometry:
    """Return a valid area. Where a line crosses itself, all that it encloses counts."""
    outer = vertices(shell)
    inners = [vertices(hole) for hole in holes]
    if len(outer) < 3:
        return shapely.Polygon()
    shape = shapely.Polygon(outer, [ring for ring in inners if len(ring) > 2])
    if shape.is_valid:
        return shape
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def cut_holes(outlines: list[Outline], holes: list[shapely.Geometry]) -> list[Outline]:
    """Return the outlines less the holes. One that is wholly in a hole is an island, and stays."""
    tree = shapely.STRtree(holes)
    cut = []
    for outline in outlines:
        shape = outline.shape
        near = [hole for hole in tree.geometries[tree.query(shape)] if not hole.covers(shape)]
        cut.append(outline._replace(shape=shape - shapely.union_all(near)) if near else outline)
    return cut


def xml_points(elements: Iterable[Element]) -> np.ndarray:
    """Return the (N, 2) points of elements that have the attributes X and Y."""
    points = [(decimal(point.attrib["X"]), decimal(point.attrib["Y"])) for point in elements]
    return vertices(points)


def decimal(text: str) -> float:
    """Read a number that has a decimal point or a decimal comma."""
    return float(text.replace(",", "."))


def clean_name(value: object) -> str | None:
    """Return a value as a class name with single spaces, or None if nothing is left of it."""
    text = "" if value is None else _UNWRITABLE.sub("", str(value))
    return " ".join(unicodedata.normalize("NFC", text).split()) or None
