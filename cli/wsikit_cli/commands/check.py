from typing import Annotated, Any

import typer

import wsikit
from wsikit.interface.messages import with_flags
from wsikit_cli import options
from wsikit_cli.columns import Data, with_data_options
from wsikit_cli.display import progress_display


@with_data_options
def check(
    data: Data,
    mpp: options.Mpp = None,
    all: Annotated[bool, options.switch("--all", "List every file of every finding.")] = False,
    *,
    data_options: Any,
) -> None:
    """Audit labelled data: counts, unreadable files, copies and leaks.

    The exit status is 1 if train and evaluate would refuse the data.
    """
    with progress_display() as progress:
        audit = wsikit.check(data, mpp=mpp, all=all, data_options=data_options, progress=progress)
    typer.echo(with_flags(audit))
    if not audit.ok:
        raise typer.Exit(1)
