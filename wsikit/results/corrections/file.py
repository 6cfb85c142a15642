"""A slide's corrections. They are kept under its fingerprint, so they outlive any result."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from filelock import FileLock

from wsikit.errors import UsageError, WsikitError
from wsikit.files.cache import home_dir
from wsikit.results.corrections.records import (
    Correction,
    Review,
    merged,
    now,
    read_reviews,
    write_reviews,
)
from wsikit.results.header import Source
from wsikit.results.store import Result
from wsikit.tiling.annotation_files.outlines import clean_name, polygon
from wsikit.tiling.annotations import MIN_COVERAGE, coverage

SUFFIX = ".corrections.json"


def corrections_path(store: Path) -> Path:
    """The copy beside a result, which goes wherever the results folder is taken or shared."""
    return store.with_suffix(SUFFIX)


def examples_path(fingerprint: str) -> Path:
    # A fingerprint may come from a stranger's result, so it never names a file itself.
    name = hashlib.sha256(fingerprint.encode()).hexdigest()[:32]
    return home_dir("examples") / f"{name}{SUFFIX}"


def painted_slides() -> Iterator[Review]:
    """Each slide that this user has painted or corrected. A damaged file is passed over."""
    for path in sorted(home_dir("examples").glob(f"[!.]*{SUFFIX}")):
        with suppress(WsikitError):
            yield from (review for review in read_reviews(path) if review.standing)


class History:
    """All that was painted or corrected on one slide. Each change is on disk on return.

    With the `store` of a result, the file beside it is read too, and kept up if it can be written.
    """

    def __init__(self, source: Source, store: Path | None = None) -> None:
        self.source, self.store = source, store
        self._files: dict[Path, tuple[object, list[Review]]] = {}

    def read(self) -> Review:
        own = self.source.fingerprint
        found = [
            it for path in self._paths for it in self._read(path) if it.source.fingerprint == own
        ]
        return merged([*found, Review(source=self.source)])

    def add(self, corrections: Sequence[Correction], colours: Mapping[str, str] = {}) -> None:
        """They make one step, which is the last word even if the clock has been put back."""
        with self._editing() as review:
            time, review.colours = _after(review), {**review.colours, **colours}
            review.corrections += [each.model_copy(update={"time": time}) for each in corrections]

    def undo(self) -> list[Correction]:
        with self._editing() as review:
            return _change(review, last_step(review), undone=True)

    def redo(self) -> list[Correction]:
        with self._editing() as review:
            return _change(review, next_step(review), undone=False)

    def rename(self, old: str, new: str | None) -> None:
        """With no new name, the class's corrections are undone, so `redo` brings them back."""
        with self._editing() as review:
            named = [it for it in review.standing if (it.label or "").casefold() == old.casefold()]
            colour = review.colours.pop(old, None)
            if new is None:
                _change(review, named, undone=True)
            else:
                _change(review, named, label=new)
                review.colours |= {new: colour} if colour else {}

    def keep(self, colours: Mapping[str, str]) -> None:
        """Store the classes' colours, and whatever only the result's file had."""
        with self._editing() as review:
            review.colours |= colours

    def merge(self, other: Review) -> None:
        """Take in another copy of the slide's corrections. The later change to each one stands."""
        with self._editing() as review:
            both = merged([other, review])
            review.source, review.colours = both.source, both.colours
            review.corrections = both.corrections

    def name_patient(self, patient: str | None) -> None:
        self.source = self.source.model_copy(update={"patient": patient})
        with self._editing() as review:
            review.source = self.source

    @property
    def _paths(self) -> list[Path]:
        beside = [corrections_path(self.store)] if self.store else []
        return [*beside, examples_path(self.source.fingerprint)]

    def _read(self, path: Path) -> list[Review]:
        """A large file is parsed again only if someone else has changed it."""
        stamp = _stamp(path)
        if self._files.get(path, (None,))[0] != stamp:
            self._files[path] = stamp, read_reviews(path)
        return self._files[path][1]

    @contextmanager
    def _editing(self) -> Iterator[Review]:
        """Read, change and replace the files under a lock, so that two reviewers lose nothing."""
        *beside, own = self._paths
        paths = [own, *(path for path in beside if os.access(path.parent, os.W_OK))]
        own.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            for path in paths:
                locks.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=10))
            yield (review := self.read())
            for path in paths:
                by_scan = {it.source.fingerprint: it for it in (*self._read(path), review)}
                write_reviews(path, reviews := list(by_scan.values()))
                self._files[path] = _stamp(path), reviews


def last_step(review: Review) -> list[Correction]:
    """What undoing would take back."""
    standing = review.standing
    return [each for each in standing if each.time == standing[-1].time]


def next_step(review: Review) -> list[Correction]:
    """What redoing would bring back: the oldest step that was undone since the newest was made."""
    every = review.corrections
    undone = [it for it in every if it.undone and it.changed and it.changed > every[-1].time]
    return [each for each in undone if each.time == undone[0].time]


def read_corrections(result: Result) -> list[Correction]:
    return _history(result).read().standing


def correct_tile(result: Result, tile: int, label: str | None = None) -> None:
    """Give a tile a class, or with none accept the predicted one. It is on disk on return."""
    if not result.readable[tile]:
        raise UsageError("This tile is unreadable, so no model can learn from it.")
    predicted = None
    if result.kind.gives_probabilities:
        predicted = result.classes[result.probabilities[tile].argmax()]
    elif label is None:
        raise UsageError("A slide-level model predicts no class for a tile. Choose a class.")
    boxes = result.grid.select([tile]).boxes_level0.tolist()
    name = class_name(label, result.classes) if label is not None else str(predicted)
    _history(result).add([Correction(label=name, tiles=boxes, predicted=predicted)])


def correct_regions(result: Result, outlines_level0: Sequence[np.ndarray], label: str) -> int:
    """Give a class to the tissue tiles inside each outline (vertices, 2), and count them."""
    added = [
        Correction(
            label=class_name(label, result.classes),
            tiles=_tiles_inside(result, outline).tolist(),
            outline=outline.round(1).tolist(),
        )
        for outline in outlines_level0
    ]
    _history(result).add(added)
    return len({box for each in added for box in each.tiles})


def undo_correction(result: Result) -> Correction | None:
    """Take back the slide's last correction."""
    return next(iter(_history(result).undo()), None)


def redo_correction(result: Result) -> Correction | None:
    return next(iter(_history(result).redo()), None)


def class_name(label: str, classes: Sequence[str]) -> str:
    """The spelling that `classes` has, or a new class."""
    name = clean_name(label)
    if not name:
        raise UsageError("Name the class first.")
    return next((own for own in classes if own.casefold() == name.casefold()), name)


def no_tissue() -> UsageError:
    return UsageError(
        "That covers no tile of tissue, so nothing was marked. Glass has no tiles, and an "
        "outline must hold half of one."
    )


def _history(result: Result) -> History:
    return History(result.header.source, result.path)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


def _after(review: Review) -> datetime:
    times = (each.changed or each.time for each in review.corrections)
    return max([now(), *(time + timedelta(microseconds=1) for time in times)])


def _change(review: Review, chosen: list[Correction], **update: object) -> list[Correction]:
    keys, update = {each.key for each in chosen}, update | {"changed": _after(review)}
    review.corrections = [
        each.model_copy(update=update) if each.key in keys else each for each in review.corrections
    ]
    return chosen


def _tiles_inside(result: Result, outline_level0: np.ndarray) -> np.ndarray:
    boxes = result.grid.boxes_level0[result.readable]
    inside = coverage(polygon(outline_level0), boxes) >= MIN_COVERAGE
    if not inside.any():
        raise no_tissue()
    return boxes[inside]
