from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import options
from wsikit_cli.display import progress_display
from wsikit_cli.options import option

_measured = partial(option, panel="What is measured")


def measure(
    results: Annotated[
        Path, typer.Argument(metavar="RESULTS", help="The --out of classify, cluster or nuclei.")
    ],
    out: Annotated[Path, option("FILE.csv", "The table to write.")],
    region: Annotated[
        Path | None,
        option("OUTLINES", "A row for each outline in this file, or in this folder of files."),
    ] = None,
    cores: Annotated[
        bool,
        options.switch("--cores", "A row for each core of a tissue microarray."),
    ] = False,
    map: Annotated[
        Path | None, option("RESULTS", "Count nuclei in each class of these maps of the slides.")
    ] = None,
    level: Annotated[str | None, option("slide|patient", "Keep those rows only.")] = None,
    overwrite: options.Overwrite = False,
    ratio: Annotated[
        list[str] | None, _measured("A:B", "The area of A over that of B. Repeatable.")
    ] = None,
    near: Annotated[
        list[str] | None, _measured("A:B", "A within --distance-mm of B. Repeatable.")
    ] = None,
    distance_mm: Annotated[float, _measured("X", "How far is near.")] = 0.5,
    min_focus_mm: Annotated[float, _measured("X", "A shorter focus is not counted.")] = 0.0,
    hot_spot_mm: Annotated[
        float | None,
        _measured("X", "Find the field of this diameter that is richest in each class."),
    ] = None,
) -> None:
    """Make one table of areas, ratios, foci and margins, per slide, patient, outline or core.

    With no --ratio or --near, the disease class is paired with each other tissue class.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    from wsikit.cohorts.findings import count

    with progress_display() as progress:
        table = wsikit.measure(**given, progress=progress)
    named = table.dropna(subset="region") if "region" in table else table
    counts = named["level"].value_counts(sort=False).items()
    typer.echo(
        ", ".join(count(rows, str(kind)) for kind, rows in counts) or "Nothing was measured."
    )
    typer.echo(f"Table: {out}")
