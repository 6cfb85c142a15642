"""Write a result in another tool's format."""

import filecmp
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from wsikit.atomic import replacing
from wsikit.errors import UsageError, suggest
from wsikit.keywords import public
from wsikit.results.corrections.table import write_correction_table
from wsikit.results.exports.annotation_store import write_annotation_store
from wsikit.results.exports.csv_table import write_tile_table
from wsikit.results.exports.geojson import write_regions, write_tiles
from wsikit.results.exports.hdf5 import write_features
from wsikit.results.exports.ome_tiff import write_ome_tiff
from wsikit.results.store import Result, open_result


@public
def export(
    result: str | PathLike[str],
    out: str | PathLike[str],
    format: str | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write the result in a format, or else in the one that `out`'s suffix names.

    For the format `corrections`, `result` may also be a folder of results.
    """
    out = Path(out)
    format = (format or _BY_SUFFIX.get(out.suffix.lower(), "")).lower()
    if format not in _FORMATS:
        problem = f"There is no format '{format}'" if format else f"{out} needs a --format"
        raise UsageError(f"{problem}. {suggest(format, _FORMATS)}")
    if out.is_dir():
        raise UsageError(f"{out} is a folder. Give --out the name of a file.")
    with replacing(out) as draft:
        if format == "corrections":
            write_correction_table(Path(result), draft)
        else:
            _WRITERS[format](_open_for(format, Path(result)), draft)
        taken = out.exists() and out.stat().st_size and not filecmp.cmp(draft, out, shallow=False)
        if taken and not overwrite:
            raise UsageError(
                f"{out} exists and holds something else. Pass --overwrite to replace it."
            )


def _open_for(format: str, path: Path) -> Result:
    if path.suffix != ".zarr" and (store := min(path.glob("[!.]*.zarr"), default=None)):
        raise UsageError(f"{path} is a folder of results. Name one of them, such as {store}.")
    result = open_result(path)
    if format not in (suited := _SUITED[result.header.kind]):
        raise UsageError(
            f"{path} holds {result.header.kind}, which the format {format} cannot show. "
            f"Choose from: {', '.join(suited)}."
        )
    return result


_WRITERS: dict[str, Callable[[Result, Path], None]] = {
    "csv": write_tile_table,
    "geojson": write_tiles,
    "geojson-regions": write_regions,
    "ome-tiff": write_ome_tiff,
    "tiatoolbox": write_annotation_store,
    "hdf5": write_features,
}
_FORMATS = (*_WRITERS, "corrections")
_SUITED = {
    "probabilities": ("csv", "geojson", "geojson-regions", "ome-tiff", "tiatoolbox"),
    "attention": ("csv", "geojson", "ome-tiff", "tiatoolbox"),
    "values": ("csv", "geojson", "ome-tiff", "tiatoolbox"),
    "features": ("hdf5",),
}
_BY_SUFFIX = {
    ".csv": "csv",
    ".geojson": "geojson",
    ".tif": "ome-tiff",
    ".tiff": "ome-tiff",
    ".db": "tiatoolbox",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
}
