"""Open a stored result. Arrays are read when they are first asked for."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from wsikit.errors import WsikitError
from wsikit.models.card import ModelCard
from wsikit.results.aggregation import aggregate, judge_slide
from wsikit.results.cells import CellMap
from wsikit.results.header import Header, Kind, Verdict, damaged, read_header
from wsikit.results.rules import choose_rule
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileGrid


class Placed(NamedTuple):
    """An array (rows, cols, ...) that is stretched over a box of the slide."""

    values: np.ndarray
    box: Box


class Explanation(NamedTuple):
    """Where a network looked: a map (rows, cols) from 0 to 1, and the method's name."""

    method: str
    values: np.ndarray
    box: Box


def open_result(path: str | PathLike[str]) -> "Result":
    """Open the `.zarr` folder that `classify` or `embed` wrote for a slide."""
    return Result(Path(path), read_header(Path(path)))


def overlay_path(store: Path) -> Path:
    return store.with_suffix(".png")


class Result:
    """One slide's tiles and what a model made of them. Rows of unreadable tiles are NaN."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.header = header

    def __repr__(self) -> str:
        return f"<Result {self.header.source.name!r}: {self.status}, label {self.label!r}>"

    @property
    def status(self) -> str:
        return self.header.status

    @property
    def label(self) -> str | None:
        return self.header.label

    @property
    def classes(self) -> list[str]:
        return self.header.classes

    @property
    def areas(self) -> dict[str, float]:
        """Area per class in `header.area_unit`: mm², or pixels with no resolution."""
        return self.header.areas

    @cached_property
    def card(self) -> ModelCard:
        """The card of the model that classified the slide."""
        self._require("probabilities", "attention")
        return ModelCard.checked(self._attributes("model")["card"], self.path)

    @cached_property
    def grid(self) -> TileGrid:
        """Every tile, readable or not. `grid.boxes_level0` is (N, 4): x, y, width, height."""
        stored = self._attributes("tiles")
        pairs = ("origin_level0", "tile_level0", "stride_level0", "shape")
        return TileGrid(
            **{key: tuple(stored[key]) for key in pairs}, cells=self._read("tiles/cells")
        )

    @cached_property
    def readable(self) -> np.ndarray:
        return self._read("tiles/readable")

    @cached_property
    def probabilities(self) -> np.ndarray:
        """float32 (N, classes)."""
        self._require("probabilities")
        return self._read("tiles/probabilities")

    @cached_property
    def attention(self) -> np.ndarray:
        """The weight (N,) that a slide-level head gave each tile. It is not a probability."""
        self._require("attention")
        return self._read("tiles/attention")[:, 0]

    @property
    def features(self) -> zarr.Array:
        """float32 (N, width), still on disk: slice it, or read it all with `[:]`."""
        self._require("features")
        return self._array("tiles/features")

    @property
    def channels(self) -> list[str]:
        """The names of the heatmap's channels."""
        self._require("probabilities", "attention")
        return ["attention"] if self.header.kind == "attention" else self.classes

    def measurements(self) -> tuple[list[str], np.ndarray]:
        """Column names that say what the values are, and the tiles' values (N, columns)."""
        if self.header.kind == "attention":
            return ["attention"], self.attention[:, None]
        return [f"prob_{name}" for name in self.classes], self.probabilities

    def heatmap(self, channel: str) -> Placed:
        """One channel's cells, float32 and NaN off tissue."""
        return self._over_cells(self._read("heatmap/0", self.channels.index(channel)))

    def top_classes(self) -> Placed:
        """The index of each cell's most probable class, and -1 off tissue."""
        cells = CellMap(self.grid.select(np.flatnonzero(self.readable)), self.header.source.region)
        return self._over_cells(cells.top_class(self.probabilities[self.readable]))

    def unreadable_cells(self) -> Placed:
        """True for each cell under a tile that could not be read."""
        cells = CellMap(self.grid, self.header.source.region)
        return self._over_cells(cells.mean((~self.readable).astype(np.float32)) > 0)

    @cached_property
    def thumbnail(self) -> Placed:
        return Placed(self._read("thumbnail"), Box(*self._attributes("thumbnail")["box_level0"]))

    @cached_property
    def tissue(self) -> Placed | None:
        """The tissue mask. An image that was taken whole has none."""
        if not (self.path / "tissue").exists():
            return None
        return Placed(self._read("tissue"), Box(*self._attributes("tissue")["box_level0"]))

    @cached_property
    def explanation(self) -> Explanation | None:
        """Where a whole-image model looked."""
        if not (self.path / "explanation").exists():
            return None
        stored = self._attributes("explanation")
        return Explanation(stored["method"], self._read("explanation"), Box(*stored["box_level0"]))

    def judge(self, rule: str | None = None) -> Verdict | None:
        """What a rule, or else the card's, makes of the stored tiles. Nothing is written.

        A slide with no tiles has no verdict, nor has one with unreadable tiles.
        """
        chosen = choose_rule(self.card, rule)
        if self.header.unreadable_tiles or not self.header.tiles:
            return None
        if self.header.kind == "attention":
            stored = self._attributes("tiles")["slide_probabilities"]
            return judge_slide(chosen, self.card, np.array(stored))
        source = self.header.source
        try:
            return aggregate(
                chosen, self.card, self.probabilities, self.grid, source.region, source.mpp
            )
        except WsikitError as error:
            raise WsikitError(f"{source.name}: {error}") from error

    def _require(self, *kinds: Kind) -> None:
        if self.header.kind not in kinds:
            raise WsikitError(f"{self.path} holds {self.header.kind}, not {' or '.join(kinds)}.")

    def _over_cells(self, values: np.ndarray) -> Placed:
        width, height = np.multiply(values.shape[::-1], self.grid.stride_level0).tolist()
        return Placed(values, Box(*self.grid.origin_level0, width, height))

    def _attributes(self, name: str) -> dict[str, Any]:
        try:
            return dict(zarr.open(self.path / name, mode="r").attrs)
        except (FileNotFoundError, ValueError) as error:
            raise damaged(self.path) from error

    def _array(self, name: str) -> zarr.Array:
        try:
            array = zarr.open_array(self.path / name, mode="r")
        except (FileNotFoundError, ValueError) as error:
            raise damaged(self.path) from error
        # Zarr fills in a missing chunk, which would turn a half-copied store into a wrong answer.
        chunks = array.shape[0] if name == "heatmap/0" else 1
        if array.size and len(list((self.path / name).glob("c.*"))) < chunks:
            raise damaged(self.path)
        return array

    def _read(self, name: str, index: int | slice = slice(None)) -> np.ndarray:
        try:
            return np.asarray(self._array(name)[index])
        except (RuntimeError, ValueError) as error:
            raise damaged(self.path) from error
