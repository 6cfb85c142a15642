"""Gathers the commands, and turns errors into a message and an exit status."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

import wsikit
from wsikit.errors import WsikitError
from wsikit.interface.messages import with_flags
from wsikit_cli.crashes import wording_crashes
from wsikit_cli.options import option
from wsikit_cli.runs import exit_status
from wsikit_cli.short_help import MOST_NEEDED, ShortHelpCommand

_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_PANELS = {
    "Start here": ("demo", "classify", "nuclei", "view", "models"),
    "Make and test a model": (
        "check",
        "train",
        "evaluate",
        "compare",
        "distill",
        "embed",
        "cluster",
    ),
    "Use results": ("measure", "export", "aggregate", "explain", "remove"),
    "Look at slides": ("info", "tile", "normalize"),
}

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode="rich")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"wsikit {wsikit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, option("", "Show the version.", "--version", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Classify whole-slide and microscopy images, and train and validate the models.

    Try it with no data: wsikit demo. Each command is a Python function too.
    """


for _panel, _names in _PANELS.items():
    for _name in _names:
        _command = getattr(import_module(f"wsikit_cli.commands.{_name}"), _name)
        if isinstance(_command, typer.Typer):
            app.add_typer(_command, name=_name, rich_help_panel=_panel)
        else:
            _kind = ShortHelpCommand if _name in MOST_NEEDED else None
            app.command(rich_help_panel=_panel, cls=_kind)(_command)


def _write_any_text() -> None:
    """Write UTF-8 to a file or a pipe, and escape what a terminal cannot show.

    Windows would give a file a code page, which lacks most characters of units and of names.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def _show_help_as_a_flag(command: Any) -> None:
    """Blank the `<bool>` that Typer prints after its own --help, here and in every subcommand."""
    command.get_help_option(typer.Context(command)).metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _show_help_as_a_flag(subcommand)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        _collect_garbage_seldom()
    _write_any_text()
    command = typer.main.get_command(app)
    _show_help_as_a_flag(command)
    try:
        with wording_crashes():
            command(arguments, prog_name="wsikit")
    except (WsikitError, OSError) as error:
        typer.echo(f"Error: {with_flags(error)}", err=True)
        sys.exit(exit_status(error))
    finally:
        if arguments is None:
            _leave_silent_storage()


def _collect_garbage_seldom() -> None:
    """Spare the command the time that Python spends searching imported modules for garbage."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _leave_silent_storage() -> None:
    """End the process now if a read was given up on, since a normal exit would wait for it."""
    storage = sys.modules.get("wsikit.slides.storage")
    ending = sys.exception()
    if storage and storage.has_unanswered_questions() and isinstance(ending, SystemExit):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(ending.code or 0))
