from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import options


def normalize(
    image: options.Image,
    out: options.Picture = Path("normalized.png"),
    model: Annotated[str | None, options.option("NAME|DIR", "Use its stain target.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Show one image before and after Macenko normalisation."""
    fit = wsikit.normalize(image, out, model=model, overwrite=overwrite)
    for index, name in enumerate(("Haematoxylin", "Eosin")):
        density = fit.basis[index].round(3).tolist()
        typer.echo(f"{name}: optical density {density}, strength {fit.strengths[index]:.2f}")
    typer.echo(f"Picture: {out}")
