"""Stream a slide's tiles into a store, and give a stored result another rule."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from wsikit.atomic import replacing
from wsikit.errors import WsikitError
from wsikit.models.card import ModelCard
from wsikit.results.aggregation import class_areas
from wsikit.results.arrays import RowFile, write_array, write_group, write_heatmap
from wsikit.results.cells import CellMap
from wsikit.results.drafts import Draft, measure_store
from wsikit.results.header import Header, Kind, Provenance, Source, Status, write_header
from wsikit.results.pictures.colours import RAMP, class_colours
from wsikit.results.pictures.overlay import check_overlay_replaceable, save_overlay
from wsikit.results.rules import choose_rule
from wsikit.results.store import Explanation, Result, open_result, overlay_path
from wsikit.tiling.grid import TileGrid

if TYPE_CHECKING:
    from wsikit.tiling.tissue import TissueMask

THUMBNAIL_PX = 1280


class ResultWriter:
    """Builds the store at `path` (`NAME.zarr`) out of sight. Only `finish` makes it appear.

    Use it as a context manager, or call `close`. Features need no card, and get no picture.
    """

    def __init__(
        self,
        path: Path,
        source: Source,
        grid: TileGrid,
        provenance: Provenance,
        *,
        kind: Kind = "probabilities",
        card: ModelCard | None = None,
        rule: str | None = None,
    ) -> None:
        self._path, self._source, self._grid, self._provenance = path, source, grid, provenance
        self._kind, self._card = kind, None if kind == "features" else card
        self._rule = str(choose_rule(self._card, rule)) if self._card else None
        self._added = np.zeros(len(grid), bool)
        self._readable = np.zeros(len(grid), bool)
        self._rows: RowFile | None = None
        if self._card:
            check_overlay_replaceable(overlay_path(path))
        self._draft = Draft(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the draft. If `finish` was not reached, an earlier result stays as it was."""
        self._draft.discard()

    def add(
        self, indices: np.ndarray, values: np.ndarray, readable: np.ndarray | None = None
    ) -> None:
        """Store `values` (M, width) for the grid's tiles `indices` (M,). Attention may be (M,).

        Rows that are not `readable` (M,) are ignored, whatever they hold.
        """
        if not len(indices):
            return
        readable = np.ones(len(indices), bool) if readable is None else readable
        values = np.asarray(values, np.float32).reshape(len(indices), -1)
        self._check_finite(values[readable])
        rows = self._table(values.shape[1])
        if values.shape[1] != rows.width:
            raise ValueError(f"Rows are {rows.width} wide, not {values.shape[1]}.")
        rows.write(np.asarray(indices), np.where(readable[:, None], values, np.nan))
        self._added[indices], self._readable[indices] = True, readable

    def finish(
        self,
        *,
        tissue: "TissueMask | None" = None,
        thumbnail: np.ndarray | None = None,
        stain: Mapping[str, Any] | None = None,
        quality: Mapping[str, float | None] | None = None,
        flags: Sequence[str] = (),
        slide_probabilities: np.ndarray | None = None,
        explanation: Explanation | None = None,
        recorded: Mapping[str, Any] | None = None,
    ) -> Header:
        """Label the slide, draw its picture, and put both in place.

        Give `tissue`, or else a `thumbnail` of the source's region. Attention comes with the
        head's `slide_probabilities` (classes,). `recorded` adds to the provenance's.
        """
        if not self._added.all():
            raise WsikitError(
                f"{self._source.name}: {np.sum(~self._added):,} tiles never came back. Rerun it."
            )
        store = self._draft.store
        self._write_tiles(slide_probabilities)
        self._write_pictures(tissue, thumbnail, explanation)
        unreadable = int(np.sum(~self._readable))
        header = Header(
            kind=self._kind,
            status=_status(len(self._grid), unreadable, labelled=True),
            source=self._source,
            provenance=self._provenance,
            tiles=len(self._grid),
            unreadable_tiles=unreadable,
            classes=list(self._card.classes) if self._card else [],
            stain=None if stain is None else dict(stain),
            quality=dict(quality or {}),
            flags=list(flags),
        )
        if self._card:
            write_group(store / "model", {"card": json.loads(self._card.model_dump_json())})
            result = Result(store, header)
            result.card, result.grid, result.readable = self._card, self._grid, self._readable
            self._write_heatmap(result)
            result.header = header = _judged(result, self._rule)
            save_overlay(result, self._draft.folder / "overlay.png")
        recorded = {**self._provenance.recorded, **(recorded or {}), **measure_store(store)}
        provenance = self._provenance.model_copy(update={"recorded": recorded})
        write_header(store, header := header.model_copy(update={"provenance": provenance}))
        if self._card:
            # The picture goes first, so that no kill leaves a finished store without one.
            (self._draft.folder / "overlay.png").replace(overlay_path(self._path))
        self._draft.publish()
        return header

    def _table(self, width: int) -> RowFile:
        if self._rows is None:
            if self._card:
                width = len(self._card.classes) if self._kind == "probabilities" else 1
            self._rows = RowFile(self._draft.store / "tiles" / self._kind, len(self._grid), width)
        return self._rows

    def _check_finite(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise WsikitError(
                f"{self._source.name}: the model returned NaN or infinity, so nothing was stored. "
                "Try --precision fp32, or check the model's weights."
            )

    def _write_tiles(self, slide_probabilities: np.ndarray | None) -> None:
        grid, tiles = self._grid, self._draft.store / "tiles"
        attributes: dict[str, Any] = {
            "origin_level0": [float(value) for value in grid.origin_level0],
            "tile_level0": [float(value) for value in grid.tile_level0],
            "stride_level0": [float(value) for value in grid.stride_level0],
            "shape": [int(value) for value in grid.shape],
        }
        if slide_probabilities is not None:
            self._check_finite(slide_probabilities)
            attributes["slide_probabilities"] = [float(value) for value in slide_probabilities]
        self._table(0)
        write_group(tiles, attributes)
        write_array(tiles / "cells", grid.cells)
        write_array(tiles / "corners_level0", np.ascontiguousarray(grid.boxes_level0[:, :2]))
        write_array(tiles / "readable", self._readable)

    def _write_pictures(
        self,
        tissue: "TissueMask | None",
        thumbnail: np.ndarray | None,
        explanation: Explanation | None,
    ) -> None:
        store, box = self._draft.store, self._source.region
        if tissue is not None:
            thumbnail, box = tissue.thumbnail, tissue.box
            write_array(store / "tissue", tissue.mask, box_level0=list(map(float, box)))
        if thumbnail is None:
            raise ValueError("A result needs a tissue mask or a thumbnail.")
        image = Image.fromarray(thumbnail)
        image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
        write_array(store / "thumbnail", np.asarray(image), box_level0=list(map(float, box)))
        if explanation is not None:
            write_array(
                store / "explanation",
                np.asarray(explanation.values, np.float32),
                box_level0=list(map(float, explanation.box)),
                method=explanation.method,
            )

    def _write_heatmap(self, result: Result) -> None:
        """Also gives the result its areas, which come from the same cells."""
        source, grid = self._source, self._grid.select(np.flatnonzero(self._readable))
        if self._kind == "attention":
            values, channels = result.attention[self._readable, None], {"attention": RAMP[-1]}
        else:
            values, channels = result.probabilities[self._readable], class_colours(result.card)
            areas = class_areas(values, grid, source.region, source.mpp).tolist()
            named = dict(zip(result.classes, areas, strict=True))
            result.header = result.header.model_copy(update={"areas": named})
        planes = map(CellMap(grid, source.region).mean, values.T)
        write_heatmap(result.path / "heatmap", self._kind, channels, planes, grid, source.mpp)


def relabel(path: Path, rule: str | None) -> Header:
    """Apply another rule to a stored result, with no inference, and draw its picture again."""
    result = open_result(path)
    result.header = _judged(result, rule)
    check_overlay_replaceable(overlay_path(path))
    with replacing(overlay_path(path)) as draft:
        save_overlay(result, draft)
        write_header(path, result.header)
    return result.header


def _judged(result: Result, rule: str | None) -> Header:
    header, verdict = result.header, result.judge(rule)
    labelled = verdict is not None and verdict.label is not None
    return header.model_copy(
        update={
            "rule": str(choose_rule(result.card, rule)),
            "verdict": verdict,
            "status": _status(header.tiles, header.unreadable_tiles, labelled),
        }
    )


def _status(tiles: int, unreadable: int, labelled: bool) -> Status:
    if unreadable:
        return "partial"
    return "ok" if tiles and labelled else "no_tissue"
