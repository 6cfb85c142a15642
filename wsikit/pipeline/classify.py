"""Classify slides, images, folders or tables into a results folder."""

from collections.abc import Sequence

from wsikit.inference.compute import Compute
from wsikit.models.ensemble import joint_card, load_models
from wsikit.models.loading import Model
from wsikit.pipeline.execution.workers import DEFAULT_TIMEOUT_S, DaskScheduler, Placement
from wsikit.pipeline.run import run
from wsikit.pipeline.settings import Work
from wsikit.pipeline.summary import Row
from wsikit.planning.options import Cutting
from wsikit.planning.selection import Inputs, PathLike, Region, select
from wsikit.progress import SILENT, Progress
from wsikit.results.rules import choose_rule


def classify(
    inputs: Inputs,
    model: PathLike | Model | Sequence[PathLike | Model],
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
    models = load_models(model, ensemble)
    card = joint_card(models)
    cutting = Cutting(tile_px, overlap_px, mpp, stain)
    chosen = choose_rule(card, rule)
    compute = Compute(device, precision, batch_size)
    placement = Placement(workers, scheduler, timeout_s)
    selection = select(inputs, region)
    work = Work(models, cutting, compute, card, str(chosen), selection.outlined, selection.shape)
    progress.note(card.describe())
    return run(selection, work, out, placement, overwrite, dry_run, progress)
