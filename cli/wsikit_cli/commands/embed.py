from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import options, runs
from wsikit_cli.display import progress_display


def embed(
    inputs: runs.Inputs,
    model: Annotated[
        str,
        typer.Option(metavar="BACKBONE", help="A backbone, or a model that stands for its own."),
    ],
    out: runs.Out = Path("wsikit-features"),
    tile_size: options.TileSize = None,
    target_mpp: options.TargetMpp = None,
    input_size: Annotated[
        int | None, typer.Option(metavar="PX", min=1, help="The side that a tile is resized to.")
    ] = None,
    overlap: options.Overlap = 0,
    mpp: options.Mpp = None,
    stain: options.Stain = None,
    region: runs.Region = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    timeout: runs.Timeout = 600,
    overwrite: options.Overwrite = False,
    dry_run: runs.DryRun = False,
) -> None:
    """Store a backbone's features for each tile: by default 224 px at 0.5 µm/px."""
    with runs.stopping_on_signals(), progress_display() as progress:
        from wsikit.pipeline.embed import embed

        rows = embed(
            inputs,
            model,
            out,
            tile_px=tile_size,
            target_mpp=target_mpp,
            input_px=input_size,
            overlap_px=overlap,
            mpp=mpp,
            stain=stain,
            region=region,
            device=device,
            precision=precision,
            batch_size=batch_size,
            workers=workers,
            scheduler=scheduler,
            timeout_s=timeout,
            overwrite=overwrite,
            dry_run=dry_run,
            progress=progress,
        )
    runs.show_rows(rows, None, every=dry_run)
    if not dry_run:
        typer.echo(f"Summary: {out / 'summary.csv'}")
    runs.exit_by(rows)
