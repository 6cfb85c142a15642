"""Write a slide's tiles into a store, and give a stored result another rule."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.results.arrays import RowFile, write_array, write_group, write_heatmap
from wsikit.results.drafts import Draft, measure_store
from wsikit.results.header import Header, Kind, write_header
from wsikit.results.pictures.colours import RAMP
from wsikit.results.pictures.overlay import check_overlay_replaceable, save_overlay
from wsikit.results.store import Result, open_result, overlay_path
from wsikit.results.table import TileTable
from wsikit.tiling.scattered import ScatteredGrid


class ResultWriter:
    """Builds the store at `path` (`NAME.zarr`) out of sight. Only `finish` makes it appear.

    Use it as a context manager, or call `close`. Only a classified slide gets a picture.
    """

    def __init__(self, path: Path, kind: Kind, tiles: int) -> None:
        self._path, self._kind, self._tiles = path, kind, tiles
        self._is_classified = kind in ("probabilities", "attention", "evidence", "clusters")
        self._rows: RowFile | None = None
        self._filled = np.zeros(tiles, bool)
        if self._is_classified:
            check_overlay_replaceable(overlay_path(path))
        self._draft = Draft(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the draft. If `finish` was not reached, an earlier result stays as it was."""
        self._draft.discard()

    def add(self, tiles: np.ndarray, values: np.ndarray) -> None:
        """Store `values` (M, width) for `tiles` (M,) now, since features are too many to hold."""
        if self._rows is None:
            folder = self._draft.store / "tiles" / self._kind
            self._rows = RowFile(folder, self._tiles, values.shape[1])
        if len(tiles):
            self._rows.write(tiles, values)
            self._filled[tiles] = np.isfinite(values).all(1) | (self._kind == "values")

    def finish(self, table: TileTable) -> Header:
        """Write the table, but for values that `add` has written, and put the store in place."""
        if self._rows is None:
            self.add(np.arange(self._tiles), table.values)
        if table.header.rule and self._kind == "values":  # Only a user's own may hold NaN.
            self._filled &= np.isfinite(table.values).all(1)
        if lost := np.sum(table.readable & ~self._filled):
            raise WsikitError(
                f"{self._path.stem}: {lost:,} tiles are NaN or never came back. Run it again."
            )
        store, header = self._draft.store, table.header
        _write_tiles(store / "tiles", table)
        for name, placed in (("thumbnail", table.thumbnail), ("tissue", table.tissue)):
            if placed is not None:
                write_array(store / name, placed.values, box_level0=list(map(float, placed.box)))
        if table.explanation is not None:
            method, values, box = table.explanation
            place = list(map(float, box))
            write_array(
                store / "explanation", np.asarray(values, "f4"), box_level0=place, method=method
            )
        if self._kind != "features":
            colours = table.colours or dict.fromkeys(table.channels, RAMP[-1])
            planes = (table.heatmap(name).values for name in table.channels)
            write_heatmap(
                store / "heatmap", self._kind, colours, planes, table.grid, header.source.mpp
            )
        if header.rule:
            write_group(store / "model", {"card": json.loads(table.card.model_dump_json())})
        if has_picture := self._is_classified or header.rule:
            check_overlay_replaceable(overlay_path(self._path))
            save_overlay(table, picture := self._draft.folder / "overlay.png")
        recorded = header.provenance.recorded | measure_store(store)
        provenance = header.provenance.model_copy(update={"recorded": recorded})
        write_header(store, header := header.model_copy(update={"provenance": provenance}))
        if has_picture:
            # The picture goes first, so that no kill leaves a finished store without one.
            picture.replace(overlay_path(self._path))
        self._draft.publish()
        return header


def relabel(path: Path, rule: str | None) -> Header:
    """Apply another rule to a stored result, with no inference, and draw its picture again."""
    result = open_result(path)
    result.header = result.labelled(result.header, rule)
    check_overlay_replaceable(overlay_path(path))
    with replacing(overlay_path(path)) as draft:
        save_overlay(result, draft)
        write_header(path, result.header)
    return result.header


def redraw(result: Result) -> None:
    """Replace a stored result's picture, unless that is the user's own."""
    check_overlay_replaceable(overlay_path(result.path))
    with replacing(overlay_path(result.path)) as draft:
        save_overlay(result, draft)


def _write_tiles(folder: Path, table: TileTable) -> None:
    grid = table.grid
    attributes: dict[str, Any] = {
        "origin_level0": [float(value) for value in grid.origin_level0],
        "tile_level0": [float(value) for value in grid.tile_level0],
        "stride_level0": [float(value) for value in grid.stride_level0],
        "shape": [int(value) for value in grid.shape],
    }
    if isinstance(grid, ScatteredGrid):
        attributes["scattered"] = True
    if table.slide_probabilities is not None:
        attributes["slide_probabilities"] = [float(value) for value in table.slide_probabilities]
    write_group(folder, attributes)
    write_array(folder / "cells", grid.cells)
    write_array(folder / "corners_level0", np.ascontiguousarray(grid.boxes_level0[:, :2]))
    write_array(folder / "readable", table.readable)
