from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import options


def normalize(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="An image or a slide.")],
    out: options.Picture = Path("normalized.png"),
    model: Annotated[
        str | None, typer.Option(metavar="NAME|DIR", help="Use this model's stain target.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Show one image before and after Macenko normalisation."""
    from wsikit.models.loading import load_model
    from wsikit.pipeline.previews import normalize

    fit = normalize(image, out, load_model(model) if model else None, overwrite)
    for name, vector, strength in zip(
        ("Haematoxylin", "Eosin"), fit.basis, fit.strengths, strict=False
    ):
        typer.echo(f"{name}: optical density {vector.round(3).tolist()}, strength {strength:.2f}")
    typer.echo(f"Picture: {out}")
