from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import options
from wsikit_cli.display import progress_display
from wsikit_cli.options import option

_data = partial(option, panel=options.DATA)
_loop = partial(option, panel="Training the student")


def distill(
    data: Annotated[
        list[str],
        typer.Argument(metavar="DATA...", help="Slides, images, folders or tables, unlabelled."),
    ],
    teacher: Annotated[str, option("MODEL", "The slow model to imitate.")],
    out: Annotated[Path, option("DIR", "For the report, and the student in DIR/model.")],
    model: Annotated[
        str | None, option("BACKBONE", "The student's. By default, MobileNetV3.", "--model")
    ] = None,
    other_tissue: Annotated[
        list[Path] | None, option("DATA", "Other organs, for a tissue check. Repeatable.")
    ] = None,
    mpp: options.Mpp = None,
    name: Annotated[str | None, option("TEXT", "The student's; by default, the folder's.")] = None,
    credit: Annotated[str, option("TEXT", "Who made the data, for the card.")] = "",
    overwrite: options.Overwrite = False,
    windows: Annotated[int, _data("N", "The most to sample from all the data.")] = 20_000,
    test_share: Annotated[float, _data("X", "The share of the slides to hold out.")] = 0.2,
    seed: Annotated[int, _data("N", "For the sample, the split and training.")] = 0,
    input_px: Annotated[int | None, _loop("PX", "The side of its input.", "--input-size")] = None,
    augment: Annotated[str | None, _loop("LIST", "Random changes, as in wsikit train.")] = None,
    unfreeze: Annotated[int | None, _loop("N", "Tune only its last N stages.")] = None,
    epochs: Annotated[int | None, _loop("N", "Passes over the windows; 15 or more.")] = None,
    learning_rate: Annotated[float | None, _loop("X", "At its peak.")] = None,
    batch_size: Annotated[int | None, _loop("N", "Windows in a step; 64 by default.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Train a small, fast model to imitate a slow one, from unlabelled slides.

    It reports the speed-up, the agreement on held-out slides, and whether that is good enough. Run
    the same command again to resume after a kill.
    """
    given = {name: value for name, value in locals().items() if value not in (None, [])}
    with progress_display() as progress:
        distilled = wsikit.distill(progress=progress, **given)
    typer.echo(distilled)
    typer.echo(f"Model: {out / 'model'}\nReport: {out / 'report.html'}")
