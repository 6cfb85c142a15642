from typing import Annotated

import typer


def view(
    path: Annotated[
        str | None,
        typer.Argument(
            help="A result, a folder of results, or a slide or its URL. "
            "With none, it opens where you left off."
        ),
    ] = None,
) -> None:
    """Open the viewer: see a slide, run a model, or teach one by painting."""
    from wsikit_napari import window

    window.view(path)
