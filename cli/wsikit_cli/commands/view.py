from pathlib import Path
from typing import Annotated

import typer


def view(
    path: Annotated[
        Path | None, typer.Argument(help="A result, a folder of results, or a slide.")
    ] = None,
) -> None:
    """Open napari to judge a result, run a model and correct it."""
    from wsikit_napari import window

    window.view(path)
