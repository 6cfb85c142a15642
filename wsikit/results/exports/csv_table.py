"""A result's tiles as a CSV table."""

from pathlib import Path

from wsikit.results.table import BOX_COLUMNS, TileTable
from wsikit.spreadsheet import write_csv


def write_tile_table(result: TileTable, path: Path) -> None:
    """Each tile's box in level-0 pixels, and its measurements: blank if it is unreadable."""
    columns, values = result.columns, result.values
    boxes = result.grid.boxes_level0.round().astype(int)
    blank = [None] * len(columns)
    rows = (
        [*box.tolist(), *(row.astype(float).round(7).tolist() if readable else blank)]
        for box, row, readable in zip(boxes, values, result.readable, strict=True)
    )
    write_csv(path, [*BOX_COLUMNS, *columns], rows)
