from typing import Annotated, Any

import typer

import wsikit
from wsikit.errors import WsikitError
from wsikit.interface.messages import template_of
from wsikit_cli.options import Mpp


def info(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Slides, folders of them, results or models."),
    ] = None,
    mpp: Mpp = None,
) -> None:
    """Show a slide's size, resolution and levels, or what a result or a model is.

    With no path, show the versions, devices, readers and caches that a bug report needs.
    """
    from wsikit.pipeline.inspection.info import things_in

    errors = []
    things: list[Any] = [None]  # With no path, the installation is described.
    if paths:
        things = [thing for given in paths for thing in things_in(given)]
    for thing in things:
        try:
            [(path, facts)] = wsikit.info(thing, mpp=mpp).items()
        except WsikitError as error:
            errors.append(error)
            continue
        if facts.get("Resolution") == "not stated":
            facts["Resolution"] += "; give it with --mpp"
        typer.echo(path)
        for heading, fact in facts.items():
            typer.echo(f"  {heading:<11} {fact}")
    if errors:
        # The first error's class sets the exit status.
        raise type(errors[0])("\nError: ".join(map(template_of, errors)))
