"""Recognise a slide by its content, wherever it is and whenever it was copied."""

import hashlib
import itertools
import math
from contextlib import closing, suppress
from copy import copy
from pathlib import Path
from typing import Any

from wsikit.errors import StorageError, WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir
from wsikit.slides.discovery import named_in
from wsikit.slides.formats.dicom.series import dicom_series, is_dicom
from wsikit.slides.formats.table import format_with_suffix
from wsikit.slides.remote import transfers
from wsikit.slides.remote.answers import is_web_page
from wsikit.slides.remote.copies import LocalCopy
from wsikit.slides.remote.paths import RemotePath
from wsikit.slides.remote.ranges import sampled_ranges

_WHOLE_BYTES = 4 * 2**20
_SAMPLED_FILES = 64
_ALWAYS_SAMPLED = ".zattrs", "zarr.json", "Slidedat.ini"


def fingerprint(path: Path) -> str:
    """Return a hash of the size and of sampled bytes of each of the slide's files.

    A file of up to 4 MiB is hashed whole. In a larger one, an edit that keeps the size and misses
    every sample goes unseen.
    """
    path = copy(path)  # So that a server is asked again.
    try:
        files = files_of(path)
        return _cached_digest(files) if isinstance(path, RemotePath) else _digest(files)
    except OSError as error:
        raise WsikitError(f"{path} cannot be read: {error.strerror}.") from error


def stamp(path: Path) -> tuple[tuple[object, ...], ...]:
    """Return the size and the marks of change of each of the slide's files. No pixel is read."""
    try:
        statuses = [file.stat() for file in files_of(copy(path))]
    except OSError as error:
        raise WsikitError(f"{path} cannot be read: {error.strerror}.") from error
    return tuple(_marks(status) for status in statuses)


def has_changed(path: Path, earlier_stamp: object) -> bool:
    """Return whether a slide's `stamp` differs from an earlier one, and that means something.

    Some servers give a new ETag with every answer, which says nothing of the file.
    """
    now = stamp(path)
    if now == earlier_stamp:
        return False
    return not isinstance(path, RemotePath) or stamp(path) == now


def _marks(status: Any) -> tuple[object, ...]:
    """Return what changes when a file does. A server's time may be that of the request."""
    if isinstance(status, transfers.RemoteStatus):
        return status.st_size, status.etag
    return status.st_ino, status.st_size, status.st_mtime_ns


def files_of(path: Path, *, indexed: bool = False) -> list[Path]:
    """Return the files that make up a slide. An index brings those it names only if `indexed`."""
    if path.is_dir():
        if isinstance(path, RemotePath) and not path.is_listable:
            from wsikit.slides.formats.zarr.reader import telling_files  # zarr is slow to import.

            return telling_files(path)
        return _files_under(path)
    slide_format = format_with_suffix(path.suffix)
    folder_name = slide_format.data_folder_name(path) if slide_format else None
    if folder_name:
        return [path, *_files_under(path.parent / folder_name)]
    if slide_format and slide_format.is_index and indexed:
        named = named_in(path) - {path.name.lower()}
        return [path, *(file for file in path.parent.iterdir() if file.name.lower() in named)]
    if is_dicom(path):
        return dicom_series(path) or [path]
    return [path]


def _digest(files: list[Path]) -> str:
    """Return a hash of the size of every file, and of samples from some of them."""
    step = math.ceil(len(files) / _SAMPLED_FILES)
    is_sampled = [
        number % step == 0 or file.name in _ALWAYS_SAMPLED for number, file in enumerate(files)
    ]
    sampled_files = itertools.compress(files, is_sampled)
    if files and isinstance(files[0], RemotePath):
        samples = transfers.threads("samples").map(_sample, sampled_files)
    else:
        samples = map(_sample, sampled_files)
    digest = hashlib.sha256()
    for file, has_sample in zip(files, is_sampled, strict=True):
        digest.update(file.stat().st_size.to_bytes(8))
        if has_sample:
            digest.update(next(samples))
    return digest.hexdigest()[:32]


def _cached_digest(files: list[Any]) -> str:
    """Return the digest of remote files, kept under their ETags so that it is fetched once."""
    if not all(file.stat().etag for file in files):
        return _digest(files)
    versions = [(str(file), (file.stat().st_size, file.stat().version)) for file in files]
    key = hashlib.sha256(repr(versions).encode()).hexdigest()
    with suppress(OSError):
        return (cache_dir("fingerprints") / key).read_text()
    digest = _digest(files)
    with suppress(OSError), replacing(cache_dir("fingerprints") / key) as draft:
        draft.write_text(digest)
    return digest


def _files_under(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if not file.name.startswith(("._", ".DS_Store", "Thumbs.db")) and file.is_file()
    )


def _sample(path: Path) -> bytes:
    """Return all of a small file, or bytes from all over a large one."""
    size = path.stat().st_size
    if size <= _WHOLE_BYTES:
        content = path.read_bytes()
        # Its hash would pass for that of a new scan, and a finished result would stop counting.
        if isinstance(path, RemotePath) and is_web_page(content):
            raise StorageError(
                f"{path} is a web page, not a slide. Sign in again, or give the file's address."
            )
        return content
    if isinstance(path, RemotePath):
        if not path.stat().has_ranges:
            with closing(LocalCopy(path, [path])) as local:
                return _sample(local.path)
        return path.open_ranges().sample()
    with path.open("rb") as file:
        samples = []
        for start, length in sampled_ranges(size):
            file.seek(start)
            samples.append(file.read(length))
        return b"".join(samples)
