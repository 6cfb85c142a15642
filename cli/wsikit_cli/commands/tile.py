from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit.interface.messages import with_flags
from wsikit_cli import options, runs
from wsikit_cli.display import progress_display
from wsikit_cli.options import option


def tile(
    inputs: options.Inputs,
    out: Annotated[Path, option("DIR", "Where the tiles go.")] = Path("wsikit-tiles"),
    mpp: options.Mpp = None,
    outside: Annotated[str | None, option("CLASS", "For the tissue outside all outlines.")] = None,
    format: Annotated[str, option("png|jpg", "File type of the tiles.")] = "png",
    tile_px: options.TileSize = None,
    target_mpp: options.TargetMpp = None,
    overlap_px: options.Overlap = 0,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    timeout_s: runs.Timeout = 600,
) -> None:
    """Write the tissue's tiles as images for train: by default 224 px at 0.5 µm/px."""
    given = dict(locals())
    with progress_display() as progress:
        outcomes = wsikit.tile(**given, progress=progress)
    for outcome in outcomes:
        typer.echo(f"{outcome.name}: {outcome.status}, {outcome.tiles:,} tiles")
        runs.show_notes(outcome.notes)
        if outcome.error:
            typer.echo(f"Error: {with_flags(outcome.error)}", err=True)
    total = sum(outcome.tiles for outcome in outcomes)
    table = out / "tiles.csv"
    typer.echo(f"{total:,} tiles are listed in {table}" if total else "No tile was written.")
    if any(outcome.error for outcome in outcomes):
        raise typer.Exit(1)
