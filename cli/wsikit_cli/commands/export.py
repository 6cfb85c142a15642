from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli.display import progress_display
from wsikit_cli.options import Overwrite, option

_FORMATS = (
    "csv, geojson, geojson-regions, ome-tiff, tiatoolbox or corrections; for features, trident, "
    "clam, stamp or hdf5"
)


def export(
    result: Annotated[
        Path,
        typer.Argument(help="A result (.zarr), or a folder of results."),
    ],
    out: Annotated[Path, option("PATH", "The file to write, or a folder for a folder's results.")],
    format: Annotated[str | None, option("NAME", f"{_FORMATS}. By default, PATH's suffix.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a result for a spreadsheet, QuPath, TIAToolbox, CLAM, TRIDENT, STAMP or training."""
    with progress_display() as progress:
        wsikit.export(result, out, format, overwrite=overwrite, progress=progress)
    typer.echo(f"Wrote {out}")
