"""Which parts of a class map are drawn faint."""

import numpy as np

from wsikit.results.cells import CellMap
from wsikit.results.table import TileTable

_UNSURE_BELOW = 0.6


def unsure_cells(table: TileTable) -> np.ndarray:
    """True for each cell of `top_classes` whose tiles' top probability is low.

    The bar is the one at which the model abstains, if it has one.
    """
    cells = CellMap(table.grid.select(table.readable), table.header.source.region)
    top = cells.mean(table.probabilities[table.readable].max(axis=1))
    return top < (table.card.calibration.uncertain_below or _UNSURE_BELOW)
