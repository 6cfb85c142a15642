"""Write tiles as image files, with a table of them that `train` takes."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wsikit.cohorts.inputs import Inputs, collect_inputs
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.predict import read_windows
from wsikit.planning.options import DEFAULT_MPP, DEFAULT_TILE_PX
from wsikit.planning.outlines import outlined_tiles
from wsikit.planning.plan import TilePlan
from wsikit.planning.planner import plain_grid, plan_slide
from wsikit.results.maps.cells import inside_px
from wsikit.slides import resolution
from wsikit.slides.discovery import PROFILE_LEFT_OUT, TILES_MARKER
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.tiling.grid import TileSpec

TABLE = "tiles.csv"

_FOLDER = "tiles"
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"compress_level": 1},
    "jpg": {"quality": 95, "subsampling": 0},
}
_COARSEST_MPP = 100
_COLUMNS = ("path", "label", "patient", "slide", "site", "split", "mpp")
# Not minx, miny, width and height: in a table, those mean a region of `path`.
_SOURCE_COLUMNS = ("source", "source_x", "source_y", "source_width", "source_height")


@dataclass(frozen=True)
class Tiled:
    """What became of one input. `status` is `ok`, `no_tissue`, `partial` or `failed`."""

    name: str
    status: str
    tiles: int = 0
    error: str | None = None
    notes: tuple[str, ...] = ()
    """What was left out or overruled in reading and tiling the input."""


@public
def tile(
    inputs: Inputs,
    out: Path = Path("wsikit-tiles"),
    *,
    tile_px: int | None = None,
    overlap_px: int = 0,
    target_mpp: float | None = None,
    mpp: float | None = None,
    outside: str | None = None,
    format: str = "png",
    progress: Progress = SILENT,
) -> list[Tiled]:
    """Write `out/tiles/` and `out/tiles.csv`, both whole or neither. Nothing is overwritten.

    Parameters
    ----------
    inputs, overlap_px, mpp
        As for `classify`.
    tile_px, target_mpp : optional
        By default 224 px at 0.5 µm/px, and a photograph with no resolution in its own pixels.
    outside : str, optional
        The class of the tissue that no outline touches.
    format : {"png", "jpg"}

    Returns
    -------
    list of Tiled

    Examples
    --------
    >>> [done] = wsikit.tile("slide.svs", "cut", tile_px=256, format="jpg")
    >>> done.status, done.tiles == len(list(Path("cut").rglob("*.jpg")))
    ('ok', True)
    """
    if format not in _SAVE_OPTIONS:
        raise UsageError(
            f"{Option('format')} cannot be '{format}'. {suggest(format, _SAVE_OPTIONS)}"
        )
    if mpp is not None:
        resolution.from_user(mpp)
    if target_mpp is not None and not 0 < target_mpp <= _COARSEST_MPP:
        raise UsageError(
            f"{Option('target_mpp')} must be above 0 and at most {_COARSEST_MPP} µm/px."
        )
    tile_px = DEFAULT_TILE_PX if tile_px is None else tile_px
    spec = TileSpec((tile_px, tile_px), overlap_px, target_mpp)
    samples = collect_inputs(inputs)
    if outside is not None and not any(sample.annotation for sample in samples):
        raise UsageError(f"{Option('outside')} needs a table with an annotation column.")
    for name in _FOLDER, TABLE:
        if os.path.lexists(out / name):
            raise UsageError(f"{out / name} already exists. Use a new {Option('out')}.")

    own = {*_COLUMNS, *_SOURCE_COLUMNS}
    extras = list({name: None for sample in samples for name in sample.extra if name not in own})
    outcomes: list[Tiled] = []

    def rows(folder: Path) -> Iterator[list[object]]:
        for sample, name in zip(samples, _folder_names(samples), strict=True):
            try:
                with open_slide(sample.path, mpp=mpp, override_mpp=sample.mpp) as slide:
                    plan, labels = _choose(slide, sample, spec, outside)
                    has_profile = bool(slide.reader.icc_profile())
                outcome, written = _write(sample, plan, labels, folder / name, format, progress)
                if written and has_profile:
                    (folder / name / PROFILE_LEFT_OUT).touch()
            except WsikitError as error:
                outcome, written = Tiled(sample.title, "failed", error=str(error)), []
            yield from ([*row, *map(sample.extra.get, extras)] for row in written)
            outcomes.append(outcome)
            progress.advance("Inputs", len(outcomes), len(samples))

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tiles-", dir=out) as temporary:
        draft = Path(temporary)
        (draft / _FOLDER).mkdir()
        marker = {"tile_px": tile_px, "overlap_px": overlap_px}
        (draft / _FOLDER / TILES_MARKER).write_text(json.dumps(marker))
        write_csv(draft / TABLE, [*_COLUMNS, *_SOURCE_COLUMNS, *extras], rows(draft / _FOLDER))
        if any(outcome.tiles for outcome in outcomes):
            (draft / _FOLDER).rename(out / _FOLDER)
            (draft / TABLE).rename(out / TABLE)
    return outcomes


def _write(
    sample: Sample,
    plan: TilePlan,
    labels: Sequence[str | None],
    folder: Path,
    format: str,
    progress: Progress,
) -> tuple[Tiled, list[list[object]]]:
    names = [f"r{row}_c{col}.{format}" for row, col in plan.grid.cells.tolist()]
    saved = np.zeros(len(plan), bool)

    def save(_: int, tiles: np.ndarray, pixels: np.ndarray, readable: np.ndarray) -> None:
        folder.mkdir(exist_ok=True)
        for index, each in zip(tiles[readable], pixels[readable], strict=True):
            Image.fromarray(each).save(folder / names[index], **_SAVE_OPTIONS[format])
        saved[tiles] = readable

    read_windows([plan], save, progress)
    mpp = plan.feeds[0].preprocessing.mpp
    facts = sample.patient, sample.slide or sample.name, sample.site, sample.split, mpp
    boxes = plan.block(np.arange(len(plan))).windows_level0[:, 0].round(2).tolist()
    rows = [
        [f"{_FOLDER}/{folder.name}/{names[it]}", labels[it], *facts, sample.name, *boxes[it]]
        for it in np.flatnonzero(saved).tolist()
    ]
    if len(rows) < len(plan):
        error = f"{len(plan) - len(rows):,} tiles of {sample.path} are unreadable. Copy it again."
        return Tiled(sample.title, "partial", len(rows), error, plan.notes), rows
    status = "ok" if rows else "no_tissue"
    return Tiled(sample.title, status, len(rows), notes=plan.notes), rows


def _choose(
    slide: Slide, sample: Sample, spec: TileSpec, outside: str | None
) -> tuple[TilePlan, Sequence[str | None]]:
    if spec.mpp is None and (slide.mpp or slide.is_whole_slide):
        spec = replace(spec, mpp=DEFAULT_MPP)
    if sample.annotation is not None:
        return outlined_tiles(slide, sample, spec, outside)
    plan = plan_slide(slide, sample, *plain_grid(spec), shown=False)
    if sample.label is not None and len(plan):
        # A tile that is mostly outside a labelled image would only repeat its neighbour.
        inside = inside_px(plan.boxes_level0, plan.source.region)
        plan = plan.select(inside >= inside.max() / 2)
    return plan, [sample.label] * len(plan)


def _folder_names(samples: list[Sample]) -> list[str]:
    """Numbered, so that no two clash on any file system."""
    digits = len(str(len(samples)))
    stems = (re.sub(r"[^\w-]+", "_", sample.path.stem)[:60] for sample in samples)
    return [f"{number:0{digits}}-{stem}" for number, stem in enumerate(stems, start=1)]
