"""Recognise DICOM files, and group them into the series that make a slide each."""

import time
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from wsikit.errors import StorageError, WsikitError
from wsikit.slides.formats.suffixes import has_telling_suffix
from wsikit.slides.formats.table import DICOM, HEAD_BYTES
from wsikit.slides.remote.paths import RemotePath

_SERIES_TAG = 0x0020000E
_FILE_META_GROUP = 2
_REMEMBERED_FILES = 2**17
_REMEMBERED_FOLDERS = 8
_MOST_FILES_LISTED_AFRESH = 64
_LISTING_LIFE_S = 60


def is_dicom(path: Path) -> bool:
    """Return whether the suffix says DICOM, or says nothing and the first bytes do."""
    if path.name.startswith(".") or path.name == "DICOMDIR":
        return False
    if path.suffix.lower() in DICOM.suffixes:
        return True
    # Some files are DICOM and TIFF at once. Asking that of each remote TIFF would cost a request.
    is_local_tiff = path.suffix.lower() in (".tif", ".tiff") and not isinstance(path, RemotePath)
    if has_telling_suffix(path) and not is_local_tiff:
        return False
    try:
        return path.is_file() and _has_magic(path, _marks_of_change(path))
    except OSError:
        return False


@lru_cache(_REMEMBERED_FILES)
def _has_magic(path: Path, marks_of_change: object) -> bool:
    with path.open("rb") as file:
        return DICOM.has_magic(file.read(HEAD_BYTES))


def series_id(file: Path) -> str:
    """Return what names a file's series. A damaged file is a series of its own, and is reported."""
    try:
        return _read_series_id(file, _marks_of_change(file))
    except OSError:
        return str(file)


@lru_cache(_REMEMBERED_FILES)
def _read_series_id(file: Path, marks_of_change: object) -> str:
    import pydicom

    try:
        with file.open("rb") as stream:
            pydicom.filereader.read_preamble(stream, force=False)
            meta = pydicom.filereader.read_dataset(
                stream,
                is_implicit_VR=False,
                is_little_endian=True,
                stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP,
            )
        # pydicom would inflate such a file whole, and wsikit cannot read it.
        if meta.TransferSyntaxUID.is_deflated:
            return str(file)
        header, _ = read_until(file, _SERIES_TAG + 1)
        # The raw bytes: pydicom would print a value that is not a valid UID.
        return repr(header.get_item("SeriesInstanceUID").value)
    except StorageError:
        raise
    except Exception:
        return str(file)


def read_until(file: Path, tag: int) -> tuple[Any, int]:
    """Return the header before a tag, and where that ends. The rest can take seconds to parse."""
    import pydicom

    with file.open("rb") as stream:
        header = pydicom.filereader.read_partial(stream, lambda found, *_: found >= tag)
        return header, stream.tell()


def dicom_series(file: Path) -> list[Path]:
    """Return the files beside a DICOM file that belong to its series, itself included.

    The listing of a crowded folder is kept until the folder changes, so that opening all of its
    series does not look at every file for each. It also expires, since a file can be rewritten
    with no change to its folder.
    """
    folder = file.parent
    series = series_id(file)
    marks_of_change = None if isinstance(folder, RemotePath) else _marks_of_change(folder)
    period = int(time.monotonic() // _LISTING_LIFE_S)
    count, names = _remembered_listing(folder, marks_of_change, period)
    if count <= _MOST_FILES_LISTED_AFRESH or file.name not in names.get(series, ()):
        _, names = _list_series(folder)
    return [folder / name for name in names.get(series, ())]


def parts_of_split_series(files: Iterable[Path]) -> dict[Path, WsikitError]:
    """Return an error for each folder's part of a series, given a file of it from each folder.

    Each part would pass for a slide. Folders that share an image hold copies, and are taken.
    """
    first_files: dict[str, Path] = {}
    errors = {}
    for file in files:
        first = first_files.setdefault(series_id(file), file)
        if first == file:
            continue
        first_images = _image_ids(first)
        images = _image_ids(file)
        if first_images and images and first_images.isdisjoint(images):
            errors[first] = errors[file] = WsikitError(
                f"{first.parent} and {file.parent} each hold a part of one DICOM series, which is "
                "one slide. Move all the files of a series into one folder."
            )
    return errors


def _image_ids(file: Path) -> set[str]:
    """Return the UIDs of the images in a file's folder and series, or none if it has no series."""
    headers = [read_until(member, _SERIES_TAG + 1)[0] for member in dicom_series(file)]
    named = [header for header in headers if header.get_item("SeriesInstanceUID").value]
    images = [header.get_item("SOPInstanceUID") for header in named]
    return {repr(image.value) for image in images if image}


@lru_cache(_REMEMBERED_FOLDERS)
def _remembered_listing(
    folder: Path, marks_of_change: object, period: int
) -> tuple[int, dict[str, list[str]]]:
    return _list_series(copy(folder))


def _list_series(folder: Path) -> tuple[int, dict[str, list[str]]]:
    """Return how many files a folder has, and the sorted names of those of each series."""
    files = sorted(folder.glob("*"))
    names = defaultdict(list)
    for file in filter(is_dicom, files):
        names[series_id(file)].append(file.name)
    return len(files), names


def _marks_of_change(path: Path) -> tuple[object, ...]:
    """Return what changes when a file does. The caches here take it as a part of their keys."""
    if isinstance(path, RemotePath):
        return path.stat().st_size, path.stat().version
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
