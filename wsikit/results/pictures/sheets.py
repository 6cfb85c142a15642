"""Sheets of pictures that show what a network is given, and where it looks."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from wsikit.errors import UsageError
from wsikit.files.atomic import replacing
from wsikit.interface.messages import Option

_PANEL_INCHES = 3.2
_TITLE_INCHES = 0.8

Panel = tuple[str, np.ndarray | Image.Image]


def check_new_picture(path: Path, overwrite: bool) -> None:
    """Refuse a path that is no PNG, or that is taken and may not be replaced."""
    if path.suffix.lower() != ".png":
        raise UsageError(f"{Option('out', path)} must end in .png.")
    if path.exists() and not overwrite:
        raise UsageError(
            f"{path} exists. Choose another {Option('out')}, or pass {Option('overwrite', True)}."
        )


def save_sheet(path: Path, title: str, panels: Sequence[Panel], columns: int) -> None:
    """Write captioned pictures in rows of `columns`, under one title."""
    rows = math.ceil(len(panels) / columns)
    size = max(columns, 2) * _PANEL_INCHES, rows * _PANEL_INCHES + _TITLE_INCHES
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    for index, (caption, pixels) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.imshow(pixels)
        axes.set_title(caption, fontsize=9, parse_math=False)
        axes.set_axis_off()
    with replacing(path) as draft:
        figure.savefig(draft, dpi=180 if columns == 2 else 100)
