"""A reviewer's corrections. They live in a file beside the store, which no run touches."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import numpy as np
import shapely
from filelock import FileLock
from pydantic import AfterValidator, AwareDatetime, ConfigDict, Field

from wsikit.atomic import replacing
from wsikit.documents import Strict, read_json, refuse_newer
from wsikit.errors import UsageError, WsikitError
from wsikit.models.card import ClassName
from wsikit.results.header import Source
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit.tiling.annotation_files.outlines import MAX_COORDINATE, polygon
from wsikit.tiling.annotations import MIN_COVERAGE, box_polygons, coverage

FORMAT_VERSION = 1
SUFFIX = ".corrections.json"
MAX_BYTES = 128 * 2**20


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


class Correction(Strict):
    """One decision: these tiles are of this class."""

    label: ClassName
    tiles: list[Annotated[Box, AfterValidator(_is_tile)]] = Field(min_length=1)
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    predicted: str | None = None  # what the model said of a single tile
    outline: list[tuple[float, float]] | None = None  # as drawn, in level-0 pixels


class Review(Strict):
    """The corrections of one slide, oldest first."""

    model_config = ConfigDict(frozen=False)

    source: Annotated[Source, AfterValidator(_is_finite)]
    corrections: list[Correction] = Field(default_factory=list)


class _File(Strict):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    # More than one if the slide was scanned again: the old scan's corrections are kept apart.
    reviews: list[Review]


def corrections_path(store: Path) -> Path:
    return store.with_suffix(SUFFIX)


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


def read_corrections(result: Result) -> list[Correction]:
    reviews = read_reviews(corrections_path(result.path))
    return _review_of(result, reviews).corrections


def correct_tile(result: Result, tile: int, label: str | None = None) -> None:
    """Give a tile a class, or with none accept the predicted one. It is on disk on return."""
    if not result.readable[tile]:
        raise UsageError("This tile is unreadable, so no model can learn from it.")
    predicted = None
    if result.header.kind == "probabilities":
        predicted = result.classes[result.probabilities[tile].argmax()]
    elif label is None:
        raise UsageError("A slide-level model predicts no class for a tile. Choose a class.")
    boxes = result.grid.select([tile]).boxes_level0.tolist()
    name = _class_name(result, label) if label is not None else str(predicted)
    with _editing(result) as corrections:
        corrections.append(Correction(label=name, tiles=boxes, predicted=predicted))


def correct_regions(result: Result, outlines_level0: Sequence[np.ndarray], label: str) -> int:
    """Give a class to the tissue tiles inside each outline (vertices, 2), and count them."""
    added = [
        Correction(
            label=_class_name(result, label),
            tiles=_tiles_inside(result, outline).tolist(),
            outline=outline.round(1).tolist(),
        )
        for outline in outlines_level0
    ]
    with _editing(result) as corrections:
        corrections += added
    return len({box for each in added for box in each.tiles})


def undo_correction(result: Result) -> Correction | None:
    """Take back the slide's last correction."""
    with _editing(result) as corrections:
        return corrections.pop() if corrections else None


def settled_tiles(corrections: Sequence[Correction]) -> dict[Box, Correction]:
    """Each corrected tile with its last word.

    A tile also gives way to a later one of another class that covers most of it, since a rerun
    or an overlap can lay different tiles over the same tissue.
    """
    last = {box: each for each in sorted(corrections, key=lambda c: c.time) for box in each.tiles}
    boxes = list(last)
    polygons = box_polygons(np.reshape(boxes, (-1, 4)))
    labels = np.array([each.label.casefold() for each in last.values()])
    times = np.array([each.time.timestamp() for each in last.values()])
    old, new = shapely.STRtree(polygons).query(polygons)
    clash = (labels[old] != labels[new]) & (times[old] < times[new])
    old, new = old[clash], new[clash]
    shared = shapely.area(shapely.intersection(polygons[old], polygons[new]))
    for index in set(old[shared > shapely.area(polygons[old]) / 2]):
        del last[boxes[index]]
    return last


@contextmanager
def _editing(result: Result) -> Iterator[list[Correction]]:
    """Read, change and replace the file under a lock, so that two reviewers lose nothing."""
    path = corrections_path(result.path)
    with FileLock(path.with_name(f".{path.name}.lock"), timeout=10):
        reviews = read_reviews(path)
        yield _review_of(result, reviews).corrections
        content = _File(reviews=reviews).model_dump_json().encode()
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} would pass {MAX_BYTES >> 20} MiB, so nothing was saved.")
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def _review_of(result: Result, reviews: list[Review]) -> Review:
    source = result.header.source
    for review in reviews:
        if review.source.fingerprint == source.fingerprint:
            # A rerun from a folder knows no patient, and folds must still keep this one together.
            patient = source.patient or review.source.patient
            review.source = source.model_copy(update={"patient": patient})
            return review
    reviews.append(Review(source=source))
    return reviews[-1]


def _tiles_inside(result: Result, outline_level0: np.ndarray) -> np.ndarray:
    boxes = result.grid.boxes_level0[result.readable]
    inside = coverage(polygon(outline_level0), boxes) >= MIN_COVERAGE
    if not inside.any():
        raise UsageError(
            "A region covers no tile of tissue, so nothing was saved. "
            "Draw a larger one, or click a single tile."
        )
    return boxes[inside]


def _class_name(result: Result, label: str) -> str:
    """The model's own spelling, or a new class."""
    name = " ".join(label.split())
    if not name:
        raise UsageError("Name the class first.")
    return next((own for own in result.classes if own.casefold() == name.casefold()), name)
