"""A class for each cell of a grid, with the classes' colours."""

from typing import NamedTuple, Self

import numpy as np

from wsikit.results.pictures.certainty import unsure_cells
from wsikit.results.pictures.colours import Colour
from wsikit.results.table import Placed, TileTable

FAINT = 0.35
"""An unsure cell's share of the map's opacity."""


class ClassMap(NamedTuple):
    cells: Placed
    """An index into `colours` for each cell, or -1."""
    colours: dict[str, Colour]
    faint: np.ndarray | None = None
    faint_means: str = "Faint: the model is unsure"

    @classmethod
    def of(cls, table: TileTable, colours: dict[str, Colour] | None = None) -> Self:
        faint = unsure_cells(table) if table.header.kind == "probabilities" else None
        return cls(table.top_classes(), colours or table.colours, faint)

    def rgba(self) -> np.ndarray:
        table = [*((*colour, 255) for colour in self.colours.values()), (0, 0, 0, 0)]
        rgba = np.array(table, np.uint8)[self.cells.values]
        if self.faint is not None:
            rgba[self.faint & (self.cells.values >= 0), 3] = round(255 * FAINT)
        return rgba
