from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import runs
from wsikit_cli.display import progress_display
from wsikit_cli.options import option

_RULES = (
    "Such as focus, mean, vote, top-10, largest-area or area:CLASS:0.5mm2. By default, each "
    "result keeps its own."
)


def aggregate(
    results: Annotated[
        list[Path], typer.Argument(metavar="RESULT...", help="Results folders, or .zarr stores.")
    ],
    rule: Annotated[str | None, option("RULE", _RULES, "--rule", "--aggregate")] = None,
    thresholds: runs.Thresholds = None,
) -> None:
    """Make stored results' maps again, or give them another rule or other thresholds."""
    with progress_display() as progress:
        levels = runs.split_thresholds(thresholds)
        rows = wsikit.aggregate(results, rule, progress=progress, thresholds=levels)
    first = rows[0].open()
    runs.show_rows(rows, first.card.positive_class if first.header.rule else None)
    runs.exit_by(rows)
