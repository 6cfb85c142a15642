"""A probability for each class on each tile: what a classifier of tiles gives."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from wsikit.models.card import ModelCard
from wsikit.models.outputs import ANSWER, UNFAMILIARITY, Outputs
from wsikit.results.colours import Colour, class_colours
from wsikit.results.kinds.base import Finished, OutputKind

if TYPE_CHECKING:
    import pandas as pd

    from wsikit.results.table import TileTable


class ProbabilityKind(OutputKind):
    name = "probabilities"
    takes_rule = True
    has_classes = True
    gives_probabilities = True
    is_explained = True
    is_pictured = True
    formats = ("csv", "geojson", "geojson-regions", "ome-tiff", "tiatoolbox", "figure")
    class_column = "predicted"

    def is_given_by(self, card: ModelCard) -> bool:
        return bool(card.classes) and not card.outcome and not card.slide_head

    def finish(self, outputs: Outputs, readable: np.ndarray, card: ModelCard) -> Finished:
        return Finished(outputs[ANSWER], unfamiliarity=outputs.get(UNFAMILIARITY))

    def blank(self, tiles: int, card: ModelCard) -> Finished:
        finished = super().blank(tiles, card)
        if card.tissue_check is None:
            return finished
        return replace(finished, unfamiliarity=np.full(tiles, np.nan, np.float32))

    def columns(self, table: "TileTable") -> list[str]:
        return [f"prob_{name}" for name in table.classes]

    def frame(self, table: "TileTable") -> "pd.DataFrame":
        import pandas as pd

        frame = super().frame(table)
        top = np.where(table.readable, table.values.argmax(axis=1), -1)
        frame[self.class_column] = pd.Categorical.from_codes(top, table.classes)
        return frame

    def colours(self, table: "TileTable") -> dict[str, Colour]:
        return class_colours(table.card)


PROBABILITIES = ProbabilityKind()
