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

if TYPE_CHECKING:
    from wsikit.pipeline.summary import Row

_MAX_LISTED = 20

Inputs = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Slides, images, folders or tables of paths."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The results folder. A rerun resumes.")]
Workers = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="Worker processes; 0 works in this process."),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Join this Dask cluster, and start none.")
]
Timeout = Annotated[
    float, typer.Option(metavar="S", help="Seconds after which reading a block has hung.")
]
Region = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|DIR|annotation",
        help="Keep to outlines: one slide's file, a folder of files named as the slides, "
        "or a table's annotation column.",
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="List what would run, with estimates. Write nothing.")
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

    before = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM)}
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
    """Each row of a short run, or only the counts of a long one. Failures were told already."""
    for row in rows if every or len(rows) <= _MAX_LISTED else ():
        if every or row.status != "failed":
            typer.echo(row.describe(positive_class))
    if len(rows) > 1:
        counts = Counter(row.status for row in rows).most_common()
        typer.echo(", ".join(f"{count:,} {status}" for status, count in counts))


def exit_by(rows: Sequence["Row"]) -> None:
    if any(row.went_wrong for row in rows):
        raise typer.Exit(1)
