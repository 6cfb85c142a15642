"""Read every window of a cohort once, cut exactly as `classify` cuts it."""

from dataclasses import dataclass

import numpy as np

from wsikit.cohorts.findings import Finding, count, refuse_errors
from wsikit.models.card import Preprocessing
from wsikit.pipeline import predict
from wsikit.planning.blocks import damaged_tiles
from wsikit.planning.plan import TilePlan
from wsikit.progress import Progress
from wsikit.stain.macenko import typical_fit
from wsikit.training.holding import allocate
from wsikit.training.job import Job
from wsikit.training.rows import Rows


@dataclass(frozen=True, eq=False)
class Windows:
    preprocessing: Preprocessing
    """The job's, with the training groups' typical stain as its target."""
    plans: list[TilePlan]
    rows: Rows
    """A sample's windows are in the order of its plan's tiles."""
    pixels: np.ndarray
    """uint8 (N, H, W, 3), as read."""
    stains: np.ndarray
    """float32 (N, 3, 3): what normalises each."""
    findings: list[Finding]


def read_windows(job: Job, plans: list[TilePlan], progress: Progress) -> Windows:
    preprocessing = job.card.preprocessing
    if empty := tuple(plan.sample.title for plan in plans if not len(plan.grid)):
        message = f"Found no tissue in {count(len(empty), 'slide')}. Take them out of the data."
        refuse_errors([Finding("error", message, empty)])
    if fits := dict.fromkeys(fit for i in job.trained_on if (fit := plans[i].stain.fit)):
        target = typical_fit(list(fits))
        preprocessing = preprocessing.model_copy(update={"stain_target": target})
        plans = [plan.with_stain(plan.stain.towards(target)) for plan in plans]
    rows = Rows(np.array([len(plan.grid) * plan.windows_per_tile for plan in plans]))
    pixels = allocate((len(rows), *preprocessing.read_px[::-1], 3), np.uint8)

    def keep(at: int, windows: np.ndarray, read: np.ndarray, readable: np.ndarray) -> None:
        if not readable.all():
            raise damaged_tiles(plans[at].sample.path)
        pixels[rows.starts[at] + windows] = read

    predict.read_windows(plans, keep, progress)
    stains = rows.spread(np.array([plan.stain.matrix for plan in plans]))
    return Windows(preprocessing, plans, rows, pixels, stains, _unfitted(plans))


def _unfitted(plans: list[TilePlan]) -> list[Finding]:
    raw = {plan.sample.name: why for plan in plans if (why := plan.stain.unfitted_because)}
    message = f"No stain could be fitted for {count(len(raw), 'file')}, left unnormalised."
    items = tuple(f"{name} ({why})" for name, why in raw.items())
    return [Finding("note", message, items)] if raw else []
