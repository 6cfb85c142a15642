from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import options, runs
from wsikit_cli.display import progress_display


def classify(
    inputs: runs.Inputs,
    model: Annotated[
        list[str], typer.Option(metavar="NAME|DIR", help="A model's name, or a model folder.")
    ],
    out: runs.Out = Path("wsikit-results"),
    tile_size: options.TileSize = None,
    overlap: options.Overlap = 0,
    mpp: options.Mpp = None,
    stain: options.Stain = None,
    aggregate: Annotated[
        str | None, typer.Option(metavar="RULE", help="How tiles become the slide's label.")
    ] = None,
    region: runs.Region = None,
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Average the probabilities of several --model.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    timeout: runs.Timeout = 600,
    overwrite: options.Overwrite = False,
    dry_run: runs.DryRun = False,
) -> None:
    """Write a heatmap and a label for each slide or image."""
    with runs.stopping_on_signals(), progress_display() as progress:
        from wsikit.models.loading import load_model
        from wsikit.pipeline.classify import classify

        models = [load_model(each) for each in model]
        rows = classify(
            inputs,
            models,
            out,
            tile_px=tile_size,
            overlap_px=overlap,
            mpp=mpp,
            stain=stain,
            rule=aggregate,
            region=region,
            ensemble=ensemble,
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
    runs.show_rows(rows, models[0].card.positive_class, every=dry_run)
    if not dry_run:
        if len(rows) > 1:
            typer.echo(f"Report: {out / 'report.html'}")
        elif rows[0].result:
            typer.echo(f"Picture: {out / rows[0].result.with_suffix('.png').name}")
        typer.echo(f"Summary: {out / 'summary.csv'}")
    runs.exit_by(rows)
