"""The options that say how to read labelled data, shared by check, evaluate and train."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from wsikit.cohorts.audit import DataOptions

Data = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Folders of class folders, or tables.")
]


def _text(metavar: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text)


def _data_options(
    renames: Annotated[
        list[str] | None, _text("THEIRS=OURS", "Rename or merge a label. Repeatable.", "--map")
    ] = None,
    ignore: Annotated[list[str] | None, _text("LABEL", "Leave a label out. Repeatable.")] = None,
    path_column: Annotated[str | None, _text("NAME", "The column of paths or slide ids.")] = None,
    label_column: Annotated[str | None, _text("NAME", "The column of labels.")] = None,
    patient_column: Annotated[str | None, _text("NAME", "The column of patient ids.")] = None,
    slide_column: Annotated[str | None, _text("NAME", "The column of tiles' slides.")] = None,
    site_column: Annotated[str | None, _text("NAME", "The column of sites.")] = None,
    split_column: Annotated[str | None, _text("NAME", "The column of train, val, test.")] = None,
    slides: Annotated[Path | None, _text("DIR", "Find a table's slide ids in this folder.")] = None,
    patients: Annotated[Path | None, _text("TABLE", "Join a table with a row per patient.")] = None,
    patient_pattern: Annotated[
        str | None, _text("REGEX", "Take the patient's id from each file's name.")
    ] = None,
    group_by: Annotated[str, _text("patient|site", "What a split keeps together.")] = "patient",
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Leave out missing and unreadable files.")
    ] = False,
) -> "DataOptions":
    from wsikit.cohorts.audit import DataOptions
    from wsikit.cohorts.labels import ClassMap
    from wsikit.cohorts.readers.columns import Columns

    columns = Columns(
        path=path_column,
        label=label_column,
        patient=patient_column,
        slide=slide_column,
        site=site_column,
        split=split_column,
        slide_folder=slides,
        patient_table=patients,
        patient_pattern=patient_pattern,
    )
    class_map = ClassMap.parse(renames or (), ignore or ())
    return DataOptions(columns, class_map, group_by, skip_unreadable)


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options, and pass it their `DataOptions` as `data_options`."""
    shared = inspect.signature(_data_options).parameters
    own = inspect.signature(command).parameters
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in (*own.values(), *shared.values())
        if parameter.name != "data_options"
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = _data_options(**{name: arguments.pop(name) for name in shared})
        command(**arguments, data_options=options)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
