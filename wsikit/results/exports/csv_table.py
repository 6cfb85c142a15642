"""A result's tiles as a CSV table."""

from pathlib import Path

from wsikit.files.spreadsheet import write_csv
from wsikit.results.table import BOX_COLUMNS, TileTable


def write_tile_table(result: TileTable, path: Path) -> None:
    """Each tile's box in level-0 pixels, and its measurements: blank if it is unreadable."""
    columns, boxes = result.columns, result.boxes_level0.round().astype(int).tolist()
    if result.header.source.coordinates != "level0":
        boxes = [[None] * len(BOX_COLUMNS)] * len(boxes)
    rows = ([*box, *map(result.row(index).get, columns)] for index, box in enumerate(boxes))
    write_csv(path, [*BOX_COLUMNS, *columns], rows)
