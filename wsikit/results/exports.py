"""Write a result in another tool's format."""

import filecmp
from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np

from wsikit.atomic import replacing
from wsikit.errors import UsageError, suggest
from wsikit.results.annotation_store import write_annotation_store
from wsikit.results.correction_table import write_correction_table
from wsikit.results.geojson import write_regions, write_tiles
from wsikit.results.ome_tiff import write_ome_tiff
from wsikit.results.store import Result, open_result
from wsikit.spreadsheet import write_csv

_FEATURE_ROWS_AT_ONCE = 4096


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
            _WRITERS[format](open_result(result), draft)
        taken = out.exists() and out.stat().st_size and not filecmp.cmp(draft, out, shallow=False)
        if taken and not overwrite:
            raise UsageError(
                f"{out} exists and holds something else. Pass --overwrite to replace it."
            )


def _write_table(result: Result, path: Path) -> None:
    columns, values = result.measurements()
    boxes = result.grid.boxes_level0.round().astype(int)
    blank = [None] * len(columns)
    rows = (
        [*box.tolist(), *(row.astype(float).round(7).tolist() if readable else blank)]
        for box, row, readable in zip(boxes, values, result.readable, strict=True)
    )
    write_csv(path, ["minx", "miny", "width", "height", *columns], rows)


def _write_features(result: Result, path: Path) -> None:
    import h5py

    features, readable, source = result.features, result.readable, result.header.source
    with h5py.File(path, "w") as file:
        corners = result.grid.boxes_level0[readable, :2].round().astype(np.int64)
        side = round(result.grid.tile_level0[0])
        file.create_dataset("coords", data=corners).attrs.update(
            patch_level=0,
            patch_size=side,
            patch_size_level0=side,
            level0_width=source.size_level0[0],
            level0_height=source.size_level0[1],
            name=Path(source.name).stem,
        )
        table = file.create_dataset("features", (len(corners), features.shape[1]), "float32")
        table.attrs["encoder"] = result.header.provenance.model
        written = 0
        for start in range(0, len(readable), _FEATURE_ROWS_AT_ONCE):
            block = slice(start, start + _FEATURE_ROWS_AT_ONCE)
            rows = np.asarray(features[block])[readable[block]]
            table[written : written + len(rows)] = rows
            written += len(rows)


_WRITERS: dict[str, Callable[[Result, Path], None]] = {
    "csv": _write_table,
    "geojson": write_tiles,
    "geojson-regions": write_regions,
    "ome-tiff": write_ome_tiff,
    "tiatoolbox": write_annotation_store,
    "hdf5": _write_features,
}
_FORMATS = (*_WRITERS, "corrections")
_BY_SUFFIX = {
    ".csv": "csv",
    ".geojson": "geojson",
    ".tif": "ome-tiff",
    ".tiff": "ome-tiff",
    ".db": "tiatoolbox",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
}
