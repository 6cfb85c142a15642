"""Gathers the commands, and turns errors into a message and an exit status."""

import pkgutil
import sys
from importlib import import_module

import typer

import wsikit
from wsikit.errors import UsageError, WsikitError
from wsikit_cli import commands
from wsikit_cli.crashes import wording_crashes

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"wsikit {wsikit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Classify whole-slide and microscopy images, and train and validate the models."""


for _module in pkgutil.iter_modules(commands.__path__):
    _command = getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name)
    if isinstance(_command, typer.Typer):
        app.add_typer(_command, name=_module.name)
    else:
        app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    try:
        with wording_crashes():
            app(arguments, prog_name="wsikit")
    except (WsikitError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
