"""Recognise a slide by its content, wherever it is and whenever it was copied."""

import hashlib
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.slides.dicom import dicom_series, is_dicom

_SAMPLES = 32
_SAMPLE_BYTES = 16_384
_WHOLE_BYTES = 4 * 2**20
_SAMPLED_FILES = 64


def fingerprint(path: Path) -> str:
    """A hash of the size and of sampled bytes of each of the slide's files.

    A file of up to 4 MiB is hashed whole. In a larger one, an edit that keeps the size and misses
    every sample goes unseen.
    """
    digest = hashlib.sha256()
    try:
        files = _files(path)
        step = -(-len(files) // _SAMPLED_FILES)
        for number, file in enumerate(files):
            size = file.stat().st_size
            digest.update(size.to_bytes(8))
            if number % step == 0 or file.name in (".zattrs", "zarr.json", "Slidedat.ini"):
                digest.update(_sample(file, size))
    except OSError as error:
        raise WsikitError(f"{path} cannot be read: {error.strerror}.") from error
    return digest.hexdigest()[:32]


def stamp(path: Path) -> tuple[tuple[int, int, int], ...]:
    """The inode, size and time of change of each of the slide's files. No pixel is read."""
    try:
        return tuple((it.st_ino, it.st_size, it.st_mtime_ns) for it in map(Path.stat, _files(path)))
    except OSError as error:
        raise WsikitError(f"{path} cannot be read: {error.strerror}.") from error


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return _files_under(path)
    if path.suffix.lower() == ".mrxs":
        return [path, *_files_under(path.with_suffix(""))]
    if is_dicom(path):
        return dicom_series(path) or [path]
    return [path]


def _files_under(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if not file.name.startswith(("._", ".DS_Store", "Thumbs.db")) and file.is_file()
    )


def _sample(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        if size <= _WHOLE_BYTES:
            return file.read()
        samples = []
        for number in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
            samples.append(file.read(_SAMPLE_BYTES))
        return b"".join(samples)
