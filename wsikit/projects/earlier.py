"""The strokes that releases before projects kept with each slide. They are read, never changed."""

from collections.abc import Iterator
from contextlib import suppress

from wsikit.errors import WsikitError
from wsikit.files.cache import home_dir
from wsikit.results.marks.history import SUFFIX, examples_path
from wsikit.results.marks.records import Review, read_reviews


def earlier_strokes_of(fingerprint: str) -> Review | None:
    """Return what an earlier release stored for the slide with this fingerprint, if anything."""
    for review in read_reviews(examples_path(fingerprint)):
        if review.source.fingerprint == fingerprint:
            return review
    return None


def all_earlier_strokes() -> Iterator[Review]:
    """Yield each slide that has strokes from an earlier release. A damaged file is passed over."""
    for path in sorted(home_dir("examples").glob(f"[!.]*{SUFFIX}")):
        with suppress(WsikitError):
            yield from (review for review in read_reviews(path) if review.standing)
