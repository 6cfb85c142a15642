"""The shapes in a file of outlines that label no tile: how they are counted, and refused."""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely

from wsikit.errors import WsikitError
from wsikit.tiling.annotation_files.outlines import Doubt, ShapeKind

# Of its squared extent. A half circle encloses 0.31, and a line that only wavers far less.
_LEAST_ENCIRCLED_SHARE = 0.1
_MENDS = {
    ShapeKind.POINT: "Outline what it marks, or delete it.",
    ShapeKind.OPEN_LINE: "Close it, or delete it.",
    ShapeKind.DETECTION: "Export the detections or the annotations, and not both.",
    ShapeKind.CORE: "Export the cores or the annotations, and not both.",
    ShapeKind.STRAY_HOLE: "Move it to the layer of the outline that it cuts, or delete it.",
}


def notes_on(
    path: Path, left_out: Counter[ShapeKind], classless: Counter[str | None]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the notes on shapes that are no outlines, and those on outlines with no class."""
    shapes = [_counted(number, kind) for kind, number in left_out.items() if number]
    outlines = []
    for label, number in classless.items():
        reason = "with no class" if label is None else f"of the starred class '{label}'"
        outlines.append(f"{_counted(number, 'outline')} {reason}")
    notes = (f"Left out of {path.name}: {', '.join(shapes)}.",) if shapes else ()
    if not outlines:
        return notes, ()
    return notes, (f"No tile is labelled by {' or '.join(outlines)} in {path.name}.",)


def notes_on_texts(path: Path, overruled: list[str]) -> tuple[str, ...]:
    """Return the note on outlines that take their layer's class, whatever their text says.

    The texts are not quoted, since they may be remarks about a patient.
    """
    if not overruled:
        return ()
    return (
        f"In {path.name}, the class is the layer's name and not the text that is written on "
        f"{_counted(len(overruled), 'outline')}.",
    )


def merged_doubts(
    doubts: list[Doubt], place: Callable[[np.ndarray], np.ndarray]
) -> tuple[Doubt, ...]:
    """Place the doubts on the slide, and join those of one kind, class and dimension."""
    alike = defaultdict(list)
    for kind, label, shape in doubts:
        if not shape.is_empty:
            alike[kind, label, shape.area > 0].append(shapely.transform(shape, place))
    return tuple(
        Doubt(kind, label, shapely.union_all(shapes)) for (kind, label, _), shapes in alike.items()
    )


def encircles(area: shapely.Geometry, boxes: np.ndarray) -> bool:
    """Return whether the open lines that enclose `area` curl round the centre of any box."""
    parts = shapely.get_parts(area)
    corners = shapely.bounds(parts)
    squared_extents = ((corners[:, 2:] - corners[:, :2]) ** 2).sum(axis=1)
    curled = parts[shapely.area(parts) >= _LEAST_ENCIRCLED_SHARE * squared_extents]
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    return bool(shapely.intersects_xy(shapely.union_all(curled), *centres.T).any())


def refusal(path: Path, doubt: Doubt, box: np.ndarray, outcome: str) -> WsikitError:
    """Return the error for a doubt, at a tile's `box` whose tissue has this `outcome`."""
    x, y = box[:2] + box[2:] / 2
    of_class = f" of the class '{doubt.label}'" if doubt.label else ""
    return WsikitError(
        f"In {path}, the {doubt.kind}{of_class} near ({x:.0f}, {y:.0f}) counts as no outline, so "
        f"the tissue there {outcome}. {_MENDS[doubt.kind]}"
    )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
