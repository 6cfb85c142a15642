from pathlib import Path
from typing import Annotated

import typer

import wsikit
from wsikit_cli import runs
from wsikit_cli.display import progress_display
from wsikit_cli.options import option


def demo(
    out: Annotated[Path, option("DIR", "For the slide and its result.")] = Path("wsikit-demo"),
) -> None:
    """Generate a synthetic slide, and classify it with colorectal_fast. It downloads nothing."""
    with progress_display() as progress:
        row = wsikit.demo(out, progress=progress)
    runs.show_rows([row], "tumor")
    if row.result:
        typer.echo(f"Picture of the synthetic slide: {row.result.with_suffix('.png')}")
    runs.exit_by([row])
