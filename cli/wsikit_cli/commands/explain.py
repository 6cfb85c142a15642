from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import options
from wsikit_cli.display import progress_display
from wsikit_cli.options import option


def explain(
    image: options.Image,
    model: Annotated[str, option("NAME|DIR", "A model's name or folder.")],
    out: options.Picture = Path("explanation.png"),
    class_name: Annotated[str | None, option("CLASS", "The class to explain.", "--class")] = None,
    top: Annotated[int, option("N", "Tiles to show, up to 64.")] = 6,
    mpp: options.Mpp = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Show where a model looks: attention rollout for a ViT, and Grad-CAM for the rest."""
    given = dict(locals())
    with progress_display() as progress:
        method = wsikit.explain(**given, progress=progress)
    typer.echo(f"Picture ({method}): {out}")
