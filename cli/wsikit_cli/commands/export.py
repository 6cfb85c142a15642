from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli.options import Overwrite, option

_FORMATS = "csv, geojson, geojson-regions, ome-tiff, tiatoolbox, hdf5 or corrections"


def export(
    result: Annotated[
        Path,
        typer.Argument(help="A result (.zarr). For corrections, also a folder of results."),
    ],
    out: Annotated[Path, option("FILE", "The file to write.")],
    format: Annotated[str | None, option("NAME", f"{_FORMATS}. By default, FILE's suffix.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a result for a spreadsheet, QuPath, TIAToolbox, CLAM, TRIDENT or training."""
    wsikit.export(result, out, format, overwrite=overwrite)
    typer.echo(f"Wrote {out}")
