"""What `classify` and `embed` share: their options, their signals and their last lines."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wsikit.interface.messages import with_flags
from wsikit_cli.options import SPEED, TILES, option, switch

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_MAX_LISTED = 20
_OUTLINES = (
    "Keep to outlines: one slide's file, a folder of files named as the slides, or the word "
    "annotation for that column of a table."
)

Out = Annotated[Path, option("DIR", "The results folder. A rerun resumes.")]
DryRun = Annotated[bool, switch("--dry-run", "List what would run, with estimates. Write nothing.")]
Region = Annotated[str | None, option("PATH", _OUTLINES, panel=TILES)]
Workers = Annotated[int | None, option("N", "Worker processes; 0 is this one.", panel=SPEED)]
Scheduler = Annotated[str | None, option("ADDRESS", "Join this Dask cluster.", panel=SPEED)]
Timeout = Annotated[
    float, option("S", "Seconds after which reading a block has hung.", "--timeout", panel=SPEED)
]


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Make SIGTERM as tidy as Ctrl-C. A second signal ends the process at once."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        raise KeyboardInterrupt

    stopping = signal.SIGINT, signal.SIGTERM
    before = {number: signal.signal(number, interrupt) for number in stopping}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            typer.echo("Stopped. Finished slides are kept: the same command resumes.", err=True)
            sys.stdout.flush()
            os._exit(128 + received[0])  # A normal exit would wait for the batches under way.


def show_rows(rows: Sequence["Row"], positive_class: str | None, every: bool = False) -> None:
    """Print each row of a short run, or only the counts of a long one. Failures were told."""
    is_listed = every or len(rows) <= _MAX_LISTED
    for row in rows if is_listed else ():
        if every or row.status != "failed":
            typer.echo(with_flags(row.describe(positive_class)))
            show_notes(row.notes)
    if len(rows) > 1:
        counts = Counter(row.outcome for row in rows).most_common()
        typer.echo(", ".join(f"{count:,} {outcome}" for outcome, count in counts))
    noted = sum(bool(row.notes) for row in rows)
    if noted and not is_listed:
        typer.echo(f"Something was left out or overruled on {noted:,}: see notes in summary.csv.")


def show_notes(notes: Sequence[str]) -> None:
    """Print an input's notes under its line."""
    for note in notes:
        typer.echo(f"  Note: {note}")


def exit_by(rows: Sequence["Row"]) -> None:
    if any(row.went_wrong for row in rows):
        raise typer.Exit(1)
