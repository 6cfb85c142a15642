from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wsikit_cli import options, runs
from wsikit_cli.columns import Data, with_data_options
from wsikit_cli.display import progress_display

if TYPE_CHECKING:
    from wsikit.cohorts.audit import DataOptions


@with_data_options
def evaluate(
    data: Data,
    model: Annotated[
        list[str], typer.Option(metavar="NAME|DIR", help="A bundled model or a model folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")],
    ensemble: Annotated[
        bool, typer.Option("--ensemble", help="Average several --model that share a grid.")
    ] = False,
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The disease class.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Also score by this column. Repeatable."),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="train|val|test|all", help="The rows to score; by default, test."),
    ] = None,
    include_training: Annotated[
        bool,
        typer.Option("--include-training", help="Also score what the model was trained on."),
    ] = False,
    outside: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class of tissue outside outlines.")
    ] = None,
    mpp: options.Mpp = None,
    tile_size: options.TileSize = None,
    overlap: options.Overlap = 0,
    stain: options.Stain = None,
    aggregate: Annotated[
        str | None, typer.Option(metavar="RULE", help="How tiles become the slide's label.")
    ] = None,
    fit_threshold: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Fit a slide threshold, and copy the model here with it."),
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A results folder to reuse for whole slides, and add to."),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    overwrite: options.Overwrite = False,
    *,
    data_options: "DataOptions",
) -> None:
    """Score a model on labelled images or slides, and write a report."""
    with runs.stopping_on_signals(), progress_display() as progress:
        from wsikit.evaluation.evaluate import evaluate
        from wsikit.evaluation.report.wording import summarise

        evaluation = evaluate(
            data,
            model,
            out,
            data_options=data_options,
            ensemble=ensemble,
            positive=positive,
            by=by or (),
            split=split,
            include_training=include_training,
            outside=outside,
            tile_px=tile_size,
            overlap_px=overlap,
            mpp=mpp,
            stain=stain,
            rule=aggregate,
            fit_threshold=fit_threshold,
            results=results,
            device=device,
            precision=precision,
            batch_size=batch_size,
            workers=workers,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    typer.echo(summarise(evaluation.metrics))
    typer.echo(f"Report: {out / 'report.html'}")
