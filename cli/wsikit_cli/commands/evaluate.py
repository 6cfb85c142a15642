from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wsikit_cli import options, runs
from wsikit_cli.columns import Data, with_data_options
from wsikit_cli.display import progress_display
from wsikit_cli.options import option
from wsikit_cli.short_help import HelpAll

if TYPE_CHECKING:
    from wsikit.cohorts.options import DataOptions

_scored = partial(option, panel="What is scored")
_slides = partial(option, panel="Slide labels")


@with_data_options
def evaluate(
    data: Data,
    model: Annotated[list[str], option("NAME|DIR", "A bundled model or a model folder.")],
    out: Annotated[Path, option("DIR", "Where the report goes.")],
    positive: Annotated[str | None, option("CLASS", "The disease class.")] = None,
    mpp: options.Mpp = None,
    overwrite: options.Overwrite = False,
    help_all: HelpAll = False,
    by: Annotated[list[str] | None, _scored("COLUMN", "Also score by it. Repeatable.")] = None,
    split: Annotated[
        str | None, _scored("ROWS", "train, val, test or all; by default, test.")
    ] = None,
    include_training: Annotated[
        bool, _scored("", "Also score what the model was trained on.", "--include-training")
    ] = False,
    outside: Annotated[str | None, _scored("CLASS", "For tissue outside all outlines.")] = None,
    ensemble: Annotated[
        bool, _scored("", "Average several --model that share a grid.", "--ensemble")
    ] = False,
    rule: Annotated[str | None, _slides("RULE", "How tiles become a label.", "--aggregate")] = None,
    fit_threshold: Annotated[
        Path | None, _slides("DIR", "Fit a slide threshold, and copy the model here with it.")
    ] = None,
    results: Annotated[Path | None, _slides("DIR", "A results folder to reuse and add to.")] = None,
    tile_px: options.TileSize = None,
    overlap_px: options.MapOverlap = None,
    stain: options.Stain = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    *,
    data_options: "DataOptions",
) -> None:
    """Score a model on labelled images or slides, and write a report."""
    given = {name: value for name, value in locals().items() if value is not None}
    del given["help_all"]
    with runs.stopping_on_signals(), progress_display() as progress:
        from wsikit.evaluation.evaluate import evaluate

        evaluation = evaluate(progress=progress, **given)
    typer.echo(evaluation)
    typer.echo(f"Report: {out / 'report.html'}")
