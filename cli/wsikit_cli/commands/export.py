from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit_cli.display import progress_display
from wsikit_cli.options import Overwrite, option, switch

_FORMATS = (
    "csv, geojson, geojson-regions, ome-tiff, tiatoolbox, figure, web or corrections; for "
    "features, trident, clam, stamp or hdf5; for nuclei, csv, parquet, anndata, geojson, figure "
    "or web"
)


def export(
    result: Annotated[
        Path,
        typer.Argument(help="A result (.zarr), or a folder of results. For web, also a report's."),
    ],
    out: Annotated[Path, option("PATH", "The file to write, or a folder for a folder's results.")],
    format: Annotated[str | None, option("NAME", f"{_FORMATS}. By default, PATH's suffix.")] = None,
    size_mm: Annotated[
        str | None, option("W[xH]", "A figure's width, or its width and height. By default, 180.")
    ] = None,
    dpi: Annotated[int | None, option("N", "A figure's pixels per inch. By default, 300.")] = None,
    keep_names: Annotated[
        bool, switch("--keep-names", "For web: show names, ids and comments in place of codes.")
    ] = False,
    target_mpp: Annotated[
        float | None, option("X", "For web: the µm/px to zoom down to. By default, 0.5.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a result as a figure or a web page, or for a spreadsheet, QuPath or other tools."""
    size = None if size_mm is None else _sides(size_mm)
    with progress_display() as progress:
        wsikit.export(
            result,
            out,
            format,
            size_mm=size,
            dpi=dpi,
            keep_names=keep_names,
            target_mpp=target_mpp,
            overwrite=overwrite,
            progress=progress,
        )
    typer.echo(f"Wrote {out}")


def _sides(text: str) -> float | tuple[float, float]:
    width, separator, height = text.lower().replace("×", "x").partition("x")
    try:
        return (float(width), float(height)) if separator else float(width)
    except ValueError:
        raise UsageError(f"{Option('size_mm')} is like 180 or 180x120, not {text!r}.") from None
