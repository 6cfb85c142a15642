"""Turn corrections into a table of slide regions, which `train` takes beside other data."""

from collections import defaultdict
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.results.corrections.file import (
    SUFFIX,
    Review,
    corrections_path,
    read_reviews,
    settled_tiles,
)
from wsikit.results.header import read_header
from wsikit.results.locating import find_slide
from wsikit.slides.opening import open_slide
from wsikit.spreadsheet import write_csv

_COLUMNS = ("path", "label", "patient", "mpp", "minx", "miny", "width", "height", "predicted")


def write_correction_table(results: Path, path: Path) -> None:
    """A row per corrected tile of one result, or of every result under a folder."""
    by_slide: dict[str, list[Review]] = defaultdict(list)
    for file in _files(results):
        for review in read_reviews(file):
            if review.corrections and not _is_replaced(review, file):
                by_slide[review.source.fingerprint].append(review)
    if not by_slide:
        raise WsikitError(f"{results} has no corrections. Make some with `wsikit view`.")
    write_csv(path, _COLUMNS, (row for reviews in by_slide.values() for row in _rows(reviews)))


def _files(results: Path) -> list[Path]:
    if results.name.endswith(SUFFIX):
        return [results]
    if results.suffix == ".zarr":
        return [corrections_path(results)]
    folders = (it for it in results.glob("[!.]*/") if it.is_dir() and it.suffix != ".zarr")
    return sorted(results.glob(f"[!.]*{SUFFIX}")) + [
        f for it in sorted(folders) for f in _files(it)
    ]


def _is_replaced(review: Review, file: Path) -> bool:
    """Whether the scan is gone and its result is now another scan's, so nobody can locate it."""
    try:
        now = read_header(file.with_name(f"{file.name.removesuffix(SUFFIX)}.zarr")).source
    except WsikitError:
        return False
    return now.fingerprint != review.source.fingerprint and find_slide(review.source) is None


def _rows(reviews: list[Review]) -> list[list[object]]:
    source = reviews[-1].source
    slide_path = next(filter(None, (find_slide(review.source) for review in reviews)), None)
    if slide_path is None:
        raise WsikitError(
            f"{source.path} has corrections, but has moved or changed. Open its result with "
            "`wsikit view` and locate the scan that was corrected."
        )
    with open_slide(slide_path) as slide:
        # The column overrules the file, so it is filled only where the user had done the same.
        mpp = source.mpp[0] if source.mpp and source.mpp != slide.mpp else None
    patient = next(filter(None, (review.source.patient for review in reviews)), None)
    tiles = settled_tiles([each for review in reviews for each in review.corrections])
    return [
        [str(slide_path), each.label, patient, mpp, *(round(v, 3) for v in box), each.predicted]
        for box, each in tiles.items()
    ]
