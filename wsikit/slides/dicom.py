"""Recognise DICOM files, and group them into the series that make a slide each."""

from pathlib import Path
from typing import Any

from wsikit.errors import StorageError

_SERIES_TAG = 0x0020000E


def is_dicom(path: Path) -> bool:
    """By its suffix, or by its magic where it is named by a number, as archives do."""
    if path.name.startswith(".") or path.name == "DICOMDIR":
        return False
    if path.suffix.lower() in (".dcm", ".dicom"):
        return True
    if path.suffix and not path.suffix[1:].isdigit():
        return False
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def series_id(file: Path) -> str:
    """A damaged file is a series of its own, so that it is reported."""
    import pydicom

    try:
        # pydicom inflates such a file whole, and OpenSlide cannot read it.
        with file.open("rb") as stream:
            pydicom.filereader.read_preamble(stream, False)
            meta = pydicom.filereader.read_dataset(
                stream, False, True, stop_when=lambda tag, *_: tag.group != 2
            )
        if meta.TransferSyntaxUID.is_deflated:
            return str(file)
        header = read_until(file, _SERIES_TAG + 1)[0]
        # The raw bytes: pydicom would print a value that is not a valid UID.
        return repr(header.get_item("SeriesInstanceUID").value)
    except StorageError:
        raise
    except Exception:
        return str(file)


def read_until(file: Path, tag: int) -> tuple[Any, int]:
    """The header before a tag, and where that ends. Its last parts can take seconds to parse."""
    import pydicom

    with file.open("rb") as stream:
        header = pydicom.filereader.read_partial(stream, lambda found, *_: found >= tag)
        return header, stream.tell()


def dicom_series(file: Path) -> list[Path]:
    """The files beside a DICOM file that belong to its series, itself included."""
    series = series_id(file)
    siblings = sorted(filter(is_dicom, file.parent.glob("*")))
    return [other for other in siblings if other == file or series_id(other) == series]
