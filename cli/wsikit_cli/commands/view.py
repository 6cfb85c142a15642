from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit_cli.options import option, switch


def view(
    path: Annotated[
        str | None,
        typer.Argument(
            help="A result, a folder of results, or a slide or its URL. "
            "With none, it opens where you left off, or with --web this folder."
        ),
    ] = None,
    web: Annotated[
        bool, switch("--web", "Serve results to a browser, to look at and sign off.")
    ] = False,
    port: Annotated[
        int | None, option("N", "The port for --web. By default, a free one.", min=0, max=65535)
    ] = None,
) -> None:
    """Open the viewer: see a slide, run a model, or teach one by painting."""
    if web:
        _serve(Path(path or "."), port or 0)
    elif port is not None:
        raise UsageError(f"{Option('port')} is only for {Option('web', True)}.")
    else:
        from wsikit_napari import window

        window.view(path)


def _serve(path: Path, port: int) -> None:
    from wsikit.viewing.web.server import WebViewer

    viewer = WebViewer(path, port)
    typer.echo(f"Open {viewer.url}")
    typer.echo("Keep that address to yourself: it is the key to these slides. Ctrl+C stops.")
    tunnel = f"ssh -N -L {viewer.port}:127.0.0.1:{viewer.port} THIS-SERVER"
    typer.echo(f"From another computer, first run there: {tunnel}")
    with suppress(KeyboardInterrupt):
        viewer.run()
