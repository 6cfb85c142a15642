"""Marking a result's map by hand, in any viewer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from wsikit.errors import WsikitError
from wsikit.interface.messages import template_of
from wsikit.results.maps.raster import Placed
from wsikit.results.marks.history import last_step, next_step
from wsikit.results.marks.shapes import outline_correction, stroke_correction
from wsikit.results.store import Result
from wsikit.viewing.maps import ClassMap
from wsikit.viewing.scene import Scene

_EDITED_COLOUR = 255, 255, 255

Edit = Callable[[Result], object]
"""A change to a result's corrections."""


@dataclass(frozen=True, eq=False)
class Drawing:
    """An edit that gives tissue a class, or excludes it. With neither, it erases marks."""

    points_level0: np.ndarray
    radius_level0: float | None
    """The brush's. Without one, the points are an outline."""
    label: str | None = None
    excludes: bool = False

    def __call__(self, result: Result) -> None:
        points = self.points_level0
        if self.radius_level0 is None:
            drawn = outline_correction(result, points, self.label, self.excludes)
        else:
            drawn = stroke_correction(result, points, self.radius_level0, self.label, self.excludes)
        result.history.add([drawn])


class EditSteps(NamedTuple):
    can_undo: bool
    can_redo: bool


def undo_edit(result: Result) -> None:
    result.history.undo()


def redo_edit(result: Result) -> None:
    result.history.redo()


def edit_steps(result: Result) -> EditSteps:
    """Return whether a result has a mark to undo, and one to redo."""
    review = result.history.read()
    return EditSteps(bool(last_step(review)), bool(next_step(review)))


def edited_scene(scene: Scene, edits: Sequence[Edit], refuse: Callable[[str], None]) -> Scene:
    """Store edits in turn, and return a scene whose result follows them.

    `scene` stays as it was, so it can be drawn meanwhile. `refuse` is told why an edit could not
    be made, and the rest still are. The result's picture and tables wait for `publish_marks`.
    """
    assert scene.result is not None
    result = copy.copy(scene.result)
    for edit in edits:
        try:
            edit(result)
        except WsikitError as error:
            refuse(template_of(error))
    result.follow_marks()
    return replace(scene, result=result)


def edited_area(result: Result) -> ClassMap | None:
    """Return where a result's marks lie, as a map of one class, if it has any."""
    if not result.header.is_edited or not result.kind.has_classes:
        return None
    edited = result.map.edited
    assert edited is not None
    return ClassMap(Placed(edited.astype(np.int8) - 1, result.map.box), {"edited": _EDITED_COLOUR})
