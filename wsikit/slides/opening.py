"""Choose the reader for a file."""

import copyreg
import errno
import os
import weakref
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import cast

from wsikit.errors import WsikitError
from wsikit.interface.keywords import public
from wsikit.interface.messages import Message, template_of
from wsikit.slides import resolution
from wsikit.slides.dicom import is_dicom
from wsikit.slides.discovery import (
    CZI_MAGIC,
    JP2_MAGIC,
    MIRAX_INDEX,
    TIFF_MAGIC,
    find_slides,
    is_result,
    is_zarr,
)
from wsikit.slides.fingerprint import files_of
from wsikit.slides.focus import sharpest_plane
from wsikit.slides.formats import damage
from wsikit.slides.formats.image import IMAGE_MAGIC, open_image
from wsikit.slides.reader import Mpp, Reader
from wsikit.slides.remote.paths import RemotePath, as_path
from wsikit.slides.slide import Slide
from wsikit.slides.suffixes import UNREADABLE_SUFFIXES, inner_suffix, is_packed

# As plain TIFF these would open on a preview, or with their tiles out of place.
_VENDOR_TIFF_SUFFIXES = ".ndpi", ".scn", ".bif"
# These are known by their names alone, and the first two would open on a preview.
_NAMED_SUFFIXES = ".mrxs", ".vsi", ".vms", ".vmu", ".isyntax", ".czi"
_PACKED_MAGIC = b"PK\3\4", b"\x1f\x8b"
_OTHER_KINDS = {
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
    assumed, forced = (
        None if it is None else resolution.from_user(it) for it in (mpp, override_mpp)
    )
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
    return Slide(file, reader, forced or resolution.choose(reader.mpp, mpp), forced or assumed)


def _reopen(path: Path, mpp: Mpp | None, given_mpp: Mpp | None = None) -> Slide:
    return Slide(path, open_slide(path).reader, mpp, given_mpp)


copyreg.pickle(Slide, lambda slide: (_reopen, (slide.path.absolute(), slide.mpp, slide.given_mpp)))


def _open_reader(path: Path) -> Reader:
    """Go by the content, not the name. Each reader is imported only when it is needed."""
    if path.is_dir():
        return _open_folder(path)
    if path.exists() and not path.is_file():
        raise WsikitError(f"{path} is a pipe or a device, not a file. Save the slide as a file.")
    with path.open("rb") as file:
        magic = file.read(132)
    if not magic:
        raise WsikitError(f"{path} is empty. Copy it again.")
    _require_readable_kind(path, magic)
    suffix = inner_suffix(path.name)
    if isinstance(path, RemotePath):
        return _open_remote(path, magic)
    # A .vsi file is a TIFF of a preview, and a .mrxs file a JPEG of one: neither is the slide.
    if suffix in (".vsi", ".isyntax") or (suffix == ".czi" and magic.startswith(CZI_MAGIC)):
        return _open_vendor(path)
    if magic.startswith(IMAGE_MAGIC) and suffix != ".mrxs":
        return open_image(path, magic)
    if magic.startswith(JP2_MAGIC):
        from wsikit.slides.formats.jp2 import Jp2Reader

        return Jp2Reader(path)

    # A DICOM file may begin as a TIFF does.
    if magic[128:] == b"DICM":
        from wsikit.slides.formats.dicom.reader import open_dicom

        return open_dicom(path)

    from wsikit.slides.formats.scanner import OpenSlideReader, vendor_of

    vendor = vendor_of(path)
    if magic.startswith(TIFF_MAGIC) and vendor in (None, "aperio", "generic-tiff"):
        from wsikit.slides.formats.tiff import open_tiff

        if vendor or suffix not in _VENDOR_TIFF_SUFFIXES:
            return open_tiff(path)
    if vendor:
        return OpenSlideReader(path)
    if suffix == ".mrxs":
        raise WsikitError(f"{path} needs its data folder, {path.stem}, beside it. Copy both.")
    kinds = [kind for start, kind in _OTHER_KINDS.items() if magic.startswith(start)]
    if kinds or magic[4:8] == b"ftyp":
        kind = kinds[0] if kinds else "HEIF, AVIF or video"
        raise WsikitError(f"{path} is in {kind} format, which wsikit cannot read. {_CONVERT}")
    if magic.startswith(b"version https://git-lfs"):
        raise WsikitError(f"{path} is a Git LFS pointer, not the file. Run: git lfs pull")
    raise WsikitError(f"{path} is not a slide or image that wsikit can read, or it is damaged.")


def _require_readable_kind(path: Path, magic: bytes) -> None:
    """Refuse what the name or the first bytes rule out, before a remote file is fetched."""
    suffix = inner_suffix(path.name)
    is_picture = magic.startswith((*TIFF_MAGIC, *IMAGE_MAGIC)) or magic[128:] == b"DICM"
    if not is_picture and (is_packed(path) or magic.startswith(_PACKED_MAGIC)):
        raise WsikitError(
            f"{path} is an archive or a compressed file. Unpack it, or move it out of the folder."
        )
    if suffix in UNREADABLE_SUFFIXES:
        raise WsikitError(f"{path} is a {suffix} file, which wsikit cannot read. {_CONVERT}")
    if suffix in _NAMED_SUFFIXES and suffix != path.suffix.lower():
        raise WsikitError(f"{path} can only be read if its name ends in {suffix}. Rename it.")
    if path.name.lower() == MIRAX_INDEX:
        raise WsikitError(
            f"{path} is part of a MIRAX slide. Give {path.parent.name}.mrxs, which belongs beside "
            "its folder."
        )


def _open_vendor(path: Path) -> Reader:
    """OpenSlide reads a CZI that is not JPEG XR, and keeps its scenes in their true places."""
    from openslide import OpenSlideError

    from wsikit.slides.formats.scanner import OpenSlideReader
    from wsikit.slides.formats.vendors import open_vendor

    if path.suffix.lower() == ".czi":
        with suppress(WsikitError, OpenSlideError):
            return OpenSlideReader(path)
    return open_vendor(path)


def _open_remote(path: RemotePath, magic: bytes) -> Reader:
    """By ranges if wsikit decodes it, and from a copy if another library does."""
    from wsikit.slides.formats.tiff import needs_local_file, open_tiff
    from wsikit.slides.remote.copies import LocalCopy

    is_tiff = magic.startswith(TIFF_MAGIC) and magic[128:] != b"DICM"
    is_ours = is_tiff and inner_suffix(path.name) not in (*_VENDOR_TIFF_SUFFIXES, ".avs", ".vsi")
    if is_ours and path.stat().has_ranges and not needs_local_file(path):
        return open_tiff(path)
    if path.stat().is_page:
        raise WsikitError(f"{path} is a web page, not a slide. Give the address of the file.")
    local = LocalCopy(path, cast(list[RemotePath], files_of(path, indexed=True)))
    try:
        reader = _open_reader(local.path)
    except WsikitError as error:
        error.args = (Message(template_of(error).replace(str(local.path), str(path))),)
        raise
    weakref.finalize(reader, local.close)
    return reader


def _open_folder(path: Path) -> Reader:
    if is_result(path):
        raise WsikitError(f"{path} is a wsikit result. Give the slide that it came from.")
    if is_zarr(path):
        from wsikit.slides.formats.zarr.reader import open_zarr

        return open_zarr(path)
    slides = [file for file in find_slides(path) if not is_packed(file)]
    if len(slides) == 1 and is_dicom(slides[0]):
        return _open_reader(slides[0])
    raise WsikitError(f"{path} is a folder, not a slide. Give one of the slides in it.")
