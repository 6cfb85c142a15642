"""A short `--help` for the commands that have many options, and `--help-all` for the rest."""

from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand

from wsikit_cli.options import option

MOST_NEEDED = {
    "train": {
        *("out", "model", "mode", "positive", "organ", "mpp", "overwrite", "folds", "device"),
        *("task", "label_column", "patient_column", "slides", "features", "patients"),
    },
    "evaluate": {
        *("model", "out", "positive", "mpp", "overwrite", "by", "split", "device"),
        *("label_column", "patient_column", "slides", "features", "patients", "map", "ignore"),
    },
}
"""For each such command, the parameters that `--help` shows."""


class ShortHelpCommand(TyperCommand):
    """A command whose `--help` shows only its options in `MOST_NEEDED`."""

    def format_help(self, context: Any, formatter: Any) -> None:
        every_parameter = self.params
        shown = MOST_NEEDED[str(self.name)] | {"data", "help_all"}
        self.params = [parameter for parameter in every_parameter if parameter.name in shown]
        try:
            super().format_help(context, formatter)
        finally:
            self.params = every_parameter


def _show_all(context: typer.Context, wanted: bool) -> bool:
    """Print every option and exit, if that is wanted. Typer gives the command what this returns."""
    if wanted:
        command = cast(ShortHelpCommand, context.command)
        TyperCommand.format_help(command, context, context.make_formatter())
        raise typer.Exit
    return False


HelpAll = Annotated[
    bool,
    option("", "Show every option, and exit.", "--help-all", callback=_show_all, is_eager=True),
]
