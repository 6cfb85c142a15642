from pathlib import Path
from typing import Annotated

import typer

models = typer.Typer(
    help="List models and backbones, show a card, or fetch a model for offline use."
)

Name = Annotated[str, typer.Argument(metavar="NAME|DIR")]


@models.callback(invoke_without_command=True)
def _list(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        from wsikit.models.listing import describe_models

        typer.echo(describe_models())


@models.command()
def show(name: Name) -> None:
    """Print a model's card."""
    from wsikit.models.loading import load_model

    typer.echo(load_model(name).card.model_dump_json(indent=2))


@models.command()
def fetch(
    name: Name, to: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")]
) -> None:
    """Write a self-contained model, for a server with no internet."""
    from wsikit.models.folder import copy_model
    from wsikit.models.loading import load_model

    copy_model(load_model(name), to, with_backbone=True)
    typer.echo(f"Wrote {to}. Copy it whole, and pass it as --model.")
