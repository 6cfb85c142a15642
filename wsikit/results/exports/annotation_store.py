"""TIAToolbox's annotation store."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsikit.errors import missing_extra
from wsikit.results.table import TileTable


def write_annotation_store(result: TileTable, path: Path) -> None:
    """Write each readable tile in level-0 pixels, with its row, and its class as `type`."""
    boxes = result.grid.boxes_level0
    store = open_annotation_store(path)  # It names the extra, if TIAToolbox is missing.
    from tiatoolbox.annotation.storage import Annotation

    def tile(index: int) -> Annotation:
        x, y, width, height = boxes[index]
        properties: dict[str, Any] = result.row(index)
        if result.colours:
            properties["type"] = result.classes[result.values[index].argmax()]
        return Annotation(shapely.box(x, y, x + width, y + height), properties)

    with closing(store):
        store.append_many(map(tile, np.flatnonzero(result.readable).tolist()))
        store.commit()


def open_annotation_store(path: Path) -> Any:
    try:
        from tiatoolbox.annotation.storage import SQLiteStore
    except ImportError as error:
        raise missing_extra("tiatoolbox", "TIAToolbox's annotation store") from error

    class Store(SQLiteStore):
        @staticmethod
        def compile_options() -> list[str]:
            """TIAToolbox's own turns on SQLite extensions, which many builds of Python lack."""
            with closing(sqlite3.connect(":memory:")) as connection:
                return [option for (option,) in connection.execute("pragma compile_options")]

    return Store(path)
