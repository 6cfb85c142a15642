"""Classify slides, images, folders or tables into a results folder."""

from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.pipeline.execution.workers import DEFAULT_TIMEOUT_S, DaskScheduler, WorkerOptions
from wsikit.pipeline.run import run
from wsikit.pipeline.settings import Models, RunSettings, choose_model
from wsikit.pipeline.summary import Row
from wsikit.planning.options import TileOptions
from wsikit.planning.selection import Inputs, PathLike, Region, select
from wsikit.progress import SILENT, Progress


def classify(
    inputs: Inputs,
    model: Models,
    out: PathLike = "wsikit-results",
    *,
    tile_px: int | None = None,
    overlap_px: int = 0,
    mpp: float | None = None,
    stain: str | None = None,
    rule: str | None = None,
    region: Region | None = None,
    ensemble: bool = False,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    scheduler: DaskScheduler | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress = SILENT,
) -> list[Row]:
    """Write a store and an overlay for each input under `out`, and return a row for each.

    An input that fails does not raise: its row says why. Finished inputs are not run again.
    One slide runs in this process, and more on worker processes unless `workers` is 0.
    `region` is a box or a shapely polygon in level-0 pixels, or outlines as for `--region`.
    `progress` is called on the caller's thread alone, and may raise to cancel.
    With `dry_run` nothing is written, and the rows of what would run are `waiting`.
    """
    chosen, options = choose_model(model, ensemble), TileOptions(tile_px, overlap_px, mpp, stain)
    if chosen.kind == "features":
        raise UsageError(f"{chosen.name} has no head, so it gives no labels. Use embed.")
    compute = Compute(device, precision, batch_size)
    where = WorkerOptions(workers, scheduler, timeout_s)
    selection = select(inputs, region)
    settings = RunSettings(chosen, selection.options(options), compute, rule)
    progress.note(chosen.card.describe())
    return run(selection, settings, out, where, overwrite, dry_run, progress)
