"""Score the tiles of plans in this process, with nothing stored."""

from collections.abc import Iterator, Sequence

import numpy as np

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.models.loading import Runnable
from wsikit.pipeline.execution.jobs import Jobs
from wsikit.pipeline.execution.steps import Job
from wsikit.pipeline.execution.workers import Placement, open_scheduler
from wsikit.pipeline.settings import Work
from wsikit.planning.options import Cutting
from wsikit.planning.planner import Plan
from wsikit.progress import SILENT, Progress

_PLANS_PER_JOB = 256


def predict_plans(
    plans: Sequence[Plan], model: Runnable, compute: Compute, progress: Progress = SILENT
) -> Iterator[np.ndarray]:
    """Each plan's (tiles, outputs) in turn. An unreadable tile is an error.

    A plan with no tiles gives an array of shape (0, 0).
    """
    work = Work((model,), Cutting(), compute)
    jobs, done, total = Jobs(work), 0, sum(len(plan.grid) for plan in plans)

    def job(own: Sequence[Plan]) -> Job[list[np.ndarray]]:
        outputs = [np.empty((0, 0), np.float32)] * len(own)

        def add(
            at: int, tiles: np.ndarray, values: np.ndarray, readable: np.ndarray, _: object
        ) -> None:
            nonlocal done
            if not readable.all():
                path = own[at].sample.path
                raise WsikitError(f"{path} has damaged tiles. Copy it again, or leave it out.")
            if not outputs[at].size:
                outputs[at] = np.empty((len(own[at].grid), values.shape[1]), np.float32)
            outputs[at][tiles] = values
            done += len(tiles)

        yield from jobs.score([[plan] for plan in own], add)
        return outputs

    starts = range(0, len(plans), _PLANS_PER_JOB)
    with open_scheduler(work, Placement(workers=0), True, progress) as scheduler:
        started = (job(plans[start : start + _PLANS_PER_JOB]) for start in starts)
        for outputs in scheduler.run(started, lambda: progress.advance("Tiles", done, total)):
            yield from outputs
