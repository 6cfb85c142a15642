"""How fast a model gets through tissue on this machine, once it has started."""

import time
from collections.abc import Sequence

import numpy as np

from wsikit.files.documents import Record
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.models.model import Model
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.planning.plan import TilePlan

_BATCHES = 16
_MOST_WINDOWS = 1024


class Speed(Record):
    """Windows a second, for the network alone and with the time to read them."""

    network: float
    with_reading: float


def timed_plans(plans: Sequence[TilePlan], compute: Compute) -> list[TilePlan]:
    """Return the windows to time, as whole blocks of the largest plans.

    Scattered windows would take longer to read than a slide's do.
    """
    wanted = min(_BATCHES * (compute.resolved().batch_size or 1), _MOST_WINDOWS)
    chosen = []
    for plan in sorted(plans, key=len, reverse=True)[:wanted]:
        blocks = sorted(plan.block_indices(), key=len, reverse=True)
        chosen.append(plan.select(np.sort(np.concatenate(blocks)[:wanted])))
        wanted -= len(chosen[-1])
        if wanted == 0:
            break
    return chosen


def measure_speed(model: Model, plans: Sequence[TilePlan], compute: Compute) -> Speed:
    """Time reading and the network in turn. The times are added, as they share a CPU's cores."""
    sizes = [len(plan) for plan in plans]
    pixels = np.empty((sum(sizes), *model.preprocessing.read_px[::-1], 3), np.uint8)
    stains = np.repeat([plan.stain.matrix for plan in plans], sizes, axis=0)

    began = time.perf_counter()
    with Runner(RunOptions.in_process()) as runner:
        runner.read(plans, pixels, allow_unreadable=True)
    reading_s = time.perf_counter() - began
    with Engine(model, compute) as engine:
        warm_up = slice(2 * engine.batch_size)
        engine.run(pixels[warm_up], stains[warm_up])
        began = time.perf_counter()
        engine.run(pixels, stains)
        network_s = time.perf_counter() - began
    return Speed(
        network=len(pixels) / network_s, with_reading=len(pixels) / (network_s + reading_s)
    )
