from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import runs
from wsikit_cli.display import progress_display


def aggregate(
    results: Annotated[
        list[Path], typer.Argument(metavar="RESULT...", help="Results folders, or .zarr stores.")
    ],
    rule: Annotated[
        str,
        typer.Option(
            "--rule",
            "--aggregate",
            metavar="RULE",
            help="Such as focus, mean, vote, top-10, largest-area or area:CLASS:0.5mm2.",
        ),
    ],
) -> None:
    """Label stored results by another rule, with no inference."""
    from wsikit.pipeline.aggregate import aggregate

    with progress_display() as progress:
        rows = aggregate(results, rule, progress)
    runs.show_rows(rows, rows[0].open().card.positive_class)
    runs.exit_by(rows)
