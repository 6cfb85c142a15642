"""Open a slide with the reader that the table of formats gives, or say why there is none."""

import copyreg
import errno
import os
import weakref
from copy import copy
from pathlib import Path
from typing import cast

from wsikit.errors import WsikitError
from wsikit.interface.keywords import public
from wsikit.interface.messages import Message, template_of
from wsikit.slides import resolution
from wsikit.slides.discovery import MIRAX_INDEX, find_slides, is_result, is_zarr
from wsikit.slides.fingerprint import files_of
from wsikit.slides.focus import sharpest_plane
from wsikit.slides.formats import table
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.dicom.series import is_dicom
from wsikit.slides.formats.suffixes import UNREADABLE_SUFFIXES, inner_suffix, is_packed
from wsikit.slides.reader import Mpp, Reader
from wsikit.slides.remote.copies import LocalCopy
from wsikit.slides.remote.paths import RemotePath, as_path
from wsikit.slides.slide import Slide

_PACKED_MAGIC = b"PK\3\4", b"\x1f\x8b"
_UNREADABLE_MAGIC = {
    b"GIF8": "GIF",
    b"%PDF": "PDF",
    b"\x89HDF": "HDF5",
    b"8BPS": "Photoshop",
    b"\xff\x0a": "JPEG XL",
    b"\0\0\0\x0cJXL": "JPEG XL",
    b"\xff\x4f\xff\x51": "bare JPEG 2000",
}
_CONVERT = "Convert it to OME-TIFF or OME-Zarr."


@public
def open_slide(
    path: str | os.PathLike[str], *, mpp: float | None = None, override_mpp: float | None = None
) -> Slide:
    """Open a slide or an image.

    Parameters
    ----------
    path : path-like
        A file, or the folder of an OME-Zarr or DICOM slide. With the `remote` extra, it may be an
        `s3://`, `gs://` or `https://` URL.
    mpp : float, optional
        The µm/px of a file that states none, or exactly 1 µm/px, which is a writer's default.
    override_mpp : float, optional
        The µm/px to use whatever the file states.

    Returns
    -------
    Slide

    Examples
    --------
    >>> wsikit.open_slide("slide.svs")
    <Slide 'slide.svs': 1,536 × 1,152 px at 0.5 µm/px>
    """
    file = copy(as_path(path))
    assumed_mpp = None if mpp is None else resolution.from_user(mpp)
    forced_mpp = None if override_mpp is None else resolution.from_user(override_mpp)
    try:
        reader = _open_reader(file)
        if reader.planes > 1:
            reader.plane = sharpest_plane(file, reader)
    except WsikitError:
        raise
    except MemoryError as error:
        raise WsikitError(f"{file} needs more memory than is free. It may be damaged.") from error
    except Exception as error:  # Every parser has errors of its own, and they may quote the file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise WsikitError(f"{file} cannot be opened: {error.strerror}.") from error
        raise damage.unparsable(file, error) from error
    used_mpp = forced_mpp or resolution.choose(reader.mpp, mpp)
    return Slide(file, reader, used_mpp, given_mpp=forced_mpp or assumed_mpp)


def _reopen(path: Path, mpp: Mpp | None, given_mpp: Mpp | None = None) -> Slide:
    """Open a slide that was pickled, with the resolution that it had."""
    return Slide(path, open_slide(path).reader, mpp, given_mpp)


copyreg.pickle(Slide, lambda slide: (_reopen, (slide.path.absolute(), slide.mpp, slide.given_mpp)))


def _open_reader(path: Path) -> Reader:
    """Return the reader for a file or a folder, local or remote."""
    if path.is_dir():
        return _open_folder(path)
    if path.exists() and not path.is_file():
        raise WsikitError(f"{path} is a pipe or a device, not a file. Save the slide as a file.")
    with path.open("rb") as file:
        head = file.read(table.HEAD_BYTES)
    if not head:
        raise WsikitError(f"{path} is empty. Copy it again.")
    _require_readable_kind(path, head)
    slide_format = table.format_of(inner_suffix(path.name), head)
    if isinstance(path, RemotePath):
        return _open_remote(path, slide_format)
    reader = table.load_opener(slide_format.opener)(path)
    if reader is None:
        raise _unreadable(path, slide_format, head)
    return reader


def _require_readable_kind(path: Path, head: bytes) -> None:
    """Refuse what the name or the first bytes rule out, before a remote file is fetched."""
    seems_packed = is_packed(path) or head.startswith(_PACKED_MAGIC)
    if seems_packed and not any(row.has_magic(head) for row in table.FORMATS):
        raise WsikitError(
            f"{path} is an archive or a compressed file, or is encrypted. Unpack it, or move it "
            "out of the folder."
        )
    suffix = inner_suffix(path.name)
    if suffix in UNREADABLE_SUFFIXES:
        raise WsikitError(f"{path} is a {suffix} file, which wsikit cannot read. {_CONVERT}")
    named = table.format_with_suffix(suffix)
    if named and named.known_by is table.KnownBy.LAST_SUFFIX and suffix != path.suffix.lower():
        raise WsikitError(f"{path} can only be read if its name ends in {suffix}. Rename it.")
    if path.name.lower() == MIRAX_INDEX:
        raise WsikitError(
            f"{path} is part of a MIRAX slide. Give {path.parent.name}.mrxs, which belongs beside "
            "its folder."
        )


def _unreadable(path: Path, slide_format: table.SlideFormat, head: bytes) -> WsikitError:
    """Return the error for a file that its format's opener did not take."""
    folder_name = slide_format.data_folder_name(path)
    if folder_name:
        return WsikitError(f"{path} needs its data folder, {folder_name}, beside it. Copy both.")
    kind = _unreadable_kind(head)
    if kind:
        return WsikitError(f"{path} is in {kind} format, which wsikit cannot read. {_CONVERT}")
    if head.startswith(b"version https://git-lfs"):
        return WsikitError(f"{path} is a Git LFS pointer, not the file. Run: git lfs pull")
    return WsikitError(f"{path} is not a slide or image that wsikit can read, or it is damaged.")


def _unreadable_kind(head: bytes) -> str | None:
    """Return the name of a well-known format that has no reader, if the first bytes show one."""
    for magic, kind in _UNREADABLE_MAGIC.items():
        if head.startswith(magic):
            return kind
    return "HEIF, AVIF or video" if head[4:8] == b"ftyp" else None


def _open_remote(path: RemotePath, slide_format: table.SlideFormat) -> Reader:
    """Read a remote file by ranges if its format and its server allow, and else from a copy."""
    if slide_format.range_opener and path.stat().has_ranges:
        reader = table.load_opener(slide_format.range_opener)(path)
        if reader is not None:
            return reader
    if path.stat().is_page:
        raise WsikitError(f"{path} is a web page, not a slide. Give the address of the file.")
    local = LocalCopy(path, cast(list[RemotePath], files_of(path, indexed=True)))
    try:
        reader = _open_reader(local.path)
    except WsikitError as error:
        # The user knows the file by its URL, and not by the path of the copy.
        error.args = (Message(template_of(error).replace(str(local.path), str(path))),)
        raise
    weakref.finalize(reader, local.close)
    return reader


def _open_folder(path: Path) -> Reader:
    """Open an OME-Zarr store, or a folder that holds one DICOM series."""
    if is_result(path):
        raise WsikitError(f"{path} is a wsikit result. Give the slide that it came from.")
    if is_zarr(path):
        return table.load_opener(table.OME_ZARR.opener)(path)
    slides = [file for file in find_slides(path) if not is_packed(file)]
    if len(slides) == 1 and is_dicom(slides[0]):
        return _open_reader(slides[0])
    raise WsikitError(f"{path} is a folder, not a slide. Give one of the slides in it.")
