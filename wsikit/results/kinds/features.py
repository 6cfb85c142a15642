"""A vector of features for each tile: what a backbone with no head gives."""

from typing import TYPE_CHECKING

from wsikit.models.card import ModelCard
from wsikit.results.header import Header
from wsikit.results.kinds.base import OutputKind

if TYPE_CHECKING:
    from wsikit.results.table import TileTable


class FeatureKind(OutputKind):
    name = "features"
    has_map = False
    is_streamed = True
    formats = ("hdf5", "trident", "clam", "stamp")

    def is_given_by(self, card: ModelCard) -> bool:
        return not card.classes

    def describe(self, header: Header) -> str:
        return f"Features of {header.tiles:,} tiles"

    def columns(self, table: "TileTable") -> list[str]:
        return [f"feature_{index}" for index in range(table.values.shape[1])]


FEATURES = FeatureKind()
