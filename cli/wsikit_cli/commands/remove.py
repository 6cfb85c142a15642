from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli.display import progress_display
from wsikit_cli.options import switch


def remove(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The --out of a run.")],
    names: Annotated[
        list[str],
        typer.Argument(metavar="SLIDE_OR_PATIENT...", help="As summary.csv names them."),
    ],
    dry_run: Annotated[bool, switch("--dry-run", "List what would be erased.")] = False,
) -> None:
    """Erase slides or patients from a results folder, with their marks, reviews and copies."""
    from wsikit.cohorts.findings import count

    with progress_display() as progress:
        slides = wsikit.remove(results, names, dry_run=dry_run, progress=progress)
    if dry_run:
        for slide in slides:
            typer.echo(slide)
        typer.echo(f"Would erase {count(len(slides), 'slide')}.")
    else:
        # It names no slide, since this line may go to a log.
        typer.echo(
            f"Erased {count(len(slides), 'slide')}. Take them out of your table or folder too, "
            "or the next run adds them again."
        )
