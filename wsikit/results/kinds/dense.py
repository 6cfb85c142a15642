"""A probability for each class on each small cell of a tile: what a dense model gives."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from wsikit.models.card import ModelCard
from wsikit.models.outputs import ANSWER, CELL_LOGITS, Outputs
from wsikit.results.header import Header
from wsikit.results.kinds.base import Finished, Layout
from wsikit.results.kinds.probabilities import ProbabilityKind
from wsikit.results.maps.tissue_map import CellAnswers
from wsikit.tiling.dense_grid import DenseGrid

if TYPE_CHECKING:
    from wsikit.results.table import TileTable

CELL_PROBABILITIES = "cell_probabilities"
"""uint8 (tiles, side, side, classes), in 255ths. The cells of an unreadable tile are all 0."""

CERTAIN = 255
_VALUES_AT_ONCE = 2**22
# What a map is made from, at most. Neighbouring cells are averaged on a slide that has more.
_MOST_MAPPED_CELLS = 3_000_000
_MOST_MAPPED_VALUES = 12_000_000


class DenseKind(ProbabilityKind):
    """The map is made from the cells. A tile has the mean of its cells that lie on tissue."""

    name = "dense"
    format_version = 4
    is_explained = False
    arrays = (CELL_PROBABILITIES,)

    def is_given_by(self, card: ModelCard) -> bool:
        return bool(card.classes) and card.is_dense

    def reduce(self, outputs: Outputs, windows_level0: np.ndarray) -> Outputs:
        """Return the logits of each tile's one window, in half the memory."""
        largest = np.finfo(np.float16).max
        return {CELL_LOGITS: outputs[CELL_LOGITS][:, 0].clip(-largest, largest).astype(np.float16)}

    def join(self, outputs: Outputs, layout: Layout, card: ModelCard) -> Outputs:
        """Return the probabilities of the cells and of the tiles, with context from all around."""
        read = np.flatnonzero(layout.readable)
        parts = outputs[CELL_LOGITS]
        tile_count, side, _, _, class_count = parts.shape
        cells = DenseGrid(layout.grid.select(read), side, layout.region)
        logits = np.zeros((len(read), side, side, class_count), np.float16)
        for index in range(class_count):
            total = np.zeros(logits.shape[:3], np.float32)
            for scale, sigma in enumerate(card.context_cells):
                total += cells.blurred(parts[read, :, :, scale, index], sigma)
            logits[..., index] = total.clip(np.finfo(np.float16).min, np.finfo(np.float16).max)

        counts = _counted_cells(cells, layout)
        by_cell = np.zeros((tile_count, side, side, class_count), np.uint8)
        by_tile = np.full((tile_count, class_count), np.nan, np.float32)
        step = max(_VALUES_AT_ONCE // (side * side * class_count), 1)
        for start in range(0, len(read), step):
            some = slice(start, start + step)
            probabilities = softmax(logits[some].astype(np.float32), axis=-1)
            by_cell[read[some]] = np.round(probabilities * CERTAIN)
            by_tile[read[some]] = probabilities.mean(axis=(1, 2), where=counts[some, :, :, None])
        return {ANSWER: by_tile, CELL_PROBABILITIES: by_cell}

    def finish(self, outputs: Outputs, readable: np.ndarray, card: ModelCard) -> Finished:
        return Finished(outputs[ANSWER], arrays={CELL_PROBABILITIES: outputs[CELL_PROBABILITIES]})

    def blank(self, tiles: int, card: ModelCard) -> Finished:
        side = card.cells_per_side
        by_cell = np.zeros((tiles, side, side, len(card.classes)), np.uint8)
        return replace(super().blank(tiles, card), arrays={CELL_PROBABILITIES: by_cell})

    def cell_answers(self, table: "TileTable", header: Header) -> CellAnswers:
        by_cell = table.arrays[CELL_PROBABILITIES]
        if not table.readable.all():
            by_cell = by_cell[table.readable]
        _, side, _, class_count = by_cell.shape
        cells = DenseGrid(table.grid.select(table.readable), side, header.source.region)
        most_cells = min(_MOST_MAPPED_CELLS, _MOST_MAPPED_VALUES // class_count)
        probabilities, grid = cells.as_tiles(by_cell, most_cells)
        probabilities /= np.maximum(probabilities.sum(axis=1, keepdims=True), 1)
        return CellAnswers(probabilities, grid)


def _counted_cells(cells: DenseGrid, layout: Layout) -> np.ndarray:
    """Mark the cells that make their tile's mean: those on tissue, or all if it has none such.

    A model that was never shown glass gives it any class, which must not become the tile's.
    """
    counts = cells.is_inside.copy()
    if layout.tissue is not None:
        on_tissue = counts & cells.sampled(*layout.tissue)
        has_tissue = on_tissue.any(axis=(1, 2))
        counts[has_tissue] = on_tissue[has_tissue]
    counts[~counts.any(axis=(1, 2))] = True
    return counts


DENSE = DenseKind()
