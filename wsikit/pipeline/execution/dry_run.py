"""A dry run: plan every input, and try a few blocks to estimate the time and the disk."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import template_of
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.execution.jobs import bundles
from wsikit.pipeline.execution.scheduler import Scheduler
from wsikit.pipeline.execution.stores import Stores
from wsikit.pipeline.folder.ledger import printable
from wsikit.pipeline.folder.resume import Input
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.plan import TilePlan
from wsikit.slides.fingerprint import stamp

_TRYING = "Trying a few tiles"
_TRIAL_S = 5
_MAX_TRIAL_TILES = 20_000


@dataclass(frozen=True)
class _Trial:
    tiles: int
    inferring_s: float
    writing_s: float
    tile_bytes: int
    other_bytes: int


def estimate(
    inputs: Sequence[Input],
    samples: Sequence[Sample],
    settings: RunSettings,
    scheduler: Scheduler,
    scratch: Folder,
    progress: Progress,
) -> dict[Input, int | str]:
    """Each input's tiles, or why it would fail. `samples` has the finished inputs' too."""
    stores, started = Stores(settings, samples, scratch, SILENT), time.monotonic()
    outcomes: dict[Input, int | str] = {}
    largest: tuple[int, Input, TilePlan] | None = None
    picture_px = []
    grouped = bundles([each.sample for each in inputs], scheduler.executor.workers)
    jobs = (stores.jobs.plan([inputs[at].sample for at in bundle]) for bundle in grouped)

    def count() -> None:
        if len(outcomes) < len(inputs):
            progress.advance("Planning", len(outcomes), len(inputs))

    planned = scheduler.run(jobs, count)
    for bundle, answers in zip(grouped, planned, strict=True):
        for each, plan in zip((inputs[at] for at in bundle), answers, strict=True):
            if isinstance(plan, WsikitError):
                outcomes[each] = printable(template_of(plan))
                continue
            outcomes[each] = tiles = len(plan)
            picture_px.append(_picture_px(plan))
            if tiles > (largest[0] if largest else 0):
                largest = tiles, each, plan
    progress.advance("Planning", len(inputs), len(inputs))
    seconds, size = time.monotonic() - started, 0.0
    counts = [each for each in outcomes.values() if isinstance(each, int)]
    if largest:
        most, each, plan = largest
        report = partial(progress.advance, _TRYING, 0, 1)
        [windows] = scheduler.run([stores.jobs.block_windows()], report)
        order = np.concatenate(plan.block_indices())
        attempt = partial(_try, each, plan, order, stores, scheduler, scratch.path, report)
        attempt(1)  # The first batch is slow.
        windows *= scheduler.executor.capacity
        trial = attempt(max(windows // plan.windows_per_tile, 1))
        wanted = min(int(trial.tiles * _TRIAL_S / trial.inferring_s), _MAX_TRIAL_TILES)
        if wanted > 2 * trial.tiles and most > trial.tiles:
            trial = attempt(wanted)
        progress.advance(_TRYING, 1, 1)
        seconds += sum(counts) * trial.inferring_s / trial.tiles + len(counts) * trial.writing_s
        size += sum(counts) * trial.tile_bytes / trial.tiles
        size += sum(picture_px) * trial.other_bytes / _picture_px(plan)
    progress.note(
        f"Would run {len(counts):,} of these, with {sum(counts):,} tiles: about "
        f"{timedelta(seconds=math.ceil(seconds))} here, and {math.ceil(size / 1e6):,} MB on disk."
    )
    return outcomes


def _try(
    each: Input,
    plan: TilePlan,
    order: np.ndarray,
    stores: Stores,
    scheduler: Scheduler,
    scratch: Path,
    report: Callable[[], None],
    tiles: int,
) -> _Trial:
    """Really run the first of the input's tiles, which are in `order` block by block."""
    part = plan.select(np.sort(order[:tiles]))
    started = inferred = time.monotonic()
    done = stores.jobs.done

    def clock() -> None:
        nonlocal inferred, done
        report()
        if stores.jobs.done > done:
            inferred, done = time.monotonic(), stores.jobs.done

    list(scheduler.run([stores.write([(each, part, stamp(each.sample.path))])], clock))
    sizes = {file: file.stat().st_size for file in scratch.rglob("*") if file.is_file()}
    table = each.entry.store(scratch) / "tiles"
    tile_bytes = sum(size for file, size in sizes.items() if file.parent.parent == table)
    return _Trial(
        len(part),
        inferred - started,
        time.monotonic() - inferred,
        tile_bytes,
        sum(sizes.values()) - tile_bytes,
    )


def _picture_px(plan: TilePlan) -> int:
    assert plan.thumbnail is not None
    return plan.thumbnail.size
