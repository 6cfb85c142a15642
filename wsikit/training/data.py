"""Read every window of a cohort once, cut exactly as `classify` cuts it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from dask.system import cpu_count

from wsikit.cohorts.findings import Finding, count, refuse_errors
from wsikit.errors import WsikitError
from wsikit.models.card import Preprocessing
from wsikit.planning.blocks import Block, release_slides
from wsikit.planning.planner import Plan
from wsikit.progress import Progress
from wsikit.stain.macenko import typical_fit
from wsikit.training.holding import allocate
from wsikit.training.job import Job
from wsikit.training.rows import Rows

_MAX_READERS = 4


@dataclass(frozen=True, eq=False)
class Windows:
    preprocessing: Preprocessing
    """The job's, with the training groups' typical stain as its target."""
    plans: list[Plan]
    rows: Rows
    """A sample's windows are in the order of its plan's tiles."""
    pixels: np.ndarray
    """uint8 (N, H, W, 3), as read."""
    stains: np.ndarray
    """float32 (N, 3, 3): what normalises each."""
    findings: list[Finding]


def read_windows(job: Job, plans: list[Plan], progress: Progress) -> Windows:
    preprocessing = job.card.preprocessing
    if empty := tuple(plan.sample.title for plan in plans if not len(plan.grid)):
        message = f"Found no tissue in {count(len(empty), 'slide')}. Take them out of the data."
        refuse_errors([Finding("error", message, empty)])
    if fits := dict.fromkeys(fit for i in job.trained_on if (fit := plans[i].stain.fit)):
        target = typical_fit(list(fits))
        preprocessing = preprocessing.model_copy(update={"stain_target": target})
        plans = [replace(plan, stain_target=target) for plan in plans]
    rows = Rows(np.array([len(plan.grid) * plan.windows_per_tile for plan in plans]))
    pixels = allocate((len(rows), *preprocessing.read_px[::-1], 3), np.uint8)
    _fill(pixels, plans, rows, progress)
    stains = rows.spread(np.array([plan.stain_matrix for plan in plans]))
    return Windows(preprocessing, plans, rows, pixels, stains, _unfitted(plans))


def _fill(pixels: np.ndarray, plans: list[Plan], rows: Rows, progress: Progress) -> None:
    def read(start: int, block: Block) -> int:
        per_tile = block.windows_level0.shape[1]
        places = (start + block.indices[:, None] * per_tile + np.arange(per_tile)).ravel()
        for part, readable in block.read():
            if not readable.all():
                raise WsikitError(
                    f"{block.path} has damaged tiles. Copy it again, or leave it out."
                )
            pixels[places[: len(part)]], places = part, places[len(part) :]
        return block.window_count

    parts = [
        (start, plan.block(indices))
        for start, plan in zip(rows.starts, plans, strict=True)
        for indices in plan.block_indices()
    ]
    pool, done = ThreadPoolExecutor(min(cpu_count(), _MAX_READERS)), 0
    try:
        for windows in pool.map(read, *zip(*parts, strict=True)):
            done += windows
            progress.advance("Reading", done, len(pixels))
    finally:
        pool.shutdown(cancel_futures=True)
        release_slides()


def _unfitted(plans: list[Plan]) -> list[Finding]:
    raw = {plan.sample.name: why for plan in plans if (why := plan.stain.unfitted_because)}
    message = f"No stain could be fitted for {count(len(raw), 'file')}, left unnormalised."
    items = tuple(f"{name} ({why})" for name, why in raw.items())
    return [Finding("note", message, items)] if raw else []
