from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import options
from wsikit_cli.display import progress_display


def compare(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE.toml")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="For the table, and a folder per run.")
    ] = Path("wsikit-comparison"),
    data: Annotated[
        list[str] | None, typer.Option("--data", metavar="DATA", help="In place of the recipe's.")
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="Where an extra or test source is. Repeatable."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting for every run. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="Make only this run. Repeatable.")
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace runs whose data or settings changed.")
    ] = False,
) -> None:
    """Train a recipe's runs on the same folds, and compare them with paired intervals.

    Run the same command again to resume after a kill.
    """
    from wsikit.training.compare import run as comparing
    from wsikit.training.compare.recipe import parse_pairs
    from wsikit.training.compare.table import format_table

    with progress_display() as progress:
        standings = comparing.compare(
            recipe,
            out,
            data=data or (),
            sources=parse_pairs("--source", source or ()),
            overrides=parse_pairs("--set", overrides or ()),
            only=only or (),
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=progress,
        )
    typer.echo(format_table(standings))
    typer.echo(f"Table: {out / comparing.TABLE}")
    if any(standing.failed for standing in standings):
        raise typer.Exit(1)
