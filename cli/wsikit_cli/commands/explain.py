from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import options
from wsikit_cli.display import progress_display


def explain(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="An image or a slide.")],
    model: Annotated[str, typer.Option(metavar="NAME|DIR", help="A model's name or folder.")],
    out: options.Picture = Path("explanation.png"),
    class_name: Annotated[
        str | None, typer.Option("--class", metavar="CLASS", help="The class to explain.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Tiles to show.")] = 6,
    mpp: options.Mpp = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Show where a model looks: attention rollout for a ViT, and Grad-CAM for the rest."""
    from wsikit.inference.compute import Compute
    from wsikit.models.loading import load_model
    from wsikit.pipeline.previews import explain

    with progress_display() as progress:
        method = explain(
            image,
            load_model(model),
            out,
            class_name=class_name,
            top=top,
            mpp=mpp,
            compute=Compute(device),
            overwrite=overwrite,
            progress=progress,
        )
    typer.echo(f"Picture ({method}): {out}")
