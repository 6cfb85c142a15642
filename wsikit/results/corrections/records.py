"""What a file of corrections holds, and which correction has the last word on a tile."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import numpy as np
import shapely
from pydantic import AfterValidator, AwareDatetime, ConfigDict, Field

from wsikit.errors import UsageError, WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.documents import Strict, read_json, refuse_newer
from wsikit.models.card import ClassName
from wsikit.results.header import Source
from wsikit.slides.geometry import Box
from wsikit.tiling.annotation_files.outlines import MAX_COORDINATE
from wsikit.tiling.annotations import box_polygons

FORMAT_VERSION = 2
"""2 adds brush strokes, erasing, undoing and colours. A file that uses none of them stays at 1."""
MAX_BYTES = 128 * 2**20

_Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]
_Points = list[tuple[_Coordinate, _Coordinate]]
_NEW_KEYS = {"holes", "stroke", "radius", "undone", "changed"}


def _is_tile(box: Box) -> Box:
    if min(box.width, box.height) <= 0:
        raise ValueError("a tile needs a width and a height above 0")
    if max(map(abs, box)) > MAX_COORDINATE:
        raise ValueError("no slide has a tile so large or so far out")
    return box


def _is_finite(source: Source) -> Source:
    """NaN would be saved again as null, and the file could then no longer be read."""
    if not np.isfinite([*source.bounds, *source.region, *(source.mpp or ())]).all():
        raise ValueError("its bounds, region and mpp must be finite numbers")
    return source


def now() -> datetime:
    return datetime.now(UTC)


class Correction(Strict):
    """One decision: these tiles are of this class. Those of one `time` are undone together."""

    label: ClassName | None  # None erases
    tiles: list[Annotated[Box, AfterValidator(_is_tile)]] = Field(min_length=1)
    time: AwareDatetime = Field(default_factory=now)
    predicted: str | None = None  # what the model said of a single tile
    outline: _Points | None = None  # as drawn, in level-0 pixels
    holes: list[_Points] | None = None
    stroke: Annotated[_Points, Field(min_length=1)] | None = None  # the path of a brush
    radius: Annotated[float, Field(ge=0, lt=MAX_COORDINATE)] | None = None
    undone: bool = False
    changed: AwareDatetime | None = None  # when it was last undone, redone or renamed

    @property
    def key(self) -> tuple[object, ...]:
        """The same in every copy, whatever has been done to it since."""
        return self.time, self.tiles[0], len(self.tiles), self.outline and self.outline[0]

    @property
    def needs_format_2(self) -> bool:
        return self.label is None or any(getattr(self, name) for name in _NEW_KEYS)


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
        return [each for each in self.corrections if not each.undone]


class _File(Strict):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    # More than one if the slide was scanned again: the old scan's corrections are kept apart.
    reviews: list[Review]


def read_reviews(path: Path) -> list[Review]:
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
    """The file is replaced whole, and is on disk on return."""
    is_new = any(
        it.colours or any(each.needs_format_2 for each in it.corrections) for it in reviews
    )
    unknown = {"reviews": {"__all__": {"colours": True, "corrections": {"__all__": _NEW_KEYS}}}}
    file = _File.model_construct(format_version=2 if is_new else 1, reviews=reviews)
    content = file.model_dump_json(exclude=None if is_new else unknown).encode()  # type: ignore[arg-type]
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} would pass {MAX_BYTES >> 20} MiB, so nothing was saved.")
    with replacing(path) as draft, draft.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def merged(reviews: Sequence[Review]) -> Review:
    """One slide's corrections from several files, each once and as it was last changed."""
    latest: dict[object, Correction] = {}
    for each in (each for review in reviews for each in review.corrections):
        known = latest.setdefault(each.key, each)
        if (each.changed or each.time) > (known.changed or known.time):
            latest[each.key] = each
    # A rerun from a folder knows no patient, and folds must still keep this one together.
    patient = next(filter(None, (it.source.patient for it in reversed(reviews))), None)
    return Review.model_construct(
        source=reviews[-1].source.model_copy(update={"patient": patient}),
        corrections=sorted(latest.values(), key=lambda each: each.time),
        colours={name: colour for it in reviews for name, colour in it.colours.items()},
    )


def settled_tiles(corrections: Sequence[Correction]) -> dict[Box, Correction]:
    """Each corrected tile with its last word.

    A tile also gives way to a later one of another class that covers most of it, since a rerun
    or an overlap can lay different tiles over the same tissue.
    """
    standing = sorted((each for each in corrections if not each.undone), key=lambda it: it.time)
    last = {box: each for each in standing for box in each.tiles}
    boxes = list(last)
    polygons = box_polygons(np.reshape(boxes, (-1, 4)))
    labels = np.array([(each.label or "").casefold() for each in last.values()])
    times = np.array([each.time.timestamp() for each in last.values()])
    old, new = shapely.STRtree(polygons).query(polygons)
    clash = (labels[old] != labels[new]) & (times[old] < times[new])
    old, new = old[clash], new[clash]
    shared = shapely.area(shapely.intersection(polygons[old], polygons[new]))
    # Smaller tiles may cover it between them.
    covered = np.bincount(old, shared, len(boxes)) > shapely.area(polygons) / 2
    return {
        box: last[box]
        for box, gone in zip(boxes, covered, strict=True)
        if not gone and last[box].label
    }
