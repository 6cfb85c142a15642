"""The maps that are drawn over a slide: one of all the classes, and a heatmap of each channel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from wsikit.models.card import ModelCard
from wsikit.results.colours import RAMP, Colour, as_hex
from wsikit.results.maps.raster import Placed, Raster
from wsikit.results.maps.tissue_map import NO_CLASS
from wsikit.results.pictures.blending import shown_values
from wsikit.results.pictures.key import map_colours, unsure_pixels
from wsikit.results.ranking import leading_channel
from wsikit.results.table import TileTable
from wsikit.results.units import format_value

OPACITY = 0.4
"""A map's opacity at first. Nuclei can still be read under it."""
FAINT = 0.35
"""An unsure cell's share of the map's opacity."""
# What equals the lower limit is not drawn, so a threshold of 0 puts that limit just under it.
_JUST_UNDER_ZERO = -1e-3
_FIRST_PROBABILITY_THRESHOLD = 0.5


@dataclass(frozen=True)
class MapStyle:
    """Which map is shown, and how. It carries over from slide to slide."""

    channel: str | None = None
    """The heatmap's channel, or `None` for the predicted classes or the explanation."""
    opacity: float = OPACITY
    outlines: bool = False
    hidden: bool = False
    by_class: bool = False
    """Whether nuclei have the colours of their taught classes, and not of their grades."""


class ClassMap(NamedTuple):
    """A class for each cell of a grid, with the classes' colours."""

    cells: Placed
    """An index into `colours` for each cell, or -1."""
    colours: dict[str, Colour]
    faint: np.ndarray | None = None
    """True for each cell that is drawn faint."""
    faint_means: str = "Faint: the model is unsure"

    @classmethod
    def of(cls, table: TileTable, colours: dict[str, Colour] | None = None) -> Self:
        """Return the table's one map, faint where the model is unsure."""
        tissue_map = table.map
        faint = unsure_pixels(table, tissue_map.raster) & (tissue_map.labels != NO_CLASS)
        return cls(Placed(tissue_map.labels, tissue_map.box), colours or map_colours(table), faint)

    def reduced(self, max_px: int) -> Self:
        """Return the map with at most `max_px` cells a side, for a small picture of it."""
        values, box = self.cells
        scale = min(max_px / max(values.shape), 1)
        raster = Raster(box, tuple(math.ceil(side * scale) for side in values.shape))
        cells = Placed(raster.nearest(values, box, outside=NO_CLASS), box)
        faint = None if self.faint is None else raster.nearest(self.faint, box, outside=False)
        return self._replace(cells=cells, faint=faint)

    def rgba(self) -> np.ndarray:
        """Return the map as uint8 (rows, cols, 4), which is clear where there is no class."""
        # The last row is the one that -1 picks.
        palette = np.zeros((len(self.colours) + 1, 4), np.uint8)
        for index, colour in enumerate(self.colours.values()):
            palette[index] = *colour, 255
        # One number for each colour is several times faster to look up than four.
        packed = palette.view(np.uint32).ravel()[self.cells.values]
        rgba = packed.view(np.uint8).reshape(*packed.shape, 4)
        if self.faint is not None:
            rgba[self.faint & (self.cells.values >= 0), 3] = round(255 * FAINT)
        return rgba


class Ramp(NamedTuple):
    """The colours of a heatmap, evenly spaced from its lower limit to its upper one."""

    name: str
    """The same for the same colours, and another for others."""
    colours: np.ndarray
    """RGB or RGBA (stops, bands), from 0 to 1."""
    hides_low: bool = True
    """Whether values at or under the lower limit are left clear."""

    @classmethod
    def through(cls, colours: Sequence[Colour], hides_low: bool = True) -> Self:
        name = f"{as_hex(colours[0])} to {as_hex(colours[-1])}"
        return cls(name, np.divide(colours, 255), hides_low)

    @classmethod
    def fading(cls, colour: Colour) -> Self:
        """Return a ramp of one colour, which is fainter where the values are lower."""
        rgb = np.divide(colour, 255)
        return cls(as_hex(colour), np.array([[*rgb, FAINT], [*rgb, 1]]))


EXPLANATION_RAMP = Ramp.through(RAMP)


def colour_limits(least: float, most: float, threshold: float) -> tuple[float, float]:
    """Return the values at a ramp's ends, with the share `threshold` of the span left clear."""
    return least + (threshold or _JUST_UNDER_ZERO) * (most - least), most


class Heatmap:
    """One channel of a result, in its kind's ramp of colours. Its values are read on first use."""

    has_threshold = True
    """Whether the user may hide the low values."""

    def __init__(self, result: TileTable, channel: str) -> None:
        self.result = result
        self.channel = channel

    @property
    def title(self) -> str:
        """What the map is called among a viewer's layers."""
        return self.result.kind.title(self.result, self.channel)

    @property
    def legend_name(self) -> str:
        """The title, with what a reader must not take the map for."""
        caveat = self.result.kind.caveat
        return f"{self.title} ({caveat})" if caveat else self.title

    @cached_property
    def cells(self) -> Placed:
        """The value of each cell, which is NaN off tissue."""
        return shown_values(self.result, self.channel)

    @cached_property
    def span(self) -> tuple[float, float]:
        """The least and the most that the colours stand for.

        They are the kind's limits, widened where this slide goes beyond them, since a value under
        the least would not be drawn.
        """
        values = self.result.kind.shown_map(self.result, self.channel).values
        least, most = self.result.kind.limits(self.result, values)
        finite = values[np.isfinite(values)]
        return float(finite.min(initial=least)), float(finite.max(initial=most))

    @property
    def first_limits(self) -> tuple[float, float]:
        """The values at the ramp's two ends, until the user moves the threshold."""
        return colour_limits(*self.span, threshold=0)

    @property
    def ramp(self) -> Ramp:
        return Ramp.through(self.result.kind.ramp, hides_low=self.has_threshold)

    @property
    def colour(self) -> Colour:
        """The colour of the highest values."""
        return self.result.kind.ramp[-1]

    def value_at(self, x: float, y: float) -> float:
        """Return the value at a level-0 point, which is NaN off tissue."""
        values, box = self.cells
        rows, cols = values.shape
        row = math.floor((y - box.y) / box.height * rows)
        col = math.floor((x - box.x) / box.width * cols)
        if 0 <= row < rows and 0 <= col < cols:
            return float(values[row, col])
        return math.nan

    def as_classes(self, low: float, high: float) -> ClassMap:
        """Return what is drawn with these limits as one class, for outlines and the legend."""
        is_drawn = self.cells.values > low
        classes = Placed(is_drawn.astype(np.int8) - 1, self.cells.box)
        faint = is_drawn if self.result.header.is_unfamiliar else None
        return ClassMap(classes, {self._describe(low, high): self.colour}, faint)

    def _describe(self, low: float, high: float) -> str:
        if self.result.kind.caveat:
            return self.legend_name
        return f"{self.title}, from {format_value(max(low, self.span[0]))} to {format_value(high)}"


class _ProbabilityHeatmap(Heatmap):
    """A class's probability, in the class's own colour."""

    span = 0.0, 1.0
    first_limits = _FIRST_PROBABILITY_THRESHOLD, 1.0

    @property
    def title(self) -> str:
        return f"{self.channel} probability"

    @property
    def ramp(self) -> Ramp:
        return Ramp.fading(self.colour)

    @property
    def colour(self) -> Colour:
        return self.result.colours[self.channel]

    def value_at(self, x: float, y: float) -> float:
        return self.result.map.probability_at(self.channel, x, y)

    def _describe(self, low: float, high: float) -> str:
        return f"{self.channel}, probability over {max(low, 0):.2f}"


class _SignedHeatmap(Heatmap):
    """Values for and against something. Both are drawn, so there is no threshold."""

    has_threshold = False

    @cached_property
    def span(self) -> tuple[float, float]:
        return self.result.kind.limits(self.result, self.cells.values)

    @property
    def first_limits(self) -> tuple[float, float]:
        return self.span

    def as_classes(self, low: float, high: float) -> ClassMap:
        values, box = self.cells
        sides = np.select([values > 0, values < 0], [0, 1], default=-1)
        colours = {self.title: self.colour, "against it": self.result.kind.ramp[0]}
        return ClassMap(Placed(sides, box), colours)


def heatmaps_of(result: TileTable) -> list[Heatmap]:
    """Return a heatmap for each of a result's channels. Classes with no probabilities have none."""
    kind = result.kind
    if kind.gives_probabilities:
        return [_ProbabilityHeatmap(result, channel) for channel in result.channels]
    if kind.has_classes:
        return []
    if kind.is_signed:
        return [_SignedHeatmap(result, channel) for channel in result.channels]
    return [Heatmap(result, channel) for channel in result.channels]


def unexamined_pixels(result: TileTable) -> Placed | None:
    """Return an array that is 0 except where tissue was not examined, if there is any such."""
    if result.kind.has_classes:
        return Placed(result.map.gaps, result.map.box) if result.map.unexamined else None
    return result.unreadable_cells() if result.header.unreadable_tiles else None


def first_channel(result: TileTable) -> str | None:
    """Return the heatmap to show first, or `None` for all the classes or the explanation."""
    if result.explanation is not None:
        return None
    if result.header.is_unfamiliar:  # A lone heatmap of tumour would read as a finding.
        return None
    if not result.kind.has_classes:
        return result.channels[0]
    if not result.kind.gives_probabilities:
        return None
    if result.header.rule == "largest-area" and not result.card.positive_class:
        return None
    return leading_channel(result)


def classifier_card(result: TileTable) -> ModelCard | None:
    """Return the card of a result's model. Clusters and a user's own values come from none."""
    return result.card if result.header.rule else None
