from pathlib import Path
from typing import Annotated, Any

import typer

from wsikit_cli import options
from wsikit_cli.display import progress_display

models = typer.Typer(
    help="List models by organ, show a card, import your own, or fetch one for offline use."
)

Name = Annotated[str, typer.Argument(metavar="NAME|DIR")]
Channels = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Of the input. By default, the architecture's.")
]


@models.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    organ: Annotated[
        str | None, typer.Option(metavar="TEXT", help="List only the classifiers for this organ.")
    ] = None,
) -> None:
    if context.invoked_subcommand is None:
        from wsikit.models.loading import describe_models

        typer.echo(describe_models(organ))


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


@models.command("add-check")
def add_check(
    name: Name,
    own_organ: Annotated[
        list[Path],
        typer.Option("--own", metavar="DATA", help="One lab's images of its organ. Repeatable."),
    ],
    other: Annotated[
        list[Path], typer.Option(metavar="DATA", help="One lab's other tissue. Repeatable.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    mpp: options.Mpp = None,
    windows: Annotated[int, typer.Option(metavar="N", help="To sample on each side.")] = 1000,
    bar: Annotated[
        float | None, typer.Option(metavar="X", help="The highest score of a familiar slide.")
    ] = None,
    classes: Annotated[
        str, typer.Option(metavar="A,B", help="Those whose look tells the organ; else all tissue.")
    ] = "",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Copy a model, with a check that withholds its label from other organs.

    DATA is a slide, a folder or a table, and needs no labels. Each site in a table is a lab. The
    check is kept only if it passes a test on held-out labs, so give at least two on each side.
    """
    given: dict[str, Any] = {"mpp": mpp, "windows": windows, "bar": bar}
    given |= {"device": device, "precision": precision}
    given["classes"] = [name.strip() for name in classes.split(",") if name.strip()]
    from wsikit.training.tissue_check.head import add_check as add

    with progress_display() as progress:
        copy = add(name, out, own=own_organ, other=other, progress=progress, **given)
    has = "a tissue check" if copy.card.tissue_check else "no tissue check"
    typer.echo(f"Wrote {out}, with {has}. Pass it as --model.")


@models.command("import")
def import_(
    weights: Annotated[Path, typer.Argument(help="A state dict, or a checkpoint that holds one.")],
    architecture: Annotated[str, typer.Option(metavar="NAME", help="In timm or torchvision.")],
    classes: Annotated[str, typer.Option(metavar="A,B", help="In the order of the outputs.")],
    tile_size: Annotated[int, typer.Option(metavar="PX", min=1, help="Of the training tiles.")],
    mpp: Annotated[float, typer.Option(metavar="X", help="µm/px of the training tiles.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    input_size: Annotated[
        int | None, typer.Option(metavar="PX", min=1, help="What the tiles were resized to.")
    ] = None,
    mean: Channels = None,
    std: Channels = None,
    stain: Annotated[str, typer.Option(metavar="none|macenko", help="As in training.")] = "none",
    positive_class: Annotated[
        str | None, typer.Option(metavar="NAME", help="The disease class.")
    ] = None,
    organ: Annotated[
        str, typer.Option(metavar="TEXT", help="Shown with results.")
    ] = "unstated tissue",
) -> None:
    """Make a model folder from a torchvision or timm checkpoint. No code in it is run."""
    from wsikit.models.converters.imported import import_model

    with progress_display() as progress:
        import_model(
            weights,
            out,
            architecture=architecture,
            classes=classes.split(","),
            tile_px=tile_size,
            mpp=mpp,
            input_px=input_size,
            mean=_numbers(mean),
            std=_numbers(std),
            stain=stain,
            positive_class=positive_class,
            organ=organ,
            progress=progress,
        )
    typer.echo(f"Wrote {out}. Pass it as --model.")


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"--mean and --std take numbers, not '{text}'.") from None
