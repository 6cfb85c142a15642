"""Which writer a format has, and the file that it may replace."""

import filecmp
from collections.abc import Callable
from pathlib import Path

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.files.atomic import replacing
from wsikit.interface.messages import Option
from wsikit.results.exports.annotation_store import write_annotation_store
from wsikit.results.exports.csv_table import write_tile_table
from wsikit.results.exports.geojson import write_regions, write_tiles
from wsikit.results.exports.hdf5 import write_features, write_stamp, write_tensor, write_trident
from wsikit.results.exports.ome_tiff import write_ome_tiff
from wsikit.results.table import TileTable

_WRITERS: dict[str, Callable[[TileTable, Path], None]] = {
    "csv": write_tile_table,
    "geojson": write_tiles,
    "geojson-regions": write_regions,
    "ome-tiff": write_ome_tiff,
    "tiatoolbox": write_annotation_store,
    "hdf5": write_features,
    "trident": write_trident,
    "clam": write_features,
    "stamp": write_stamp,
}
_FORMATS = (*_WRITERS, "corrections")
_SUITED = {
    "probabilities": ("csv", "geojson", "geojson-regions", "ome-tiff", "tiatoolbox"),
    "clusters": ("csv", "geojson", "geojson-regions", "ome-tiff", "tiatoolbox"),
    "attention": ("csv", "geojson", "ome-tiff", "tiatoolbox"),
    "evidence": ("csv", "geojson", "ome-tiff", "tiatoolbox"),
    "values": ("csv", "geojson", "ome-tiff", "tiatoolbox"),
    "features": ("hdf5", "trident", "clam", "stamp"),
}
_BY_SUFFIX = {
    ".csv": "csv",
    ".geojson": "geojson",
    ".tif": "ome-tiff",
    ".tiff": "ome-tiff",
    ".db": "tiatoolbox",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".pt": "clam",
}
_ENDINGS = {"geojson": ".geojson", "geojson-regions": ".geojson", "ome-tiff": ".ome.tif"}
_ENDINGS |= {"csv": ".csv", "tiatoolbox": ".db"}
_NO_PLACE = {
    "none": "does not say where its tiles lie",
    "um": (
        f"places its tiles in µm. Classify it again with the slide's {Option('mpp')}, and "
        f"{Option('overwrite', True)}"
    ),
}


def choose_format(out: Path, format: str | None) -> str:
    format = (format or _BY_SUFFIX.get(out.suffix.lower(), "")).lower()
    if format not in _FORMATS:
        problem = (
            f"There is no format '{format}'" if format else f"{out} needs a {Option('format')}"
        )
        raise UsageError(f"{problem}. {suggest(format, _FORMATS)}")
    return format


def export_table(table: TileTable, out: Path, format: str | None, overwrite: bool) -> None:
    if (format := choose_format(out, format)) not in (suited := _SUITED[table.header.kind]):
        raise UsageError(
            f"{table.title} holds {table.header.kind}, which the format {format} cannot show. "
            f"Choose from: {', '.join(suited)}."
        )
    coordinates = table.header.source.coordinates
    if coordinates != "level0" and format != "csv" and (coordinates, format) != ("um", "ome-tiff"):
        raise WsikitError(
            f"{table.title} cannot be laid over its slide, because the feature file "
            f"{_NO_PLACE[coordinates]}."
        )
    write = write_tensor if (format, out.suffix.lower()) == ("clam", ".pt") else _WRITERS[format]
    write_file(out, lambda draft: write(table, draft), overwrite)


def is_file_name(out: Path) -> bool:
    return out.is_file() or (out.suffix.lower() in _BY_SUFFIX and not out.is_dir())


def files_for(name: str, format: str) -> list[Path]:
    """Where a slide goes in a folder of this format."""
    if format == "clam":
        return [Path("h5_files", f"{name}.h5"), Path("pt_files", f"{name}.pt")]
    return [Path(name + _ENDINGS.get(format, ".h5"))]


def write_file(out: Path, write: Callable[[Path], None], overwrite: bool) -> None:
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Give {Option('out')} the name of a file.")
    with replacing(out) as draft:
        write(draft)
        taken = out.exists() and out.stat().st_size and not filecmp.cmp(draft, out, shallow=False)
        if taken and not overwrite:
            raise UsageError(
                f"{out} exists and holds something else. Pass {Option('overwrite', True)} to "
                "replace it."
            )
