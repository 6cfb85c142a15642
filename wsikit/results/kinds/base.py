"""What every kind of output must answer, and the usual answers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from wsikit.errors import WsikitError
from wsikit.models.card import ModelCard
from wsikit.models.outputs import ANSWER, Outputs
from wsikit.results.aggregation import judge_tiles
from wsikit.results.colours import RAMP, Colour
from wsikit.results.header import Header, Verdict
from wsikit.results.rules import Rule
from wsikit.results.units import format_value
from wsikit.slides.geometry import Box
from wsikit.stain.hues import OtherStain
from wsikit.tiling.grid import TileGrid

if TYPE_CHECKING:
    import pandas as pd
    from shapely import Geometry

    from wsikit.results.maps.raster import Placed
    from wsikit.results.maps.tissue_map import CellAnswers
    from wsikit.results.nuclei.table import Nuclei
    from wsikit.results.table import TileTable

Exporter = Callable[["TileTable", Path], None]

# A map of zeros still needs colours that run from somewhere to somewhere else.
_LEAST_HIGH_END = 1e-30


@dataclass(frozen=True)
class Finished:
    """What a kind makes of all of a slide's outputs. `TileScores` describes the fields."""

    values: np.ndarray
    names: Sequence[str] = ()
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    slide_probabilities: np.ndarray | None = None
    unfamiliarity: np.ndarray | None = None
    bag: list[list[float]] | None = None


class Layout(NamedTuple):
    """Where a slide's tiles and its tissue lie, and which tiles (tiles,) could be read."""

    grid: TileGrid
    region: Box
    tissue: "Placed | None"
    readable: np.ndarray
    mpp: tuple[float, float] | None = None
    hidden: np.ndarray | None = None
    """bool like the tissue mask: where there is ink, a fold, blur or the black round a scan."""
    glass: tuple[float, float, float] | None = None
    """The colour of the glass, if some lies bare."""
    other_stain: OtherStain | None = None
    scope: "Scope | None" = None


class Scope(NamedTuple):
    """What the user said of where nuclei count, and of their stain."""

    outline: "Geometry | None" = None
    within: "Placed | None" = None
    """The bool mask of a class on another result's map."""
    assumed_stain: str | None = None


class Seen(NamedTuple):
    """What a network was shown of a slide: uint8 (N, H, W, 3), and where (N, 4) that lies."""

    pixels: np.ndarray
    windows_level0: np.ndarray
    bounds: Box
    """What was scanned. A window is mirrored beyond it."""
    card: ModelCard


class Caption(NamedTuple):
    """A legend's title, the words at the two ends of its colours, and the line under them."""

    title: str
    low: str
    high: str
    note: str


def looked_caption(method: str) -> Caption:
    """Return the caption of a map of where a network looked."""
    return Caption(method, "least", "most", "Where the model looked, not a probability")


class OutputKind:
    """All that differs between kinds of output, from a network's windows to an exported file.

    The base class gives each tile a few named numbers, draws each in a ramp of colours, and gives
    the slide no label. A subclass overrides what differs, and holds no state.
    """

    name: ClassVar[str]
    """The name that is stored in the header, and given to the array `tiles/NAME`."""
    format_version: ClassVar[int] = 2
    """The first format of result that had it. For a new format, raise `header._NEWEST_FORMAT`."""

    takes_rule: ClassVar[bool] = False
    """Whether a rule makes a verdict of it. Such a result keeps its model's card."""
    has_map: ClassVar[bool] = True
    """Whether its columns can be drawn over the slide, so that a heatmap is stored."""
    has_classes: ClassVar[bool] = False
    """Whether each tile belongs to the class of its highest column, so that classes have areas."""
    gives_probabilities: ClassVar[bool] = False
    """Whether each tile has a probability for each of the card's classes."""
    is_slide_level: ClassVar[bool] = False
    """Whether a head answers for the whole slide, and the map only shows how it came to that."""
    has_nuclei: ClassVar[bool] = False
    """Whether it is a table of nuclei, which `look` finds and `nuclei` gives."""

    @property
    def follows_marks(self) -> bool:
        """Whether a user's corrections change its figures."""
        return self.gives_probabilities or self.has_nuclei

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    # From a network's outputs to a table of tiles

    is_streamed: ClassVar[bool] = False
    """Whether answers are too many to hold, and go to the store as they come."""
    is_explained: ClassVar[bool] = False
    """Whether a model of whole images, which has no map, shows where it looked instead."""
    most_task_windows: ClassVar[int | None] = None
    """A limit for windows whose outputs are so large that a usual task would not hold them."""

    def is_given_by(self, card: ModelCard) -> bool:
        """Return whether this card's model gives this kind."""
        return False

    def look(self, outputs: Outputs, seen: Seen) -> Outputs:
        """Return some windows' outputs for `reduce`, with the help of their pixels."""
        return outputs

    def reduce(self, outputs: Outputs, windows_level0: np.ndarray) -> Outputs:
        """Return a row for each of a block's tiles, from those of their windows. Workers run it.

        Parameters
        ----------
        outputs : dict of numpy.ndarray
            Each is (tiles, windows, ...).
        windows_level0 : numpy.ndarray
            (tiles, windows, 4): where each window lies.

        Returns
        -------
        dict of numpy.ndarray
            Each is (tiles, ...), of floats or of objects, so that an unreadable tile can be NaN.
        """
        return {name: by_window.mean(axis=1) for name, by_window in outputs.items()}

    def join(self, outputs: Outputs, layout: Layout, card: ModelCard) -> Outputs:
        """Return a slide's reduced outputs for `finish`, after tiles have heeded each other."""
        return outputs

    def finish(self, outputs: Outputs, readable: np.ndarray, card: ModelCard) -> Finished:
        """Return what a slide's result holds, from the reduced outputs of one tile or more."""
        return Finished(outputs[ANSWER], names=card.classes)

    def blank(self, tiles: int, card: ModelCard) -> Finished:
        """Return NaN values in place of `finish`, where there are no tiles or all were streamed."""
        values = np.full((tiles, len(card.classes)), np.nan, np.float32)
        return Finished(values, names=card.classes)

    def cell_answers(self, table: "TileTable", header: Header) -> "CellAnswers | None":
        """Return the answers that the map is made from, if they are finer than the tiles'."""
        return None

    def nuclei(self, table: "TileTable", header: Header) -> "Nuclei":
        """Return the nuclei under a header's thresholds and the table's marks."""
        raise WsikitError(f"{table.title} holds {self.name}, not nuclei.")

    # The store and summary.csv

    arrays: ClassVar[tuple[str, ...]] = ()
    """The names of `Finished.arrays`, which may have any shape and are stored in `tiles/`."""
    totals: ClassVar[tuple[str, ...]] = ()
    """The names of the figures that `count_totals` gives. Each is a column of summary.csv."""

    def count_totals(self, table: "TileTable") -> dict[str, float | None]:
        """Return the slide's `totals`, for its header, which `table` does not have yet."""
        return {}

    def measured(self, table: "TileTable", header: Header) -> Header:
        """Return the header with the figures that marks can change, where there are no classes."""
        return header

    def allows_nan(self, header: Header) -> bool:
        """Return whether a tile that could be read may have NaN among its values."""
        return False

    def judge(self, table: "TileTable", header: Header, rule: Rule) -> Verdict:
        """Return what a rule makes of a slide that has tiles, all of them readable."""
        source = header.source
        tissue_map = table.map_under(header) if self.has_classes else None
        return judge_tiles(
            rule, table.card, table.values, table.grid, source.region, source.mpp, tissue_map
        )

    def describe(self, header: Header) -> str | None:
        """Return the headline of a result that has no verdict to give, or else `None`."""
        if header.rule is not None:
            return None
        return f"{', '.join(header.classes)} of {header.tiles:,} tiles"

    # Tables and exports

    formats: ClassVar[tuple[str, ...]] = ("csv", "geojson", "ome-tiff", "tiatoolbox", "figure")
    """The formats that it can be exported in."""
    exporters: ClassVar[Mapping[str, Exporter]] = {}
    """The writer of each of its `formats` that is new, or that it writes in its own way."""
    class_column: ClassVar[str | None] = None
    """The heading of a tile's class, where it `has_classes`."""

    def channels(self, table: "TileTable") -> list[str]:
        """Return the name of the map that each column of values makes."""
        return table.classes

    def exported_channels(self, table: "TileTable") -> list[str]:
        """Return the channels' names for a file that has no legend to explain them."""
        return self.channels(table)

    def columns(self, table: "TileTable") -> list[str]:
        """Return the headings of a tile's row in an exported table."""
        return self.channels(table)

    def value_headings(self, table: "TileTable") -> list[str]:
        """Return a heading for each column of values, for an export that holds them as they are."""
        return table.columns

    def row(self, table: "TileTable", tile: int) -> dict[str, float]:
        """Return a tile's row by heading, rounded for a text file, without NaN or infinity."""
        cells = zip(table.columns, table.values[tile].tolist(), strict=True)
        return {heading: float(f"{value:.7g}") for heading, value in cells if math.isfinite(value)}

    def frame(self, table: "TileTable") -> "pd.DataFrame":
        """Return every tile's row, without its box."""
        import pandas as pd

        return pd.DataFrame(table.values, columns=table.columns)

    # Pictures and their legends

    is_pictured: ClassVar[bool] = False
    """Whether an overlay is drawn beside every store, and not only beside one with a verdict."""
    ramp: ClassVar[Sequence[Colour]] = RAMP
    """The colours of a map of values, from the lowest to the highest."""
    is_signed: ClassVar[bool] = False
    """Whether values below 0 speak against what those above speak for, so that both are drawn."""
    caveat: ClassVar[str] = ""
    """What a legend says in brackets after a map's title."""
    class_noun: ClassVar[str] = "predicted class"
    class_map_title: ClassVar[str] = "predicted classes"
    all_classes_title: ClassVar[str] = "All classes"
    """A legend's words for one class, for their map, and for the choice to see them all."""

    def colours(self, table: "TileTable") -> dict[str, Colour]:
        """Return the colour of each class, where it `has_classes`."""
        return {}

    def shown_map(self, table: "TileTable", channel: str) -> "Placed":
        """Return a channel's map as it is drawn."""
        return table.heatmap(channel)

    def limits(self, table: "TileTable", shown: np.ndarray) -> tuple[float, float]:
        """Return the values at the two ends of the `ramp`, for the values of a `shown_map`."""
        finite = shown[np.isfinite(shown)]
        return float(finite.min(initial=0)), float(finite.max(initial=_LEAST_HIGH_END))

    def pictured_map(self, table: "TileTable") -> "tuple[Placed, float, float]":
        """Return the map that the result's picture shows, and its `limits`."""
        shown = self.shown_map(table, table.channels[0])
        return shown, *self.limits(table, shown.values)

    def title(self, table: "TileTable", channel: str) -> str:
        """Return what to call a channel in front of a reader."""
        return channel

    def caption(self, table: "TileTable") -> Caption:
        """Return the words around the `ramp`, in a picture of the first channel."""
        channel = table.channels[0]
        low, high = self.limits(table, self.shown_map(table, channel).values)
        note = "Values beyond the ends take their colours"
        return Caption(f"{channel} of each tile", format_value(low), format_value(high), note)

    def is_drawn_wrongly(self, table: "TileTable") -> bool:
        """Return whether the release that stored it drew a picture that must be drawn again."""
        return False

    def map_sentence(self, table: "TileTable") -> str | None:
        """Return what a report says of all the maps of this table's model, if they need it."""
        return None
