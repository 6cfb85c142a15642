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
from wsikit.results.pictures.blending import (
    UNREADABLE,
    blended_thumbnail,
    plain_thumbnail,
    with_outline,
)
from wsikit.results.pictures.captions import (
    channel_title,
    evidence_reach,
    is_ranking,
    relative_evidence,
)
from wsikit.results.pictures.colours import SIGNED_RAMP
from wsikit.results.table import TileTable
from wsikit.results.wording import caveats
from wsikit.slides.geometry import Box

_SIDE_PX = 1200


class _Figure(Figure):
    """pyplot does not know of it, so a notebook shows it once and nothing keeps it alive."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
        return file.getvalue()


def plot_table(table: TileTable, channel: str | None, ax: Axes | None) -> Figure:
    if not isinstance(ax, Axes | None):
        raise UsageError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    header, frame, channels = table.header, table.thumbnail.box, table.channels
    ax = ax or _Figure((8, 5.5), layout="compressed").add_subplot()
    colours = {"unreadable": UNREADABLE} if header.unreadable_tiles else {}
    if channel is None and table.colours:
        ax.imshow(blended_thumbnail(table, _SIDE_PX, explained=False), extent=_extent(frame))
        colours = table.colours | colours
    else:
        values, box = table.heatmap(channel := channel or channels[0])
        grey = plain_thumbnail(table, _SIDE_PX).convert("L").convert("RGB")
        ax.imshow(with_outline(grey, table), extent=_extent(frame))
        if is_ranking(table):
            values, box = relative_evidence(table)
        ramp, low, high = _colour_scale(table)
        shown = ax.imshow(values, ramp, vmin=low, vmax=high, extent=_extent(box), alpha=0.75)
        shown.set_interpolation("nearest")
        label = channel_title(table, channel)
        if header.kind == "probabilities":
            label = table.columns[channels.index(channel)]
        ax.figure.colorbar(shown, ax=ax, label=_plain(label))
        if header.unreadable_tiles:
            lost, box = table.unreadable_cells()
            black = ListedColormap([(0, 0, 0, 0), (*UNREADABLE, 1)])
            ax.imshow(lost, black, extent=_extent(box), interpolation="nearest")
    if colours:
        patches = [Patch(color=tuple(np.divide(each, 255))) for each in colours.values()]
        place = (1.02, 1) if channel is None else (0, 1)
        ax.legend(patches, map(_plain, colours), loc="upper left", bbox_to_anchor=place)
    (left, right, bottom, top), (across, down) = _extent(frame), header.source.mpp or (1, 1)
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect=down / across)
    title = "\n".join([header.source.name.rpartition("/")[2], *caveats(header)])
    ax.set(title=_plain(title), xlabel="level-0 pixels")
    return cast(Figure, ax.figure.figure)


def _colour_scale(table: TileTable) -> tuple[Colormap | str, float | None, float | None]:
    if table.header.kind == "evidence":
        reach = evidence_reach(table.card)
        signed = LinearSegmentedColormap.from_list("evidence", np.divide(SIGNED_RAMP, 255))
        return signed, -reach, reach
    return ("viridis", 0, 1) if table.colours else ("viridis", None, None)


def pixels_of(figure: Figure) -> np.ndarray:
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _extent(box: Box) -> tuple[float, float, float, float]:
    return box.x, box.x + box.width, box.y + box.height, box.y


def _plain(text: str) -> str:
    """matplotlib takes text between dollar signs for a formula."""
    return text.replace("$", r"\$")
