from pathlib import Path
from typing import Annotated

import typer


def view(
    path: Annotated[
        Path | None, typer.Argument(help="A result, a folder of results, or a slide.")
    ] = None,
) -> None:
    """Open the viewer: see a slide, run a model, or teach one by painting."""
    from wsikit_napari import window

    window.view(path)
