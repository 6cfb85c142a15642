"""Find the slides and images in a folder, and nothing else."""

import json
import os
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.slides.formats import table
from wsikit.slides.formats.dicom.series import is_dicom, parts_of_split_series, series_id
from wsikit.slides.formats.suffixes import (
    COMPANION_SUFFIXES,
    PICTURE_SUFFIXES,
    has_telling_suffix,
    inner_suffix,
    is_packed,
    may_be_renamed_slide,
)
from wsikit.slides.remote.paths import ZARR_MARKERS, RemotePath

RUN_MARKER = "wsikit-run.json"
TILES_MARKER = "wsikit-tiles.json"
PROFILE_LEFT_OUT = ".icc-profile-left-out"
"""A file beside the tiles of a slide whose ICC profile they lack. It can be too large for each."""

MIRAX_INDEX = "slidedat.ini"
_JUNK_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


@dataclass
class SearchNotes:
    """What a search has met, for a caller that goes on when one slide fails."""

    refused: dict[Path, WsikitError] = field(default_factory=dict)
    """The files among those found that would open, and give a wrong answer."""
    other_files: int = 0
    """How many files were skipped, as neither a slide nor a part of one."""


def find_slides(folder: Path, notes: SearchNotes | None = None) -> list[Path]:
    """Return every slide or image under `folder`, sorted, with one path for a slide of many files.

    Slide types, archives, subfolders and links that cannot be read are included, so that opening
    them tells the user why. Hidden files and wsikit's own results are not. Links to folders are
    followed once. A DICOM series that is spread over several folders is refused, or else put in
    `notes`.
    """
    slides = []
    seen = set()
    pending = [folder]
    while pending:
        current = pending.pop()
        resolved = current.resolve()
        if resolved in seen:
            continue
        seen.add(resolved)
        if is_zarr(current):
            if not is_result(current):
                slides.append(current)
            continue
        if current != folder and _is_file(current / TILES_MARKER):
            continue
        try:
            files, subfolders = _slides_and_subfolders(current, notes or SearchNotes())
        except OSError as error:
            if current == folder:
                raise WsikitError(
                    f"{folder} cannot be listed: {error.strerror}. Check its permissions."
                ) from error
            slides.append(current)
            continue
        slides += files
        pending += reversed(subfolders)
    refused = parts_of_split_series(filter(is_dicom, slides))
    if notes is not None:
        notes.refused |= refused
    elif refused:
        raise next(iter(refused.values()))
    return sorted(slides)


def is_zarr(path: Path) -> bool:
    """Return whether a folder is a Zarr store: a slide, or one of wsikit's results."""
    if isinstance(path, RemotePath) and path.is_listable and path.is_dir():
        path.iterdir()  # One request answers for every name.
    return any(_is_file(path / name) for name in ZARR_MARKERS)


def is_result(path: Path) -> bool:
    """Return whether a folder is a store that wsikit wrote."""
    try:
        return (
            path.is_dir()
            and "wsikit" in json.loads((path / "zarr.json").read_bytes())["attributes"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_file(path: Path) -> bool:
    """Return whether a path is a file. Unlike `Path.is_file`, do not raise in a locked folder."""
    return path.is_file() if isinstance(path, RemotePath) else os.path.isfile(path)  # noqa: PTH113


def _entries(folder: Path) -> tuple[dict[str, bool], set[str]]:
    """Return whether each name that is not hidden is a folder, and the links that lead nowhere."""
    if isinstance(folder, RemotePath):
        # A name may be empty, as in the key `a//b.svs`.
        children = [child for child in folder.glob("*") if not child.name.startswith(".")]
        return {child.name: child.is_dir() for child in children}, set()
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    is_folder = {}
    dangling = set()
    for entry in visible:
        if not entry.is_symlink():
            is_folder[entry.name] = entry.is_dir()
            continue
        # `os.path` answers False where `DirEntry` would raise, as for a link in a circle.
        is_folder[entry.name] = os.path.isdir(entry)  # noqa: PTH112
        if not os.path.exists(entry):  # noqa: PTH110
            dangling.add(entry.name)
    return is_folder, dangling


def _slides_and_subfolders(folder: Path, notes: SearchNotes) -> tuple[list[Path], list[Path]]:
    """Return the files of one folder that may be slides, and the subfolders to search."""
    is_folder, dangling = _entries(folder)
    names = sorted(is_folder)
    parts = _parts_of_others(folder, names)
    files = []
    subfolders = []
    seen_series = set()
    for name in names:
        path = folder / name
        if name.lower() in parts or name in _JUNK_FOLDERS:
            continue
        if is_folder[name]:
            subfolders.append(path)
        elif name in dangling and not path.suffix:  # Probably to a folder that is not mounted.
            files.append(path)
        elif is_dicom(path):
            series = series_id(path)
            if series not in seen_series:
                seen_series.add(series)
                files.append(path)
        elif _may_hold_a_slide(path):
            files.append(path)
        elif RUN_MARKER not in is_folder:
            notes.other_files += 1
    return files, subfolders


def _may_hold_a_slide(path: Path) -> bool:
    """Return whether to list a file: by its name, or by its first bytes if the name is no help."""
    suffix = inner_suffix(path.name)
    # A MIRAX data folder is only listed if its `.mrxs` file is gone.
    if suffix in PICTURE_SUFFIXES or path.name.lower() == MIRAX_INDEX:
        return True
    if is_packed(path):
        return suffix not in COMPANION_SUFFIXES and not _is_zip_of_companions(path)
    is_settled = has_telling_suffix(path) and not may_be_renamed_slide(path)
    if is_settled or not _is_file(path):
        return False
    try:
        with path.open("rb") as file:
            return table.starts_as_a_picture(file.read(table.HEAD_BYTES))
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
    """Return the lower-case names that belong to a slide in this folder, or to wsikit's results."""
    parts = set()
    is_results = RUN_MARKER in names
    for name in names:
        stem, dot, ending = name.lower().rpartition(".")
        slide_format = table.format_with_suffix(dot + ending)
        if slide_format and slide_format.data_folder:
            parts.add(slide_format.data_folder.format(stem=stem))
        elif slide_format and slide_format.is_index:
            parts |= named_in(folder / name) - {name.lower()}
        elif ending == "zarr" and is_results and is_result(folder / name):
            parts.add(f"{stem}.png")
    return parts


def named_in(index: Path) -> set[str]:
    """Return the lower-case values of an index. One that cannot be read fails when it is opened."""
    try:
        lines = index.read_text("latin-1").lower().splitlines()
    except OSError:
        return set()
    return {line.partition("=")[2].strip() for line in lines}
