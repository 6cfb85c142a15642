"""The cluster that each tile's features fall in. No model gives it: `cluster` makes it."""

from typing import TYPE_CHECKING

from wsikit.results.colours import Colour, palette
from wsikit.results.header import Header
from wsikit.results.kinds.base import OutputKind

if TYPE_CHECKING:
    import pandas as pd

    from wsikit.results.table import TileTable


class ClusterKind(OutputKind):
    """Values have a column for each cluster, which is 1 for the tile's own and otherwise 0.

    Exported tables give the cluster's number instead, counted from 1.
    """

    name = "clusters"
    has_classes = True
    is_pictured = True
    formats = ("csv", "geojson", "geojson-regions", "ome-tiff", "tiatoolbox", "figure")
    class_column = "cluster"
    class_noun = "cluster"
    class_map_title = "clusters"
    all_classes_title = "All clusters"

    def describe(self, header: Header) -> str | None:
        if not header.tiles:
            return None
        present = sum(area > 0 for area in header.areas.values())
        return f"{present} of the {len(header.classes)} clusters, none of which is a diagnosis"

    def columns(self, table: "TileTable") -> list[str]:
        return ["cluster"]

    def value_headings(self, table: "TileTable") -> list[str]:
        return table.classes

    def row(self, table: "TileTable", tile: int) -> dict[str, float]:
        if not table.readable[tile]:
            return {}
        return {"cluster": int(table.values[tile].argmax()) + 1}

    def frame(self, table: "TileTable") -> "pd.DataFrame":
        import pandas as pd

        numbers = pd.Series(table.values.argmax(axis=1) + 1, name="cluster", dtype="Int64")
        return numbers.where(table.readable).to_frame()

    def colours(self, table: "TileTable") -> dict[str, Colour]:
        return dict(zip(table.classes, palette(len(table.classes)), strict=True))


CLUSTERS = ClusterKind()
