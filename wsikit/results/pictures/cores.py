"""A picture of a tissue microarray with the name of each core, for the user to check."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from wsikit.results.maps.raster import Placed
from wsikit.results.measures.cores import Core, CoreState

_LINES: dict[CoreState, dict[str, Any]] = {
    CoreState.WHOLE: {"color": "#00703C", "linestyle": "-"},
    CoreState.BROKEN: {"color": "#D55E00", "linestyle": "-"},
    CoreState.MISSING: {"color": "#666666", "linestyle": "--"},
    CoreState.OFF_GRID: {"color": "#0072B2", "linestyle": ":"},
}
_CORE_INCHES = 0.6
_SIDE_INCHES = 8, 24
_CAPTION_INCHES = 0.8
_NAME_BOX = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.85, "linewidth": 0}


def save_core_picture(title: str, thumbnail: Placed, cores: Sequence[Core], path: Path) -> None:
    """Write a PNG of the slide, with each core's outline, its name and a key to their states."""
    extents = shapely.bounds([core.shape for core in cores])
    core_level0 = np.median(extents[:, 2] - extents[:, 0])
    low = extents[:, :2].min(axis=0) - core_level0
    high = extents[:, 2:].max(axis=0) + core_level0
    size = high - low
    side_inches = np.clip(size.max() / core_level0 * _CORE_INCHES, *_SIDE_INCHES)
    width, height = size / size.max() * side_inches
    figure = Figure((max(width, _SIDE_INCHES[0]), height + _CAPTION_INCHES), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    axes = figure.add_subplot()
    box = thumbnail.box
    axes.imshow(thumbnail.values, extent=(box.x, box.x + box.width, box.y + box.height, box.y))
    for core in cores:
        line = _LINES[core.state]
        axes.plot(*shapely.get_coordinates(core.shape).T, linewidth=1.2, **line)
        axes.text(
            *core.centre, core.name, color=line["color"], ha="center", va="center", bbox=_NAME_BOX
        )
    axes.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]))
    axes.set_axis_off()

    states = [core.state for core in cores]
    key = [
        Line2D([], [], label=f"{states.count(state)} {state}", **line)
        for state, line in _LINES.items()
        if state in states
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(path, format="png", dpi=130)
