"""Write tiles as image files, with a table of them that `train` takes."""

import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wsikit.cohorts.inputs import Inputs
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.execution.runner import Runner, reading_job, slide_job
from wsikit.pipeline.execution.scheduler import Job
from wsikit.pipeline.run_options import DEFAULT_TIMEOUT_S, DaskScheduler, RunOptions
from wsikit.planning.options import DEFAULT_MPP, DEFAULT_TILE_PX
from wsikit.planning.outlines import outlined_tiles
from wsikit.planning.plan import TilePlan
from wsikit.planning.planner import plain_grid, plan_slide
from wsikit.planning.selection import select
from wsikit.results.maps.cells import inside_px
from wsikit.slides import resolution
from wsikit.slides.discovery import PROFILE_LEFT_OUT, TILES_MARKER
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec

TABLE = "tiles.csv"

_FOLDER = "tiles"
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
}
_COARSEST_MPP = 100
_MAX_STEM_LENGTH = 60
_COLUMNS = ("path", "label", "patient", "slide", "site", "split", "mpp")
# Not minx, miny, width and height: in a table, those mean a region of `path`.
_SOURCE_COLUMNS = ("source", "source_x", "source_y", "source_width", "source_height")

_TableRow = list[object]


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
    workers: int | None = None,
    scheduler: DaskScheduler | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    progress: Progress = SILENT,
) -> list[Tiled]:
    """Write `out/tiles/` and `out/tiles.csv`, both whole or neither. Nothing is overwritten.

    Parameters
    ----------
    inputs, overlap_px, mpp, workers, scheduler, timeout_s
        As for `classify`.
    tile_px, target_mpp : optional
        By default 224 px at 0.5 µm/px, and a photograph with no resolution in its own pixels.
    outside : str, optional
        The class of the tissue that no outline touches.
    format : {"png", "jpg"}

    Returns
    -------
    list of Tiled
        One for each input, in order. An input that fails does not raise.

    Examples
    --------
    >>> [done] = wsikit.tile("slide.svs", "cut", tile_px=256, format="jpg")
    >>> done.status, done.tiles == len(list(Path("cut").rglob("*.jpg")))
    ('ok', True)
    """
    _check_options(format, mpp, target_mpp)
    tile_px = DEFAULT_TILE_PX if tile_px is None else tile_px
    spec = TileSpec((tile_px, tile_px), overlap_px, target_mpp)
    run_options = RunOptions(workers=workers, scheduler=scheduler, timeout_s=timeout_s)
    selection = select(inputs)
    if selection.single:
        run_options = run_options.in_process_by_default()
    if outside is not None and not any(sample.annotation for sample in selection.samples):
        raise UsageError(f"{Option('outside')} needs a table with an annotation column.")
    for name in _FOLDER, TABLE:
        if os.path.lexists(out / name):
            raise UsageError(f"{out / name} already exists. Use a new {Option('out')}.")

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tiles-", dir=out) as temporary:
        draft = Path(temporary)
        (draft / _FOLDER).mkdir()
        marker = {"tile_px": tile_px, "overlap_px": overlap_px}
        (draft / _FOLDER / TILES_MARKER).write_text(json.dumps(marker))
        writer = _TileWriter(draft, _Cutting(spec, mpp, outside), format, progress)
        with Runner(run_options, progress=progress) as runner:
            outcomes = writer.write(runner, selection.samples)
        if any(outcome.tiles for outcome in outcomes):
            (draft / _FOLDER).rename(out / _FOLDER)
            (draft / TABLE).rename(out / TABLE)
    return outcomes


def _check_options(format: str, mpp: float | None, target_mpp: float | None) -> None:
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


class _ChosenTiles(NamedTuple):
    plan: TilePlan
    labels: Sequence[str | None]
    has_icc_profile: bool


@dataclass(frozen=True)
class _Cutting:
    """How each input is cut. It is sent to the workers."""

    spec: TileSpec
    mpp: float | None
    outside: str | None

    def choose(self, sample: Sample) -> _ChosenTiles:
        """Return the tiles to write of a sample, with their labels."""
        with open_slide(sample.path, mpp=self.mpp, override_mpp=sample.mpp) as slide:
            spec = self.spec
            if spec.mpp is None and (slide.mpp or slide.is_whole_slide):
                spec = replace(spec, mpp=DEFAULT_MPP)
            labels: Sequence[str | None]
            if sample.annotation is not None:
                plan, labels = outlined_tiles(slide, sample, spec, self.outside)
            else:
                plan = plan_slide(slide, sample, *plain_grid(spec), shown=False)
                if sample.label is not None:
                    plan = _mostly_inside(plan)
                labels = [sample.label] * len(plan)
            return _ChosenTiles(plan, labels, bool(slide.reader.icc_profile()))


def _mostly_inside(plan: TilePlan) -> TilePlan:
    """Drop the tiles that are mostly outside a labelled image. They only repeat a neighbour."""
    if not len(plan):
        return plan
    inside = inside_px(plan.boxes_level0, plan.source.region)
    return plan.select(inside >= inside.max() / 2)


def _encode(format: str, windows: np.ndarray) -> list[bytes]:
    """Return each window as the content of an image file. This runs on the workers."""
    contents = []
    for window in windows:
        buffer = io.BytesIO()
        Image.fromarray(window).save(buffer, **_SAVE_OPTIONS[format])
        contents.append(buffer.getvalue())
    return contents


class _TileWriter:
    """Writes the tiles and their table into a draft folder. Only this process writes there."""

    def __init__(self, draft: Path, cutting: _Cutting, format: str, progress: Progress) -> None:
        self._draft = draft
        self._cutting = cutting
        self._format = format
        self._progress = progress
        self._planned_tiles = 0
        self._read_tiles = 0

    def write(self, runner: Runner, samples: Sequence[Sample]) -> list[Tiled]:
        """Write all the samples' tiles and the table, and return what became of each sample."""
        extra_columns = _extra_columns(samples)
        jobs = map(self._job, samples, _folder_names(samples))
        answers = runner.run(jobs, self._report, [sample.path for sample in samples])
        outcomes = []

        def table_rows() -> Iterator[_TableRow]:
            for sample, (outcome, rows) in zip(samples, answers, strict=True):
                extras = [sample.extra.get(column) for column in extra_columns]
                for row in rows:
                    yield [*row, *extras]
                outcomes.append(outcome)
                self._progress.advance("Inputs", len(outcomes), len(samples))

        write_csv(self._draft / TABLE, [*_COLUMNS, *_SOURCE_COLUMNS, *extra_columns], table_rows())
        return outcomes

    def _report(self) -> None:
        if self._planned_tiles:
            self._progress.advance("Reading", self._read_tiles, self._planned_tiles)

    def _job(self, sample: Sample, folder_name: str) -> Job[tuple[Tiled, list[_TableRow]]]:
        """Write one sample's tiles, and return its outcome and its rows of the table."""
        folder = self._draft / _FOLDER / folder_name
        try:
            chosen = yield from slide_job(self._cutting.choose, sample)
            files = yield from self._save(chosen.plan, folder)
        except WsikitError as error:
            shutil.rmtree(folder, ignore_errors=True)  # The table will list none of its tiles.
            return Tiled(sample.title, "failed", error=str(error)), []
        if files and chosen.has_icc_profile:
            (folder / PROFILE_LEFT_OUT).touch()
        return _outcome(sample, chosen.plan, len(files)), _table_rows(sample, chosen, files)

    def _save(self, plan: TilePlan, folder: Path) -> Job[dict[int, str]]:
        """Write the tiles that can be read, and return each one's path in the table, by index."""
        files = {}

        def save(_: int, tiles: np.ndarray, contents: list[bytes], readable: np.ndarray) -> None:
            folder.mkdir(exist_ok=True)
            for index, content, is_readable in zip(tiles.tolist(), contents, readable, strict=True):
                if is_readable:
                    row, col = plan.grid.cells[index]
                    name = f"r{row}_c{col}.{self._format}"
                    (folder / name).write_bytes(content)
                    files[index] = f"{_FOLDER}/{folder.name}/{name}"
            self._read_tiles += len(tiles)

        self._planned_tiles += len(plan)
        yield from reading_job([plan], save, partial(_encode, self._format))
        return files


def _outcome(sample: Sample, plan: TilePlan, written: int) -> Tiled:
    if written < len(plan):
        error = f"{len(plan) - written:,} tiles of {sample.path} are unreadable. Copy it again."
        return Tiled(sample.title, "partial", written, error, plan.notes)
    return Tiled(sample.title, "ok" if written else "no_tissue", written, notes=plan.notes)


def _table_rows(sample: Sample, chosen: _ChosenTiles, files: dict[int, str]) -> list[_TableRow]:
    plan = chosen.plan
    mpp = plan.feeds[0].preprocessing.mpp
    shared = sample.patient, sample.slide or sample.name, sample.site, sample.split, mpp
    windows_level0 = plan.block(np.arange(len(plan))).windows_level0
    boxes = windows_level0[:, 0].round(2).tolist()
    return [
        [files[index], chosen.labels[index], *shared, sample.name, *boxes[index]]
        for index in sorted(files)
    ]


def _extra_columns(samples: Sequence[Sample]) -> list[str]:
    """Return the other columns of the samples' tables, which the tiles inherit."""
    columns = dict.fromkeys(column for sample in samples for column in sample.extra)
    return [column for column in columns if column not in (*_COLUMNS, *_SOURCE_COLUMNS)]


def _folder_names(samples: Sequence[Sample]) -> list[str]:
    """Return a folder's name for each sample, numbered so that no two clash on any file system."""
    digits = len(str(len(samples)))
    names = []
    for number, sample in enumerate(samples, start=1):
        stem = re.sub(r"[^\w-]+", "_", sample.path.stem)[:_MAX_STEM_LENGTH]
        names.append(f"{number:0{digits}}-{stem}")
    return names
