"""A table's map as a matplotlib figure."""

import io
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Colormap, LinearSegmentedColormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from wsikit.errors import UsageError
from wsikit.results.colours import Colour
from wsikit.results.pictures.blending import (
    UNREADABLE,
    blended_thumbnail,
    plain_thumbnail,
    with_outline,
)
from wsikit.results.table import TileTable
from wsikit.results.wording import caveats
from wsikit.slides.geometry import Box

_SIDE_PX = 1200


class _Figure(Figure):
    """A figure that pyplot does not know of, so a notebook shows it once and then lets it go."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", bbox_inches="tight")
        return file.getvalue()


def plot_table(table: TileTable, channel: str | None, ax: Axes | None) -> Figure:
    """Draw a channel over the slide. With none, draw the classes, or else the first channel."""
    if not isinstance(ax, Axes | None):
        raise UsageError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    header = table.header
    channels = table.channels
    extent = _extent(table.thumbnail.box)
    ax = ax or _Figure((8, 5.5), layout="compressed").add_subplot()
    unreadable = {"unreadable": UNREADABLE} if header.unreadable_tiles else {}
    if channel is None and table.colours:
        ax.imshow(blended_thumbnail(table, _SIDE_PX, explained=False), extent=extent)
        _add_legend(ax, table.colours | unreadable, corner=(1.02, 1))
    else:
        _plot_channel(ax, table, channel or channels[0])
        _add_legend(ax, unreadable, corner=(0, 1))
    left, right, bottom, top = extent
    across, down = header.source.mpp or (1, 1)
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect=down / across)
    file_name = header.source.name.rpartition("/")[2]
    ax.set(title=_plain("\n".join([file_name, *caveats(header)])), xlabel="level-0 pixels")
    return cast(Figure, ax.figure.figure)


def _plot_channel(ax: Axes, table: TileTable, channel: str) -> None:
    """Draw one channel in a ramp of colours, over the slide in grey."""
    kind = table.kind
    values, box = kind.shown_map(table, channel)
    grey = plain_thumbnail(table, _SIDE_PX).convert("L").convert("RGB")
    ax.imshow(with_outline(grey, table), extent=_extent(table.thumbnail.box))
    ramp, low, high = _colour_scale(table, values)
    shown = ax.imshow(values, ramp, vmin=low, vmax=high, extent=_extent(box), alpha=0.75)
    shown.set_interpolation("nearest")
    if kind.gives_probabilities:
        label = table.columns[table.channels.index(channel)]
    else:
        label = kind.title(table, channel)
    ax.figure.colorbar(shown, ax=ax, label=_plain(label))
    if table.header.unreadable_tiles:
        is_unreadable, box = table.unreadable_cells()
        black = ListedColormap([(0, 0, 0, 0), (*UNREADABLE, 1)])
        ax.imshow(is_unreadable, black, extent=_extent(box), interpolation="nearest")


def _add_legend(ax: Axes, colours: dict[str, Colour], corner: tuple[float, float]) -> None:
    if colours:
        patches = [Patch(color=tuple(np.divide(colour, 255))) for colour in colours.values()]
        ax.legend(patches, map(_plain, colours), loc="upper left", bbox_to_anchor=corner)


def _colour_scale(
    table: TileTable, values: np.ndarray
) -> tuple[Colormap | str, float | None, float | None]:
    """Return a channel's colours and the values at their ends, or `None` for the map's own."""
    kind = table.kind
    if kind.is_signed:
        signed = LinearSegmentedColormap.from_list(kind.name, np.divide(kind.ramp, 255))
        return signed, *kind.limits(table, values)
    if kind.has_classes:
        return "viridis", 0, 1
    return "viridis", None, None


def pixels_of(figure: Figure) -> np.ndarray:
    """Return a figure as uint8 RGB."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _extent(box: Box) -> tuple[float, float, float, float]:
    return box.x, box.x + box.width, box.y + box.height, box.y


def _plain(text: str) -> str:
    """Return text with its dollar signs escaped, which matplotlib would take for a formula."""
    return text.replace("$", r"\$")
