"""A score or a risk for each tile, or any values that a user gave the tiles."""

from typing import TYPE_CHECKING

import numpy as np

from wsikit.models.card import ModelCard
from wsikit.models.outputs import ANSWER, Outputs
from wsikit.results.header import Header
from wsikit.results.kinds.base import Finished, OutputKind

if TYPE_CHECKING:
    from wsikit.results.table import TileTable


class ValueKind(OutputKind):
    """A model's values have a rule and a card. A user's own have neither."""

    name = "values"
    takes_rule = True
    is_explained = True

    def is_given_by(self, card: ModelCard) -> bool:
        return bool(card.outcome) and not card.slide_head

    def finish(self, outputs: Outputs, readable: np.ndarray, card: ModelCard) -> Finished:
        assert card.outcome is not None
        return Finished(card.outcome.value(outputs[ANSWER]))

    def allows_nan(self, header: Header) -> bool:
        return header.rule is None

    def limits(self, table: "TileTable", shown: np.ndarray) -> tuple[float, float]:
        """Return a model's own span, so that one colour means one value on every slide."""
        if table.header.rule is None or table.card.outcome is None:
            return super().limits(table, shown)
        return table.card.outcome.span


VALUES = ValueKind()
