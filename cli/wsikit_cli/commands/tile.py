from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli.display import progress_display
from wsikit_cli.options import Mpp, Overlap


def tile(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Slides, images, folders or tables.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the tiles go.")] = Path(
        "wsikit-tiles"
    ),
    tile_size: Annotated[
        int, typer.Option(metavar="PX", min=1, help="Tile side, at the working resolution.")
    ] = 224,
    overlap: Overlap = 0,
    target_mpp: Annotated[
        float | None, typer.Option(metavar="X", help="µm/px of the tiles.  [default: 0.5]")
    ] = None,
    mpp: Mpp = None,
    outside: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Class of the tissue outside all outlines.")
    ] = None,
    image_format: Annotated[
        str, typer.Option("--format", metavar="png|jpg", help="File type of the tiles.")
    ] = "png",
) -> None:
    """Write the tissue's tiles as images, with a table of them for train."""
    from wsikit.pipeline.tiles import TABLE, write_tiles

    with progress_display() as progress:
        outcomes = write_tiles(
            inputs,
            out,
            tile_px=tile_size,
            overlap_px=overlap,
            target_mpp=target_mpp,
            mpp=mpp,
            outside=outside,
            image_format=image_format,
            progress=progress,
        )
    for outcome in outcomes:
        typer.echo(f"{outcome.name}: {outcome.status}, {outcome.tiles:,} tiles")
        if outcome.error:
            typer.echo(f"Error: {outcome.error}", err=True)
    total = sum(outcome.tiles for outcome in outcomes)
    typer.echo(f"{total:,} tiles are listed in {out / TABLE}" if total else "No tile was written.")
    if any(outcome.error for outcome in outcomes):
        raise typer.Exit(1)
