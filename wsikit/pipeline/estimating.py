"""A dry run: plan every input, and try a few blocks to estimate the time and the disk."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.pipeline.driving import Driver
from wsikit.pipeline.graph import Counted, Ended
from wsikit.pipeline.ledger import printable
from wsikit.pipeline.predicting import windows_per_block
from wsikit.pipeline.resume import Input
from wsikit.pipeline.tasks import Planned
from wsikit.pipeline.workers import Workers
from wsikit.progress import Progress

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
    inputs: Sequence[Input], driver: Driver, workers: Workers, scratch: Path, progress: Progress
) -> dict[Input, int | str]:
    """Each input's tiles, or why it would fail. The driver must write to `scratch`."""
    outcomes: dict[Input, int | str] = {}
    largest: dict[Input, Planned] = {}
    picture_px = []

    def count(bundle: Sequence[Input]) -> None:
        try:
            answers = driver.graph.plan(bundle)
        except WsikitError as error:
            if len(bundle) > 1:
                for each in bundle:
                    count([each])
                return
            answers = [error]
        for each, planned in zip(bundle, answers, strict=True):
            if isinstance(planned, WsikitError):
                outcomes[each] = printable(str(planned))
                continue
            tiles = len(planned.plans[0].grid)
            picture_px.append(_picture_px(planned))
            driver.graph.tell(Counted(inputs=1))
            if tiles > max((len(it.plans[0].grid) for it in list(largest.values())), default=0):
                largest.clear()
                largest[each] = planned
            outcomes[each] = tiles

    started = time.monotonic()
    for _ in driver.each(count, inputs):
        progress.advance("Planning", len(outcomes), len(inputs))
    progress.advance("Planning", len(inputs), len(inputs))
    seconds, size = time.monotonic() - started, 0.0
    counts = [each for each in outcomes.values() if isinstance(each, int)]
    if largest:
        each, planned = largest.popitem()
        compute, _ = driver.graph.describe_worker()
        _try(each, planned, 1, driver, scratch)  # The first batch is slow.
        round_tiles = windows_per_block(compute) * workers.blocks_at_once(compute)
        trial = _try(each, planned, round_tiles, driver, scratch)
        wanted = min(int(trial.tiles * _TRIAL_S / trial.inferring_s), _MAX_TRIAL_TILES)
        if wanted > 2 * trial.tiles and len(planned.plans[0].grid) > trial.tiles:
            trial = _try(each, planned, wanted, driver, scratch)
        seconds += sum(counts) * trial.inferring_s / trial.tiles + len(counts) * trial.writing_s
        size += sum(counts) * trial.tile_bytes / trial.tiles
        size += sum(picture_px) * trial.other_bytes / _picture_px(planned)
    progress.note(
        f"Would run {len(counts):,} of these, with {sum(counts):,} tiles: about "
        f"{timedelta(seconds=math.ceil(seconds))} here, and {math.ceil(size / 1e6):,} MB on disk."
    )
    return outcomes


def _try(each: Input, planned: Planned, tiles: int, driver: Driver, scratch: Path) -> _Trial:
    """Really run the input's first blocks."""
    whole = planned.plans[0]
    grid = whole.grid.select(np.sort(np.concatenate(whole.block_indices())[:tiles]))
    part = replace(planned, plans=tuple(replace(plan, grid=grid) for plan in planned.plans))
    started = inferred = time.monotonic()
    for news in driver.each(lambda _: driver.graph.write([(each, part)], lambda *_: None), [each]):
        if not isinstance(news, Ended) and news.done:
            inferred = time.monotonic()
    sizes = {file: file.stat().st_size for file in scratch.rglob("*") if file.is_file()}
    table = each.entry.store(scratch) / "tiles"
    tile_bytes = sum(size for file, size in sizes.items() if file.parent.parent == table)
    return _Trial(
        len(grid),
        inferred - started,
        time.monotonic() - inferred,
        tile_bytes,
        sum(sizes.values()) - tile_bytes,
    )


def _picture_px(planned: Planned) -> int:
    pixels = planned.tissue.thumbnail if planned.tissue else planned.thumbnail
    assert pixels is not None
    return pixels.size
