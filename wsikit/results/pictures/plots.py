"""A table's map on matplotlib's axes, for `plot` and for figures."""

import io
import re
from typing import cast

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from PIL import Image

from wsikit.errors import UsageError
from wsikit.results.maps.outlines import trace_pieces
from wsikit.results.maps.raster import Raster
from wsikit.results.pictures.blending import (
    in_grey,
    picture_raster,
    plain_thumbnail,
    shown_values,
    tissue_frame,
    unreadable_sheet,
    with_outline,
)
from wsikit.results.pictures.key import (
    UNREADABLE_ENTRY,
    KeyEntry,
    key_entries,
    key_title,
    map_colours,
)
from wsikit.results.pictures.painting import map_sheet, outline_opacity, stressed_class
from wsikit.results.table import TileTable
from wsikit.results.wording import caveats, flag_sentences
from wsikit.slides.geometry import Box

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f]")
_SIDE_PX = 1200
_WHITE = 255, 255, 255
_OUTLINE_POINTS = 0.35
_STRESSED_OUTLINE_POINTS = 0.9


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
    raster = picture_raster(table, tissue_frame(table), _SIDE_PX)
    slide = plain_thumbnail(table, raster)
    ax = ax or _Figure((8, 5.5), layout="compressed").add_subplot()
    if channel is None and table.kind.has_classes:
        draw_classes(ax, table, slide, raster)
        patches, labels = legend_items(key_entries(table))
        title = plain_text(key_title(table))
        ax.legend(patches, labels, title=title, loc="upper left", bbox_to_anchor=(1.02, 1))
    else:
        _plot_channel(ax, table, channel or channels[0], slide, raster)
    fit_axes(ax, table, raster.box)
    file_name = header.source.name.rpartition("/")[2]
    title = "\n".join([file_name, *caveats(header), *flag_sentences(header)])
    ax.set(title=plain_text(title), xlabel="pixels of the slide")
    return cast(Figure, ax.figure.figure)


def draw_classes(ax: Axes, table: TileTable, slide: Image.Image, raster: Raster) -> None:
    """Draw a picture of `raster.box`, the map's fill on that raster, and its outlines as lines."""
    filled = slide.copy()
    sheet = map_sheet(table, raster, outlined=False)
    filled.paste(sheet, mask=sheet)
    ax.imshow(with_outline(filled, table, raster.box), extent=extent_of(raster.box))
    tissue_map = table.map
    for name, colour in map_colours(table).items():
        shapes = trace_pieces(tissue_map.mask(name), tissue_map.box).shapes
        if not len(shapes):
            continue
        # Only the inner half of the line is drawn, so that neighbours do not hide each other's.
        path = _path(shapes)
        rgba = tuple(np.divide([*colour, outline_opacity(table)], 255))
        points = _STRESSED_OUTLINE_POINTS if name == stressed_class(table) else _OUTLINE_POINTS
        outline = PathPatch(path, fill=False, edgecolor=rgba, linewidth=2 * points)
        outline.set_joinstyle("round")
        ax.add_artist(outline)
        outline.set_clip_path(path, ax.transData)
        outline.set_in_layout(False)


def fit_axes(ax: Axes, table: TileTable, frame: Box) -> None:
    """Make the axes show a box in its true shape."""
    left, right, bottom, top = extent_of(frame)
    across, down = table.header.source.mpp or (1, 1)
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect=down / across)


def legend_items(entries: list[KeyEntry]) -> tuple[list[Patch], list[str]]:
    """Return a swatch and a label for each of a key's entries."""
    patches = []
    labels = []
    for entry in entries:
        colour = tuple(np.divide(entry.colour or _WHITE, 255))
        hatch = "/////" if entry.is_hatched else None
        patches.append(Patch(color=colour, fill=not entry.is_hatched, hatch=hatch, linewidth=0.6))
        labels.append(plain_text(f"{entry.name}, {entry.figure}" if entry.figure else entry.name))
    return patches, labels


def _plot_channel(
    ax: Axes, table: TileTable, channel: str, slide: Image.Image, raster: Raster
) -> None:
    """Draw one channel in a ramp of colours, over the slide in grey."""
    kind = table.kind
    values, box = shown_values(table, channel)
    ax.imshow(with_outline(in_grey(slide), table, raster.box), extent=extent_of(raster.box))
    ramp, low, high = _colour_scale(table, channel)
    shown = ax.imshow(values, ramp, vmin=low, vmax=high, extent=extent_of(box), alpha=0.75)
    shown.set_interpolation("nearest")
    label = f"{channel} probability" if kind.gives_probabilities else kind.title(table, channel)
    ax.figure.colorbar(shown, ax=ax, label=plain_text(label))
    if table.header.unreadable_tiles:
        ax.imshow(unreadable_sheet(table, raster), extent=extent_of(raster.box))
        ax.legend(*legend_items([UNREADABLE_ENTRY]), loc="upper left")


def _colour_scale(
    table: TileTable, channel: str
) -> tuple[Colormap | str, float | None, float | None]:
    """Return a channel's colours and the values at their ends, which an empty map has not."""
    kind = table.kind
    if kind.has_classes:
        return "viridis", 0, 1
    values = kind.shown_map(table, channel).values
    if kind.is_signed:
        signed = LinearSegmentedColormap.from_list(kind.name, np.divide(kind.ramp, 255))
        return signed, *kind.limits(table, values)
    finite = values[np.isfinite(values)]
    return ("viridis", finite.min(), finite.max()) if finite.size else ("viridis", None, None)


def _path(shapes: np.ndarray) -> Path:
    """Return the rings of some polygons as one path."""
    rings = shapely.get_rings(shapes)
    sizes = shapely.get_num_coordinates(rings)
    ends = np.cumsum(sizes)
    codes = np.full(ends[-1], Path.LINETO)
    codes[ends - sizes] = Path.MOVETO
    codes[ends - 1] = Path.CLOSEPOLY
    return Path(shapely.get_coordinates(rings), codes)


def pixels_of(figure: Figure) -> np.ndarray:
    """Return a figure as uint8 RGB."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def extent_of(box: Box) -> tuple[float, float, float, float]:
    """Return a box's left, right, bottom and top, as matplotlib takes them."""
    return box.x, box.x + box.width, box.y + box.height, box.y


def plain_text(text: str) -> str:
    """Return text with its dollar signs escaped, which matplotlib would take for a formula.

    Control characters become spaces, since an SVG cannot hold them.
    """
    printable = _CONTROL.sub(" ", text)
    return printable.replace("$", r"\$")
