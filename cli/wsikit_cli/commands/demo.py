from pathlib import Path
from typing import Annotated

import typer

from wsikit_cli import runs
from wsikit_cli.display import progress_display


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the slide and its result.")] = Path(
        "wsikit-demo"
    ),
) -> None:
    """Generate a synthetic slide, and classify it with resnet18."""
    from wsikit.pipeline.demo import demo

    with progress_display() as progress:
        row = demo(out, progress)
    runs.show_rows([row], "tumor", every=False)
    if row.result:
        typer.echo(f"Picture of the synthetic slide: {row.result.with_suffix('.png')}")
    runs.exit_by([row])
