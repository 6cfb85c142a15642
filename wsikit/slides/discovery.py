"""Find the slides and images in a folder, and nothing else."""

import json
import os
import zipfile
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.slides.dicom import is_dicom, series_id
from wsikit.slides.remote.paths import ZARR_MARKERS, RemotePath
from wsikit.slides.suffixes import (
    COMPANION_SUFFIXES,
    PICTURE_SUFFIXES,
    has_telling_suffix,
    inner_suffix,
    is_packed,
)

RUN_MARKER = "wsikit-run.json"
TILES_MARKER = "wsikit-tiles.json"
PROFILE_LEFT_OUT = ".icc-profile-left-out"
"""Beside the tiles of a slide that has a profile. It can be too large to go into each."""

TIFF_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
CZI_MAGIC = b"ZISRAWFILE"
JP2_MAGIC = b"\0\0\0\x0cjP  "
MIRAX_INDEX = "slidedat.ini"

_PICTURE_MAGIC = *TIFF_MAGIC, CZI_MAGIC, JP2_MAGIC, b"\xff\xd8\xff", b"\x89PNG"
_JUNK_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def find_slides(folder: Path) -> list[Path]:
    """Every slide or image under `folder`, sorted, with one path for a slide of many files.

    Slide types, archives, subfolders and links that cannot be read are included, so that opening
    them tells the user why. Hidden files and wsikit's own results are not. Links to folders are
    followed once.
    """
    found: list[Path] = []
    seen = set()
    pending = [folder]
    while pending:
        current = pending.pop()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        if is_zarr(current):
            found += [] if is_result(current) else [current]
        elif current == folder or not _is_file(current / TILES_MARKER):
            try:
                files, folders = _list(current)
            except OSError as error:
                if current == folder:
                    raise WsikitError(
                        f"{folder} cannot be listed: {error.strerror}. Check its permissions."
                    ) from error
                files, folders = [current], []
            found += files
            pending += reversed(folders)
    return sorted(found)


def is_zarr(path: Path) -> bool:
    if isinstance(path, RemotePath) and path.is_listable and path.is_dir():
        path.iterdir()  # One request answers for every name.
    return any(_is_file(path / name) for name in ZARR_MARKERS)


def is_result(path: Path) -> bool:
    """Whether this is a store that wsikit wrote."""
    try:
        return (
            path.is_dir()
            and "wsikit" in json.loads((path / "zarr.json").read_bytes())["attributes"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_file(path: Path) -> bool:
    """`Path.is_file` raises in a locked folder."""
    return path.is_file() if isinstance(path, RemotePath) else os.path.isfile(path)  # noqa: PTH113


def _entries(folder: Path) -> tuple[dict[str, bool], set[str]]:
    """Whether each name that is not hidden is a folder, and the links that lead nowhere."""
    if isinstance(folder, RemotePath):
        # A name may be empty, as in the key `a//b.svs`.
        children = [child for child in folder.glob("*") if not child.name.startswith(".")]
        return {child.name: child.is_dir() for child in children}, set()
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith(".")]
    # `os.path` answers False where `DirEntry` would raise, as for a link that leads in a circle.
    is_folder = {it.name: os.path.isdir(it) if it.is_symlink() else it.is_dir() for it in shown}  # noqa: PTH112
    return is_folder, {it.name for it in shown if it.is_symlink() and not os.path.exists(it)}  # noqa: PTH110


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    is_folder, dangling = _entries(folder)
    names = sorted(is_folder)
    parts = _parts_of_others(folder, names)
    files, folders, series = [], [], set()
    for name in names:
        path = folder / name
        if name.lower() in parts or name in _JUNK_FOLDERS:
            continue
        if is_folder[name]:
            folders.append(path)
        elif name in dangling and not path.suffix:  # Probably to a folder that is not mounted.
            files.append(path)
        elif is_dicom(path):
            if (identifier := series_id(path)) not in series:
                series.add(identifier)
                files.append(path)
        elif _may_hold_a_slide(path):
            files.append(path)
    return files, folders


def _may_hold_a_slide(path: Path) -> bool:
    """Go by the name, and by the first bytes where the name tells nothing."""
    suffix = inner_suffix(path.name)
    # A MIRAX data folder is only listed if its `.mrxs` file is gone.
    if suffix in PICTURE_SUFFIXES or path.name.lower() == MIRAX_INDEX:
        return True
    if is_packed(path):
        return suffix not in COMPANION_SUFFIXES and not _is_zip_of_companions(path)
    if has_telling_suffix(path) or not _is_file(path):
        return False
    try:
        with path.open("rb") as file:
            return file.read(16).startswith(_PICTURE_MAGIC)
    except OSError:
        return True


def _is_zip_of_companions(path: Path) -> bool:
    """Return whether this is a ZIP file of nothing but tables, outlines and the like."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            names = [member.filename for member in archive.infolist() if not member.is_dir()]
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False
    is_zarr_store = any(name.endswith(ZARR_MARKERS) for name in names)
    return not is_zarr_store and all(inner_suffix(name) in COMPANION_SUFFIXES for name in names)


def _parts_of_others(folder: Path, names: list[str]) -> set[str]:
    """Lower-case names that belong to another slide in this folder, or to wsikit's results."""
    parts = set()
    is_results = RUN_MARKER in names
    for name in names:
        stem, _, suffix = name.lower().rpartition(".")
        if suffix == "mrxs":
            parts.add(stem)
        elif suffix == "vsi":
            parts.add(f"_{stem}_")
        elif suffix in ("vms", "vmu"):
            parts |= named_in(folder / name) - {name.lower()}
        elif suffix == "zarr" and is_results and is_result(folder / name):
            parts.add(f"{stem}.png")
    return parts


def named_in(index: Path) -> set[str]:
    """The lower-case values of a Hamamatsu index. One that cannot be read fails when opened."""
    try:
        lines = index.read_text("latin-1").lower().splitlines()
    except OSError:
        return set()
    return {line.partition("=")[2].strip() for line in lines}
