"""Recognise a slide by its content, wherever it is and whenever it was copied."""

import hashlib
import itertools
from contextlib import closing, suppress
from copy import copy
from pathlib import Path
from typing import Any

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir
from wsikit.slides.dicom import dicom_series, is_dicom
from wsikit.slides.discovery import named_in
from wsikit.slides.remote import transfers
from wsikit.slides.remote.copies import LocalCopy
from wsikit.slides.remote.paths import RemotePath
from wsikit.slides.remote.ranges import RemoteFile, sampled_ranges

_WHOLE_BYTES = 4 * 2**20
_SAMPLED_FILES = 64


def fingerprint(path: Path) -> str:
    """A hash of the size and of sampled bytes of each of the slide's files.

    A file of up to 4 MiB is hashed whole. In a larger one, an edit that keeps the size and misses
    every sample goes unseen.
    """
    try:
        files = files_of(path := copy(path))
        return _recalled(files) if isinstance(path, RemotePath) else _digest(files)
    except OSError as error:
        raise WsikitError(f"{path} cannot be read: {error.strerror}.") from error


def stamp(path: Path) -> tuple[tuple[object, ...], ...]:
    """The size and the marks of change of each of the slide's files. No pixel is read."""
    try:
        statuses = [file.stat() for file in files_of(copy(path))]
    except OSError as error:
        raise WsikitError(f"{path} cannot be read: {error.strerror}.") from error
    return tuple(map(_marks, statuses))


def _marks(status: Any) -> tuple[object, ...]:
    """A server's time of change is left out, since it may be the time of the request."""
    if isinstance(status, transfers.Status):
        return status.st_size, status.etag
    return status.st_ino, status.st_size, status.st_mtime_ns


def files_of(path: Path, *, indexed: bool = False) -> list[Path]:
    """The files that make up a slide. A Hamamatsu index brings its own only with `indexed`."""
    suffix = path.suffix.lower()
    if path.is_dir():
        if isinstance(path, RemotePath) and not path.is_listable:
            from wsikit.slides.formats.zarr.reader import telling_files

            return telling_files(path)
        return _files_under(path)
    if suffix == ".mrxs":
        return [path, *_files_under(path.with_suffix(""))]
    if suffix == ".vsi":
        return [path, *_files_under(path.parent / f"_{path.stem}_")]
    if suffix in (".vms", ".vmu") and indexed:
        named = named_in(path) - {path.name.lower()}
        return [path, *(it for it in path.parent.iterdir() if it.name.lower() in named)]
    if is_dicom(path):
        return dicom_series(path) or [path]
    return [path]


def _digest(files: list[Path]) -> str:
    digest, step = hashlib.sha256(), -(-len(files) // _SAMPLED_FILES)
    is_sampled = [
        number % step == 0 or file.name in (".zattrs", "zarr.json", "Slidedat.ini")
        for number, file in enumerate(files)
    ]
    each = transfers.threads("samples").map if files and isinstance(files[0], RemotePath) else map
    samples = each(_sample, itertools.compress(files, is_sampled))
    for file, sampled in zip(files, is_sampled, strict=True):
        digest.update(file.stat().st_size.to_bytes(8))
        digest.update(next(samples) if sampled else b"")
    return digest.hexdigest()[:32]


def _recalled(files: list[Any]) -> str:
    """The same digest as of local files, noted under their ETags so that it is fetched once."""
    if not all(file.stat().etag for file in files):
        return _digest(files)
    key = hashlib.sha256(repr([(str(it), it.stat()[:2]) for it in files]).encode()).hexdigest()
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
    if (size := path.stat().st_size) <= _WHOLE_BYTES:
        return path.read_bytes()
    if isinstance(path, RemotePath):
        if not path.stat().has_ranges:
            with closing(LocalCopy(path, [path])) as local:
                return _sample(local.path)
        return RemoteFile(path).sample()
    with path.open("rb") as file:
        samples = []
        for start, length in sampled_ranges(size):
            file.seek(start)
            samples.append(file.read(length))
        return b"".join(samples)
