from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import options, runs
from wsikit_cli.options import option


def nuclei(
    inputs: options.Inputs,
    out: runs.Out = Path("wsikit-nuclei"),
    mpp: options.Mpp = None,
    region: runs.Region = None,
    within: Annotated[
        str | None,
        option("RESULTS:CLASS", "Count only where the slide's map has this class."),
    ] = None,
    thresholds: runs.Thresholds = None,
    assume_stain: Annotated[
        str | None, option("he|dab", "The stain. By default, each slide's colours decide.")
    ] = None,
    model: Annotated[
        str, option("MODEL", "A model that was trained on your own nuclei.")
    ] = "nuclei_unet",
    overwrite: options.Overwrite = False,
    dry_run: runs.DryRun = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    timeout_s: runs.Timeout = 600,
    shard: runs.Shard = None,
    log_format: runs.LogFormat = "text",
) -> None:
    """Outline and count every nucleus in H&E or DAB, and give the Ki67 index and the H-score."""
    given = dict(locals())
    given["thresholds"] = runs.split_thresholds(thresholds)
    with runs.logged_run(given.pop("log_format")) as progress:
        rows = wsikit.find_nuclei(**given, progress=progress)
    runs.show_rows(rows, None, every=dry_run, log=progress)
    if not dry_run:
        typer.echo(f"Report: {out / 'report.html'}")
    runs.exit_by(rows)
