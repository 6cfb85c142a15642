"""Plan, read and score tiles in this process, with nothing stored."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute
from wsikit.interface.keywords import public
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import Backbone
from wsikit.models.model import Model, headless
from wsikit.pipeline.execution.jobs import Jobs, batches, bundles
from wsikit.pipeline.execution.runtime import FatalError, Runtime, Task
from wsikit.pipeline.execution.steps import Job
from wsikit.pipeline.execution.workers import WorkerOptions, open_scheduler
from wsikit.pipeline.scores import TileScores
from wsikit.pipeline.settings import Models, RunSettings, choose_model
from wsikit.planning.blocks import damaged_tiles
from wsikit.planning.needs import Needs, require_suitable
from wsikit.planning.options import TileOptions
from wsikit.planning.plan import TilePlan
from wsikit.planning.selection import Region
from wsikit.planning.stain_check import require_same_stain, require_same_stain_in_cohort
from wsikit.planning.tiles import SlideLike, plan_one
from wsikit.tiling.grid import TileSpec

_HERE = WorkerOptions(workers=0)
_PLANS_PER_JOB = 256
_WINDOWS_PER_READ = 128


@public
def predict(
    slide: SlideLike | TilePlan,
    model: Models,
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
    progress: Progress = SILENT,
) -> TileScores:
    """Run a model over one slide, and return its tiles' scores. Nothing is written.

    The probabilities are those that `classify` would store.

    Parameters
    ----------
    slide : Slide, path-like or TilePlan
        A plan must have been made for this model, or with its window and its stain.
    model : Model, name or path-like
        With `ensemble`, several.
    tile_px, overlap_px, mpp, stain, region
        As in `classify`. A plan has settled these already.
    rule, ensemble, device, precision, batch_size, progress
        As in `classify`.

    Returns
    -------
    TileScores

    Examples
    --------
    >>> scores = wsikit.predict("slide.svs", "tiny-model", overlap_px=64, device="cpu")
    >>> bool(scores.to_frame()["prob_tumor"].max() > 0.5)
    True
    """
    chosen = choose_model(model, ensemble)
    options = TileOptions(tile_px, overlap_px, mpp, stain)
    settings = RunSettings(chosen, options, Compute(device, precision, batch_size), rule)
    if not isinstance(slide, TilePlan):
        plan = plan_one(slide, settings.needs, options, region)
    elif options != TileOptions() or region is not None:
        raise UsageError(
            "A plan has settled its tiles and stain. Give those options to plan_tiles."
        )
    else:
        plan = slide
        _require_same_input(plan, settings.needs)
    for note in plan.notes:
        progress.note(f"{plan.source.name}: {note}")
    [scores] = _score([plan], replace(settings, options=plan.options), progress, explains=True)
    return scores


def plan_cohort(
    samples: Sequence[Sample], model: Model, options: TileOptions, progress: Progress = SILENT
) -> list[TilePlan]:
    """A plan with no pictures for each sample. One that cannot be planned is an error."""
    settings, plans = RunSettings(model, options), {}
    jobs, grouped = Jobs(settings, samples), bundles(samples, whole_files=True)
    with open_scheduler(settings, _HERE, progress) as scheduler:
        fits = jobs.fit_ahead(bundled := [[samples[at] for at in it] for it in grouped])
        for done, _ in enumerate(scheduler.run(fits), 1):
            progress.advance("Stains", done, len(fits))
        started = (jobs.plan(bundle, shown=False) for bundle in bundled)
        for bundle, answers in zip(grouped, scheduler.run(started), strict=True):
            for at, answer in zip(bundle, answers, strict=True):
                if isinstance(answer, WsikitError):
                    raise answer
                plans[at] = answer
            progress.advance("Planning", len(plans), len(samples))
    in_order = [plans[index] for index in range(len(samples))]
    return require_same_stain_in_cohort(in_order, settings.needs)


def score_plans(
    plans: Sequence[TilePlan], model: Model, compute: Compute, progress: Progress = SILENT
) -> Iterator[TileScores]:
    """Each plan's scores in turn. An unreadable tile is an error."""
    with closing(_score(plans, RunSettings(model, compute=compute), progress)) as scored:
        for scores in scored:
            if not scores.readable.all():
                raise damaged_tiles(scores.plan.sample.path)
            yield scores


def read_windows(
    plans: Sequence[TilePlan],
    use: Callable[[int, np.ndarray, np.ndarray, np.ndarray], None],
    progress: Progress = SILENT,
) -> None:
    """Read every window, and call `use` with them on several threads, never after this has ended.

    It gets the plan's index, the windows' numbers in that plan (M,), their uint8 (M, H, W, 3)
    pixels before the stain matrix, and which of them could be read (M,).
    """
    done, total = 0, sum(len(plan) for plan in plans)

    def read(runtime: Runtime, parts: Sequence[tuple[int, np.ndarray]]) -> int:
        for at, tiles in parts:
            per_tile = plans[at].windows_per_tile
            numbers = (tiles[:, None] * per_tile + np.arange(per_tile)).ravel()
            for pixels, readable in runtime.read(plans[at].block(tiles)):
                used = users.submit(use, at, numbers[: len(pixels)], pixels, readable)
                if error := used.exception():  # A full disk is not the slide's fault.
                    raise FatalError(error) from error.__cause__
                numbers = numbers[len(pixels) :]
        return sum(len(tiles) for _, tiles in parts)

    def count(tiles: int) -> None:
        nonlocal done
        done += tiles

    def job() -> Job[None]:
        yield (
            (Task(read, (parts,), [plans[at].sample.path for at, _ in parts], infers=True), count)
            for parts in batches(plans, _WINDOWS_PER_READ)
        )

    unused = Needs.plain(TileSpec((1, 1))).preprocessing
    settings = RunSettings(headless(Backbone(name="none", architecture="none"), unused))
    # A cancel leaves the reading threads behind, since they may hang, but it waits for `use`.
    with (
        open_scheduler(settings, _HERE, progress) as scheduler,
        ThreadPoolExecutor(scheduler.executor.capacity, "wsikit-use") as users,
    ):
        list(scheduler.run([job()], lambda: progress.advance("Reading", done, total)))


def _score(
    plans: Sequence[TilePlan], settings: RunSettings, progress: Progress, explains: bool = False
) -> Generator[TileScores, None, None]:
    jobs, total = Jobs(settings), sum(len(plan) for plan in plans)
    score = partial(jobs.score, explains=explains)
    starts = range(0, len(plans), _PLANS_PER_JOB)
    with open_scheduler(settings, _HERE, progress, (it.sample.path for it in plans)) as scheduler:
        started = (score(plans[start : start + _PLANS_PER_JOB]) for start in starts)
        for scored in scheduler.run(started, lambda: progress.advance("Tiles", jobs.done, total)):
            yield from scored


def _require_same_input(plan: TilePlan, needs: Needs) -> None:
    """Refuse a plan for another window or stain, which would give plausible and wrong answers."""
    planned = tuple(feed.preprocessing for feed in plan.feeds)
    wanted = needs.preprocessing
    is_plain = plan.options.always_grid
    is_its_own = not is_plain and planned == needs.preprocessings
    is_same_window = all(
        getattr(planned[0], field) == getattr(wanted, field)
        for field in ("window_px", "read_px", "mpp", "icc")
    )
    is_same_stain = (plan.stain_method, plan.stain.target) == TileOptions().stain_of(wanted)
    is_alike = is_same_window and is_same_stain and wanted.window_px and not needs.voters
    if not (is_its_own or is_alike):
        raise UsageError(
            f"{needs.name} sees {wanted.describe()} with its own stain step, and this plan is for "
            "other pixels. Make it with plan_tiles(slide, model=model)."
        )
    with plan.options.open(plan.sample) as slide:
        require_suitable(slide, plan.sample, needs)
    require_same_stain(plan, needs)
