"""What a file's name says about its content."""

from pathlib import Path

from wsikit.slides.formats.table import FORMATS, OME_ZARR

IMAGE_SUFFIXES = frozenset(
    suffix for row in FORMATS if row.is_plain_image for suffix in row.suffixes
)
SLIDE_SUFFIXES = frozenset(
    suffix for row in FORMATS if not row.is_plain_image for suffix in row.suffixes
)
SLIDE_ENDINGS = (
    ".ome.tif",
    ".ome.tiff",
    ".ome.zarr",
    *OME_ZARR.suffixes,
    *SLIDE_SUFFIXES,
    *IMAGE_SUFFIXES,
)
"""What may follow the stem in the name of a slide or an image, with the double endings first."""
UNREADABLE_SUFFIXES = frozenset(
    {".i2syntax", ".kfb", ".sdpc", ".tmap", ".mds", ".mdsx", ".ndpis"}
    | {".nd2", ".lif", ".oib", ".oir", ".zvi", ".ims", ".heic", ".heif", ".avif", ".jxl"}
    | {".gif", ".j2k", ".ppm", ".psd"}
).difference(IMAGE_SUFFIXES, SLIDE_SUFFIXES)
"""Pictures that have no reader. They are listed as failed, so that none is passed over unseen."""
PICTURE_SUFFIXES = IMAGE_SUFFIXES | SLIDE_SUFFIXES | UNREADABLE_SUFFIXES
PACKED_SUFFIXES = frozenset(
    {".zip", ".tar", ".tgz", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".lz4"}
    | {".gpg", ".pgp", ".age", ".enc", ".c4gh"}
)
COPY_SUFFIXES = frozenset(
    {".bak", ".backup", ".old", ".orig", ".copy", ".tmp"}
    | {".part", ".partial", ".filepart", ".crdownload", ".download"}
)
"""What backups and unfinished downloads add to a name."""
COMPANION_SUFFIXES = frozenset(
    {".csv", ".tsv", ".txt", ".xls", ".xlsx", ".json", ".geojson", ".xml", ".ndpa", ".qpdata"}
    | {".h5", ".hdf5", ".pt", ".npy", ".npz", ".parquet", ".html", ".md", ".pdf", ".log", ".md5"}
    | {".ovr", ".db", ".ini", ".py", ".yaml"}
)
"""Tables, outlines, features and the like, which lie among slides and are never one."""


def has_telling_suffix(path: Path) -> bool:
    """Return whether the name settles what a file is, so that a search need not open it."""
    suffix = path.suffix.lower()
    return suffix in PICTURE_SUFFIXES or suffix in COMPANION_SUFFIXES or is_packed(path)


def may_be_renamed_slide(path: Path) -> bool:
    """Return whether a name is a slide's with a companion's suffix added, as in `a.svs.txt`.

    GDAL's `.ovr` is a picture too, but only a smaller copy of the slide beside it.
    """
    added = path.suffix.lower()
    is_after_slide = inner_suffix(path.stem) in SLIDE_SUFFIXES | {".tif", ".tiff"}
    return is_after_slide and added in COMPANION_SUFFIXES and added != ".ovr"


def is_packed(path: Path) -> bool:
    """Return whether the name is that of an archive, or of a compressed or encrypted file."""
    return path.suffix.lower().strip() in PACKED_SUFFIXES


def inner_suffix(name: str) -> str:
    """Return the lower-case suffix under what was added to a name: `.svs` for `a.SVS.bak `."""
    _, *endings = name.lower().rstrip(" .~").split(".")
    for ending in reversed(endings):
        suffix = f".{ending.strip()}"
        if suffix not in PACKED_SUFFIXES and suffix not in COPY_SUFFIXES:
            return suffix
    return ""
