"""The file of one result's corrections, and its steps to undo and redo."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path

from filelock import FileLock

from wsikit.errors import WsikitError
from wsikit.files.cache import home_dir
from wsikit.results.header import Source
from wsikit.results.marks.records import (
    Correction,
    Review,
    merge_reviews,
    now,
    read_reviews,
    write_reviews,
)

SUFFIX = ".corrections.json"

_LOCK_TIMEOUT_S = 10
_DIGEST_LENGTH = 32
_DIGESTED = {"label", "excludes", "tiles", "outline", "holes", "stroke", "radius", "exact"}


def corrections_path(store: Path) -> Path:
    """Return the path of the file beside a result, which goes wherever its folder is taken."""
    return store.with_suffix(SUFFIX)


def correction_files(store: Path) -> tuple[Path, Path]:
    """Return the file beside a result, and the user's own, which serves a read-only folder."""
    name = hashlib.sha256(os.fsencode(store.resolve())).hexdigest()[:_DIGEST_LENGTH]
    return corrections_path(store), home_dir("corrections") / f"{name}{SUFFIX}"


def examples_path(fingerprint: str) -> Path:
    """Return where releases up to 0.2.0 kept all that was marked on a slide, in any study."""
    # A fingerprint may come from a stranger's result, so it never names a file itself.
    name = hashlib.sha256(fingerprint.encode()).hexdigest()[:_DIGEST_LENGTH]
    return home_dir("examples") / f"{name}{SUFFIX}"


def stored_scans(store: Path) -> list[Review]:
    """Return the corrections of every scan that has had a result's name."""
    return [review for path in correction_files(store) for review in read_reviews(path)]


def revise_corrections(store: Path, revise: Callable[[Review], Review | None]) -> None:
    """Replace each scan's corrections with what `revise` returns, or erase them for None."""
    for path in filter(Path.exists, correction_files(store)):
        with _lock_of(path):
            revised = list(filter(None, map(revise, read_reviews(path))))
            if revised:
                write_reviews(path, revised)
            else:
                path.unlink()


class ResultHistory:
    """All that was marked on one result's slide in its folder. Each change is on disk on return."""

    def __init__(self, source: Source, store: Path) -> None:
        self._source = source
        self._beside, self._own = correction_files(store)
        self._files: dict[Path, tuple[object, list[Review]]] = {}

    @property
    def exists(self) -> bool:
        return self._beside.exists() or self._own.exists()

    def read(self) -> Review:
        """Return the corrections of this scan of the slide, with those that were undone."""
        stored = [*self._read(self._beside), *self._read(self._own)]
        fingerprint = self._source.fingerprint
        of_this_scan = [review for review in stored if review.source.fingerprint == fingerprint]
        return merge_reviews([*of_this_scan, Review.model_construct(source=self._source)])

    def add(self, corrections: Sequence[Correction]) -> None:
        """Add corrections as one step, which is the last even if the clock has been put back."""
        with self._editing() as review:
            time = _after(review)
            for correction in corrections:
                review.corrections.append(correction.model_copy(update={"time": time}))

    def undo(self) -> list[Correction]:
        """Take back the last step, and return its corrections."""
        with self._editing() as review:
            return _set_undone(review, last_step(review), True)

    def redo(self) -> list[Correction]:
        """Bring back the step that was last undone, and return its corrections."""
        with self._editing() as review:
            return _set_undone(review, next_step(review), False)

    def merge(self, other: Review) -> None:
        """Take in another copy of the corrections. The later change to each one stands."""
        with self._editing() as review:
            review.corrections = merge_reviews([other, review]).corrections

    def _read(self, path: Path) -> list[Review]:
        """Return a file's reviews. It is parsed again only if someone else has changed it."""
        stamp = _stamp(path)
        if path not in self._files or self._files[path][0] != stamp:
            self._files[path] = stamp, read_reviews(path)
        return self._files[path][1]

    @contextmanager
    def _editing(self) -> Iterator[Review]:
        """Read, change and replace the file under a lock, so that two reviewers lose nothing."""
        path = self._beside if os.access(self._beside.parent, os.W_OK) else self._own
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _lock_of(path):
                edited = self.read()
                yield edited
                if not edited.corrections:
                    return
                by_scan = {review.source.fingerprint: review for review in self._read(path)}
                by_scan[edited.source.fingerprint] = edited
                reviews = list(by_scan.values())
                write_reviews(path, reviews)
                self._files[path] = _stamp(path), reviews
        except OSError as error:
            raise WsikitError(
                f"{path} cannot be written, so nothing was marked: {error.strerror or error}"
            ) from error


def digest_of(review: Review) -> str | None:
    """Return a hash of the corrections that stand, or `None` if none does."""
    standing = review.standing
    if not standing:
        return None
    digest = hashlib.sha256()
    for correction in standing:
        digest.update(correction.model_dump_json(include=_DIGESTED).encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]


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


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_TIMEOUT_S)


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


def _set_undone(review: Review, chosen: list[Correction], undone: bool) -> list[Correction]:
    """Undo or redo some of a review's corrections in place, and return them as they were."""
    keys = {correction.key for correction in chosen}
    update = {"undone": undone, "changed": _after(review)}
    review.corrections = [
        correction.model_copy(update=update) if correction.key in keys else correction
        for correction in review.corrections
    ]
    return chosen
