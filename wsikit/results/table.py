"""One row of values for each tile of a slide: what scores in memory and a stored result share."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.interface.keywords import public
from wsikit.interface.messages import template_of
from wsikit.models.card import UNCERTAIN, ModelCard
from wsikit.models.pooling import mapped_class
from wsikit.results.aggregation import aggregate, judge_slide
from wsikit.results.header import Header, Kind, Verdict
from wsikit.results.maps.cells import CellMap
from wsikit.results.pictures.colours import Colour, class_colours
from wsikit.results.pictures.palette import palette
from wsikit.results.rules import choose_rule
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileGrid

if TYPE_CHECKING:
    import pandas as pd

BOX_COLUMNS = "minx", "miny", "width", "height"


class Placed(NamedTuple):
    """An array (rows, cols, ...) that is stretched over a box of the slide."""

    values: np.ndarray
    box: Box


class Explanation(NamedTuple):
    """Where a network looked: a map (rows, cols) from 0 to 1, and the method's name."""

    method: str
    values: np.ndarray
    box: Box


class TileTable(ABC):
    """Pictures, exports and the writer take either kind. Rows of unreadable tiles are NaN."""

    header: Header
    card: ModelCard
    """Of the model that classified the slide. Features and other values have none."""
    grid: TileGrid
    """Every tile, readable or not."""
    values: np.ndarray
    """float32 (tiles, columns)."""
    readable: np.ndarray
    thumbnail: Placed
    tissue: Placed | None
    """The tissue mask. An image that was taken whole has none."""
    explanation: Explanation | None
    """Where a whole-image model looked."""
    slide_probabilities: np.ndarray | None
    """The answer (classes,) of a slide-level head."""

    @property
    @abstractmethod
    def title(self) -> str:
        """What a message calls it."""

    def __repr__(self) -> str:
        header = self.header
        found = f"{header.tiles:,} tiles of {header.kind}"
        label = f", label {self.label!r}" if self.label else ""
        label += "" if self.value is None else f", value {self.value:.4g}"
        return f"<{type(self).__name__} {header.source.name!r}: {self.status}, {found}{label}>"

    @property
    def status(self) -> str:
        return self.header.status

    @property
    def label(self) -> str | None:
        return self.header.label

    @property
    def value(self) -> float | None:
        """The slide's score or risk, from a regression or a survival model."""
        return self.header.value

    @property
    def classes(self) -> list[str]:
        return self.header.classes

    @property
    def areas(self) -> dict[str, float]:
        """Area per class in `header.area_unit`: mm², or pixels with no resolution."""
        return self.header.areas

    @cached_property
    def colours(self) -> dict[str, Colour]:
        """The RGB of each class or cluster. It is empty if the tiles have neither."""
        if self.header.kind == "clusters":
            return dict(zip(self.classes, palette(len(self.classes)), strict=True))
        return class_colours(self.card) if self.header.kind == "probabilities" else {}

    @property
    def boxes_level0(self) -> np.ndarray:
        """float64 (tiles, 4): x, y, width and height in level-0 pixels."""
        return self.grid.boxes_level0

    @property
    def probabilities(self) -> np.ndarray:
        """float32 (tiles, classes)."""
        self._require("probabilities")
        return self.values

    @property
    def attention(self) -> np.ndarray:
        """The weight (tiles,) that a slide-level head gave each tile. It is not a probability."""
        self._require("attention")
        return self.values[:, 0]

    @property
    def evidence(self) -> np.ndarray:
        """What each tile (tiles,) says under mean or top-k pooling: above 0, for `evidence_for`."""
        self._require("evidence")
        return self.values[:, 0]

    @property
    def evidence_for(self) -> str:
        """The class that positive `evidence` favours, or the name of the score or risk."""
        self._require("evidence")
        return self.classes[mapped_class(self.card, self.slide_probabilities)]

    @property
    def features(self) -> np.ndarray:
        """float32 (tiles, width)."""
        self._require("features")
        return self.values

    @property
    def channels(self) -> list[str]:
        """The names of the heatmap's channels."""
        self._require("probabilities", "attention", "evidence", "values", "clusters")
        kind = self.header.kind
        return [kind] if kind in ("attention", "evidence") else self.classes

    @cached_property
    def columns(self) -> list[str]:
        """Headings for `values` that say what they are, such as `prob_tumor`."""
        if self.header.kind == "features":
            return [f"feature_{index}" for index in range(self.values.shape[1])]
        if self.header.kind == "clusters":
            return ["cluster"]
        if self.header.kind == "evidence":
            return [f"evidence_{self.evidence_for}"]
        prefix = "prob_" if self.header.kind == "probabilities" else ""
        return [prefix + name for name in self.channels]

    def row(self, tile: int) -> dict[str, float]:
        """A tile's values by column, rounded for a file of text. NaN and infinity are left out."""
        if self.header.kind == "clusters":
            return {"cluster": int(self.values[tile].argmax()) + 1} if self.readable[tile] else {}
        named = zip(self.columns, self.values[tile].tolist(), strict=True)
        return {name: float(f"{value:.7g}") for name, value in named if math.isfinite(value)}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each tile.

        Returns
        -------
        pandas.DataFrame
            `minx`, `miny`, `width` and `height` in level-0 pixels, then `columns`. Probabilities
            are followed by `predicted`, the tile's most probable class.

        Examples
        --------
        >>> frame = wsikit.open_result("results/slide.zarr").to_frame()
        >>> list(frame.columns)
        ['minx', 'miny', 'width', 'height', 'prob_glass', ..., 'predicted']
        """
        import pandas as pd

        if self.header.kind == "clusters":
            numbers = pd.Series(self.values.argmax(1) + 1, name="cluster", dtype="Int64")
            frame = numbers.where(self.readable).to_frame()
        else:
            frame = pd.DataFrame(self.values, columns=self.columns)
        frame = pd.concat([pd.DataFrame(self.boxes_level0, columns=BOX_COLUMNS), frame], axis=1)
        if self.header.kind == "probabilities":
            top = np.where(self.readable, self.values.argmax(1), -1)
            frame["predicted"] = pd.Categorical.from_codes(top, self.classes)
        return frame

    @public
    def heatmap(self, channel: str) -> Placed:
        """One class's or channel's map.

        Returns
        -------
        Placed
            `values` is float32 (rows, cols), NaN off tissue, with a cell for each step of the grid.
            `box` is where it lies, in level-0 pixels.

        Examples
        --------
        >>> values, box = wsikit.open_result("results/slide.zarr").heatmap("tumor")
        >>> values.shape
        (9, 12)
        """
        return self._over_cells(
            self._cells().mean(self.values[self.readable, self._index(channel)])
        )

    def top_classes(self) -> Placed:
        """The index of each cell's most probable class, and -1 off tissue."""
        self._require("probabilities", "clusters")
        return self._over_cells(self._cells().top_class(self.values[self.readable]))

    def unreadable_cells(self) -> Placed:
        """True for each cell under a tile that could not be read."""
        cells = CellMap(self.grid, self.header.source.region)
        return self._over_cells(cells.mean((~self.readable).astype(np.float32)) > 0)

    @public
    def judge(self, rule: str | None = None) -> Verdict | None:
        """What a rule, or else the card's, makes of the tiles. Nothing is written.

        A slide with no tiles has no verdict, nor has one with unreadable tiles.
        """
        if self.header.rule is None:
            self._require("probabilities", "attention")
        return self._judge(self.header, rule)

    def labelled(self, header: Header, rule: str | None) -> Header:
        """`header` with the verdict and status that this rule gives."""
        verdict = self._judge(header, rule)
        found = "ok" if verdict and (verdict.label or self.card.outcome) else "no_tissue"
        status = "partial" if header.unreadable_tiles else found
        update = {"rule": str(choose_rule(self.card, rule)), "verdict": verdict, "status": status}
        return header.model_copy(update=update | {"organ": self.card.organ})

    def _judge(self, header: Header, rule: str | None) -> Verdict | None:
        chosen, source = choose_rule(self.card, rule), header.source
        if header.unreadable_tiles or not header.tiles:
            return None
        if self.slide_probabilities is not None:
            return judge_slide(chosen, self.card, self.slide_probabilities)
        try:
            found = aggregate(chosen, self.card, self.values, self.grid, source.region, source.mpp)
        except WsikitError as error:
            raise WsikitError(f"{source.name}: {template_of(error)}") from error
        withheld = header.is_unfamiliar and found.label
        return found.model_copy(update={"label": UNCERTAIN}) if withheld else found

    def _index(self, channel: str) -> int:
        if channel not in self.channels:
            raise UsageError(
                f"There is no map of {channel!r}. {suggest(str(channel), self.channels)}"
            )
        return self.channels.index(channel)

    def _cells(self) -> CellMap:
        return CellMap(self.grid.select(self.readable), self.header.source.region)

    def _require(self, *kinds: Kind) -> None:
        if self.header.kind not in kinds:
            raise WsikitError(f"{self.title} holds {self.header.kind}, not {' or '.join(kinds)}.")

    def _over_cells(self, values: np.ndarray) -> Placed:
        width, height = np.multiply(values.shape[::-1], self.grid.stride_level0).tolist()
        return Placed(values, Box(*self.grid.origin_level0, width, height))
