"""The table of formats: how each is recognised, which files it has, and what opens it.

Searching, opening, fingerprints, remote copies and the lists of suffixes all follow this table.
A new format is a module with a `Reader`, and a row of `FORMATS`. A row names its reader as text,
so that no library is imported until a file needs it.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

HEAD_BYTES = 132
"""How much of the start of a file is read to recognise it."""

TIFF_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"


class KnownBy(Enum):
    """What a file must have, besides any magic bytes, to be of a format."""

    CONTENT = auto()
    """Nothing: it may have any name."""
    SUFFIX = auto()
    """One of the format's suffixes, though `.bak` or the like may follow."""
    LAST_SUFFIX = auto()
    """A name that ends in one of the format's suffixes, since its library goes by that."""


@dataclass(frozen=True)
class SlideFormat:
    """One row of the table.

    An opener is `module:function`, with the module under `wsikit.slides.formats`. The function
    takes a path and returns a `Reader`, or None for a file that turns out not to be its own.
    """

    name: str
    suffixes: tuple[str, ...]
    opener: str
    magic: tuple[bytes, ...] = ()
    """The bytes that a file starts with: any one of these."""
    magic_offset: int = 0
    has_weak_magic: bool = False
    """Whether other files start the same way, so that a search must go by the suffix."""
    known_by: KnownBy = KnownBy.CONTENT
    range_opener: str | None = None
    """An opener that reads a remote file by ranges. With none, the file is copied first."""
    is_plain_image: bool = False
    """Whether it is a format for tiles and photographs, and not one for slides."""
    data_folder: str | None = None
    """The name of the folder beside the file that holds its pixels, with `{stem}` in it."""
    is_index: bool = False
    """Whether the file is text that names the files beside it which hold its pixels."""
    is_series: bool = False
    """Whether a slide is several files of this format."""

    @property
    def has_many_files(self) -> bool:
        return self.data_folder is not None or self.is_index or self.is_series

    def has_magic(self, head: bytes) -> bool:
        """Return whether the first bytes of a file are those of this format."""
        return head.startswith(self.magic, self.magic_offset)

    def fits(self, suffix: str, head: bytes) -> bool:
        """Return whether a file with this suffix and these first bytes may be of this format."""
        if self.known_by is not KnownBy.CONTENT and suffix not in self.suffixes:
            return False
        return not self.magic or self.has_magic(head)

    def data_folder_name(self, path: Path) -> str | None:
        """Return the name of the folder that belongs beside a file, if the format has one."""
        return self.data_folder.format(stem=path.stem) if self.data_folder else None


# The rows that other modules need by name.
VSI = SlideFormat(
    "Olympus VSI",
    (".vsi",),
    "vendors:open_vsi",
    known_by=KnownBy.LAST_SUFFIX,
    data_folder="_{stem}_",
)
DICOM = SlideFormat(
    "DICOM",
    (".dcm", ".dicom"),
    "dicom.reader:open_dicom",
    magic=(b"DICM",),
    magic_offset=128,
    is_series=True,
)
TIFF = SlideFormat(
    "TIFF",
    (".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"),
    "tiff.opening:open_tiff",
    magic=TIFF_MAGIC,
    range_opener="tiff.opening:open_by_ranges",
)
JPEG = SlideFormat(
    "JPEG", (".jpg", ".jpeg"), "image:open_image", magic=(b"\xff\xd8\xff",), is_plain_image=True
)
PNG = SlideFormat("PNG", (".png",), "image:open_image", magic=(b"\x89PNG",), is_plain_image=True)
BMP = SlideFormat(
    "BMP", (".bmp",), "image:open_image", magic=(b"BM",), has_weak_magic=True, is_plain_image=True
)
WEBP = SlideFormat(
    "WebP",
    (".webp",),
    "image:open_image",
    magic=(b"RIFF",),
    has_weak_magic=True,
    is_plain_image=True,
)

FORMATS = (
    # A .vsi file is itself a TIFF, of a preview.
    VSI,
    SlideFormat(
        "Philips iSyntax", (".isyntax",), "vendors:open_isyntax", known_by=KnownBy.LAST_SUFFIX
    ),
    SlideFormat(
        "Zeiss CZI",
        (".czi",),
        "vendors:open_czi",
        magic=(b"ZISRAWFILE",),
        known_by=KnownBy.LAST_SUFFIX,
    ),
    SlideFormat("JPEG 2000", (".jp2",), "jp2:Jp2Reader", magic=(b"\0\0\0\x0cjP  ",)),
    # A DICOM file may begin as a TIFF does.
    DICOM,
    # As plain TIFF these would open on a preview, or with their tiles out of place.
    SlideFormat(
        "Hamamatsu, Leica and Ventana TIFF",
        (".ndpi", ".scn", ".bif"),
        "tiff.opening:open_scanner_tiff",
        magic=TIFF_MAGIC,
        known_by=KnownBy.SUFFIX,
    ),
    # Only OpenSlide can tell what this is, so it is never read by ranges.
    SlideFormat(
        "ARGOS", (".avs",), "tiff.opening:open_tiff", magic=TIFF_MAGIC, known_by=KnownBy.SUFFIX
    ),
    TIFF,
    # A .mrxs file is itself a JPEG, of a preview.
    SlideFormat(
        "MIRAX",
        (".mrxs",),
        "scanner:open_with_openslide",
        known_by=KnownBy.LAST_SUFFIX,
        data_folder="{stem}",
    ),
    JPEG,
    PNG,
    BMP,
    WEBP,
    SlideFormat(
        "Hamamatsu VMS and VMU",
        (".vms", ".vmu"),
        "scanner:open_with_openslide",
        known_by=KnownBy.LAST_SUFFIX,
        is_index=True,
    ),
    # This fits every file, so it stays last.
    SlideFormat("Others that OpenSlide reads", (".svslide",), "scanner:open_with_openslide"),
)
"""The formats of files. A file is of the first that fits it."""

OME_ZARR = SlideFormat("OME-Zarr", (".zarr",), "zarr.reader:open_zarr")
"""The one format that is a folder. `discovery.is_zarr` knows it by the files in it."""

_BY_SUFFIX = {suffix: row for row in FORMATS for suffix in row.suffixes}


def format_of(suffix: str, head: bytes) -> SlideFormat:
    """Return the format of a file, given its lower-case suffix and its first `HEAD_BYTES`."""
    return next(row for row in FORMATS if row.fits(suffix, head))


def format_with_suffix(suffix: str) -> SlideFormat | None:
    """Return the format that a suffix belongs to, if any."""
    return _BY_SUFFIX.get(suffix.lower())


def starts_as_a_picture(head: bytes) -> bool:
    """Return whether its first bytes alone show that a file is a whole slide or image."""
    return any(row.has_magic(head) for row in FORMATS if not (row.has_weak_magic or row.is_series))


def load_opener(opener: str) -> Callable[[Path], Any]:
    """Import the function that a row names."""
    return pkgutil.resolve_name(f"{__package__}.{opener}")
