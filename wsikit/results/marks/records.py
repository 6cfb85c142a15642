"""What a file of corrections holds, and which correction has the last word on a tile."""

import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import shapely
from pydantic import AfterValidator, AwareDatetime, ConfigDict, Field, model_validator

from wsikit.errors import UsageError, WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.documents import Strict, read_json, refuse_newer
from wsikit.models.card import ClassName
from wsikit.results.header import Source
from wsikit.slides.geometry import Box
from wsikit.tiling.annotation_files.outlines import MAX_COORDINATE
from wsikit.tiling.annotations import box_polygons

FORMAT_VERSION = 3
"""2 added strokes, erasing, undoing and colours, and 3 exact shapes and excluding. All are read."""
MAX_BYTES = 128 * 2**20

_Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]
_Points = list[tuple[_Coordinate, _Coordinate]]


def _is_tile(box: Box) -> Box:
    if min(box.width, box.height) <= 0:
        raise ValueError("a tile needs a width and a height above 0")
    if max(map(abs, box)) > MAX_COORDINATE:
        raise ValueError("no slide has a tile so large or so far out")
    return box


def _is_finite(source: Source) -> Source:
    """Refuse NaN, which would be saved again as null, so that the file could not be read."""
    if not np.isfinite([*source.bounds, *source.region, *(source.mpp or ())]).all():
        raise ValueError("its bounds, region and mpp must be finite numbers")
    return source


def now() -> datetime:
    return datetime.now(UTC)


class Correction(Strict):
    """One decision: this tissue is of this class. Those of one `time` are undone together."""

    label: ClassName | None  # None erases, or excludes
    tiles: list[Annotated[Box, AfterValidator(_is_tile)]]  # a small shape may fill none
    time: AwareDatetime = Field(default_factory=now)
    predicted: str | None = None  # what the model said of a single tile
    outline: _Points | None = None  # as drawn, in level-0 pixels
    holes: list[_Points] | None = None
    stroke: Annotated[_Points, Field(min_length=1)] | None = None  # the path of a brush
    radius: Annotated[float, Field(ge=0, lt=MAX_COORDINATE)] | None = None
    undone: bool = False
    changed: AwareDatetime | None = None  # when it was last undone, redone or renamed
    exact: bool = False  # whether the map takes the stroke or outline itself, and not `tiles`
    excludes: bool = False

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        has_shape = bool(self.stroke or self.outline)
        if not has_shape and (self.exact or not self.tiles):
            raise ValueError("a correction needs tiles, a stroke or an outline")
        if self.excludes and self.label is not None:
            raise ValueError("a correction cannot both exclude tissue and give it a class")
        return self

    @property
    def key(self) -> tuple[object, ...]:
        """What identifies it in every copy, whatever has been done to it since."""
        first_tile = self.tiles[0] if self.tiles else None
        return self.time, first_tile, len(self.tiles), tuple(self.outline or ())

    @property
    def last_touched(self) -> datetime:
        return self.changed or self.time


class Review(Strict):
    """The corrections of one slide, oldest first."""

    model_config = ConfigDict(frozen=False)

    source: Annotated[Source, AfterValidator(_is_finite)]
    corrections: list[Correction] = Field(default_factory=list)
    colours: dict[ClassName, Annotated[str, Field(pattern="^[0-9A-F]{6}$")]] = Field(
        default_factory=dict
    )

    @property
    def standing(self) -> list[Correction]:
        """The corrections that have not been undone."""
        return [correction for correction in self.corrections if not correction.undone]


class _File(Strict):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    # More than one if the slide was scanned again: the old scan's corrections are kept apart.
    reviews: list[Review]


def read_reviews(path: Path) -> list[Review]:
    """Return what a file of corrections holds, which is nothing if it does not exist."""
    if not path.exists():
        return []
    try:
        stored = read_json(path, MAX_BYTES)
        refuse_newer(path, stored, FORMAT_VERSION)
        return _File.checked(stored, path).reviews
    except WsikitError as error:
        fault = str(error).removesuffix(".")
        raise WsikitError(f"{fault}. It is left as it is; move it away to start again.") from None


def write_reviews(path: Path, reviews: Sequence[Review]) -> None:
    """Replace a file of corrections whole. It is on disk on return."""
    content = _File.model_construct(reviews=reviews).model_dump_json().encode()
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} would pass {MAX_BYTES >> 20} MiB, so nothing was saved.")
    with replacing(path) as draft, draft.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def merge_reviews(reviews: Sequence[Review]) -> Review:
    """Return one slide's corrections from several files, each once and as it was last changed."""
    latest: dict[object, Correction] = {}
    colours = {}
    patient = None
    for review in reviews:
        for correction in review.corrections:
            known = latest.setdefault(correction.key, correction)
            if correction.last_touched > known.last_touched:
                latest[correction.key] = correction
        colours.update(review.colours)
        # A rerun from a folder knows no patient, and folds must still keep this one together.
        patient = review.source.patient or patient
    return Review.model_construct(
        source=reviews[-1].source.model_copy(update={"patient": patient}),
        corrections=_oldest_first(latest.values()),
        colours=colours,
    )


def settled_tiles(corrections: Sequence[Correction]) -> dict[Box, Correction]:
    """Return each corrected tile with the correction that has the last word on it.

    A tile also gives way to a later one of another class that covers most of it, since a rerun
    or an overlap can lay different tiles over the same tissue.
    """
    standing = _oldest_first(correction for correction in corrections if not correction.undone)
    last = {box: correction for correction in standing for box in correction.tiles}
    boxes = list(last)
    polygons = box_polygons(np.reshape(boxes, (-1, 4)))
    labels = np.array([(correction.label or "").casefold() for correction in last.values()])
    times = np.array([correction.time.timestamp() for correction in last.values()])
    old, new = shapely.STRtree(polygons).query(polygons)
    clashes = (labels[old] != labels[new]) & (times[old] < times[new])
    old = old[clashes]
    new = new[clashes]
    shared = shapely.area(shapely.intersection(polygons[old], polygons[new]))
    # Smaller tiles may cover it between them.
    are_covered = np.bincount(old, shared, len(boxes)) > shapely.area(polygons) / 2
    return {
        box: last[box]
        for box, is_covered in zip(boxes, are_covered, strict=True)
        if not is_covered and last[box].label
    }


def _oldest_first(corrections: Iterable[Correction]) -> list[Correction]:
    return sorted(corrections, key=lambda correction: correction.time)
