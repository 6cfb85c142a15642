"""Which parts of a class map are drawn faint."""

import numpy as np

from wsikit.models.card import ModelCard
from wsikit.results.maps.cells import CellMap
from wsikit.results.table import TileTable

_UNSURE_BELOW = 0.7


def unsure_below(card: ModelCard) -> float:
    """The bar at which the model abstains, if it has one."""
    return card.calibration.uncertain_below or _UNSURE_BELOW


def unsure_cells(table: TileTable) -> np.ndarray:
    """True for each cell of `top_classes` whose tiles' top probability is low.

    On unfamiliar tissue that is every cell, since a model can be very sure there.
    """
    cells = CellMap(table.grid.select(table.readable), table.header.source.region)
    top = cells.mean(table.probabilities[table.readable].max(axis=1))
    return top < (np.inf if table.header.is_unfamiliar else unsure_below(table.card))
