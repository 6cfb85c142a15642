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
    merge_reviews,
    now,
    read_reviews,
    write_reviews,
)
from wsikit.results.header import Source
from wsikit.results.store import Result
from wsikit.tiling.annotation_files.outlines import clean_name, polygon
from wsikit.tiling.annotations import MIN_COVERAGE, coverage

SUFFIX = ".corrections.json"

_LOCK_TIMEOUT_S = 10


def corrections_path(store: Path) -> Path:
    """Return the path of the copy beside a result, which goes wherever its folder is taken."""
    return store.with_suffix(SUFFIX)


def examples_path(fingerprint: str) -> Path:
    """Return the path of a slide's corrections in the user's own folder."""
    # A fingerprint may come from a stranger's result, so it never names a file itself.
    name = hashlib.sha256(fingerprint.encode()).hexdigest()[:32]
    return home_dir("examples") / f"{name}{SUFFIX}"


def painted_slides() -> Iterator[Review]:
    """Yield each slide that this user has painted or corrected. A damaged file is passed over."""
    for path in sorted(home_dir("examples").glob(f"[!.]*{SUFFIX}")):
        with suppress(WsikitError):
            yield from (review for review in read_reviews(path) if review.standing)


class History:
    """All that was painted or corrected on one slide. Each change is on disk on return.

    With the `store` of a result, the file beside it is read too, and kept up if it can be written.
    """

    def __init__(self, source: Source, store: Path | None = None) -> None:
        self.source = source
        self.store = store
        self._files: dict[Path, tuple[object, list[Review]]] = {}

    def read(self) -> Review:
        """Return the slide's corrections from all of its files."""
        stored = [review for path in self._paths for review in self._read(path)]
        fingerprint = self.source.fingerprint
        of_this_scan = [review for review in stored if review.source.fingerprint == fingerprint]
        return merge_reviews([*of_this_scan, Review(source=self.source)])

    def add(self, corrections: Sequence[Correction], colours: Mapping[str, str] = {}) -> None:
        """Add corrections as one step, which is the last even if the clock has been put back."""
        with self._editing() as review:
            time = _after(review)
            review.colours = {**review.colours, **colours}
            for correction in corrections:
                review.corrections.append(correction.model_copy(update={"time": time}))

    def undo(self) -> list[Correction]:
        with self._editing() as review:
            return _change(review, last_step(review), undone=True)

    def redo(self) -> list[Correction]:
        with self._editing() as review:
            return _change(review, next_step(review), undone=False)

    def rename(self, old: str, new: str | None) -> None:
        """Rename a class. With no new name its corrections are undone, so `redo` restores them."""
        with self._editing() as review:
            named = [
                correction
                for correction in review.standing
                if (correction.label or "").casefold() == old.casefold()
            ]
            colour = review.colours.pop(old, None)
            if new is None:
                _change(review, named, undone=True)
                return
            _change(review, named, label=new)
            if colour:
                review.colours[new] = colour

    def keep(self, colours: Mapping[str, str]) -> None:
        """Store the classes' colours, and whatever only the result's file had."""
        with self._editing() as review:
            review.colours |= colours

    def merge(self, other: Review) -> None:
        """Take in another copy of the slide's corrections. The later change to each one stands."""
        with self._editing() as review:
            both = merge_reviews([other, review])
            review.source = both.source
            review.colours = both.colours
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
        """Return a file's reviews. It is parsed again only if someone else has changed it."""
        stamp = _stamp(path)
        if path not in self._files or self._files[path][0] != stamp:
            self._files[path] = stamp, read_reviews(path)
        return self._files[path][1]

    @contextmanager
    def _editing(self) -> Iterator[Review]:
        """Read, change and replace the files under a lock, so that two reviewers lose nothing."""
        *beside, users = self._paths
        paths = [users, *(path for path in beside if os.access(path.parent, os.W_OK))]
        users.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            for path in paths:
                lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_TIMEOUT_S)
                locks.enter_context(lock)
            edited = self.read()
            yield edited
            for path in paths:
                by_scan = {review.source.fingerprint: review for review in self._read(path)}
                by_scan[edited.source.fingerprint] = edited
                reviews = list(by_scan.values())
                write_reviews(path, reviews)
                self._files[path] = _stamp(path), reviews


def last_step(review: Review) -> list[Correction]:
    """Return what undoing would take back."""
    standing = review.standing
    return [correction for correction in standing if correction.time == standing[-1].time]


def next_step(review: Review) -> list[Correction]:
    """Return what redoing would bring back: the oldest step undone since the newest was made."""
    if not review.corrections:
        return []
    newest = review.corrections[-1].time
    undone = [
        correction
        for correction in review.corrections
        if correction.undone and correction.last_touched > newest
    ]
    return [correction for correction in undone if correction.time == undone[0].time]


def read_corrections(result: Result) -> list[Correction]:
    """Return the corrections of a result's slide that have not been undone, oldest first."""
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
    return len({box for correction in added for box in correction.tiles})


def undo_correction(result: Result) -> Correction | None:
    """Take back the slide's last correction."""
    return next(iter(_history(result).undo()), None)


def redo_correction(result: Result) -> Correction | None:
    """Bring back the correction that was last undone."""
    return next(iter(_history(result).redo()), None)


def class_name(label: str, classes: Sequence[str]) -> str:
    """Return a label as `classes` spells it, or else as the name of a new class."""
    name = clean_name(label)
    if not name:
        raise UsageError("Name the class first.")
    return next((known for known in classes if known.casefold() == name.casefold()), name)


def no_tissue() -> UsageError:
    return UsageError(
        "That covers no tile of tissue, so nothing was marked. Glass has no tiles, and an "
        "outline must hold half of one."
    )


def _history(result: Result) -> History:
    return History(result.header.source, result.path)


def _stamp(path: Path) -> tuple[int, ...]:
    """Return what changes whenever the file does."""
    if not path.exists():
        return ()
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _after(review: Review) -> datetime:
    """Return the time now, or else just after the review's last change if that is later."""
    tick = timedelta(microseconds=1)
    return max([now(), *(correction.last_touched + tick for correction in review.corrections)])


def _change(review: Review, chosen: list[Correction], **update: object) -> list[Correction]:
    """Change some of a review's corrections in place, and return them as they were."""
    keys = {correction.key for correction in chosen}
    update["changed"] = _after(review)
    review.corrections = [
        correction.model_copy(update=update) if correction.key in keys else correction
        for correction in review.corrections
    ]
    return chosen


def _tiles_inside(result: Result, outline_level0: np.ndarray) -> np.ndarray:
    boxes = result.grid.boxes_level0[result.readable]
    inside = coverage(polygon(outline_level0), boxes) >= MIN_COVERAGE
    if not inside.any():
        raise no_tissue()
    return boxes[inside]
