"""A result's tiles as a CSV table."""

from pathlib import Path

from wsikit.files.spreadsheet import write_csv
from wsikit.results.table import BOX_COLUMNS, TileTable


def write_tile_table(result: TileTable, path: Path) -> None:
    """Write each tile's box in level-0 pixels and its row, which is blank if it is unreadable."""
    columns = result.columns
    boxes = result.boxes_level0.round().astype(int).tolist()
    is_placed = result.header.source.coordinates == "level0"

    def line(tile: int) -> list[object]:
        box = boxes[tile] if is_placed else [None] * len(BOX_COLUMNS)
        row = result.row(tile)
        return [*box, *(row.get(column) for column in columns)]

    write_csv(path, [*BOX_COLUMNS, *columns], map(line, range(len(boxes))))
