"""The feed alone: a worker's tasks on a 40x JPEG slide, behind a network that costs nothing.

Each window is decoded, resized and cleaned for Macenko, as it would be for a GPU. Linux only.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import tissue_slide
from dask.system import cpu_count

from wsikit import plan_tiles
from wsikit.inference.compute import Compute
from wsikit.models.loading import load_model
from wsikit.models.outputs import ANSWER, UNFAMILIARITY
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.runtime import Runtime
from wsikit.pipeline.execution.scoring_jobs import batches
from wsikit.pipeline.settings import RunSettings

# The window's side and µm/px, the overlap, and the slide's µm/px.
CASES = (
    (224, 0.5, 0, 0.25),
    (224, 0.5, 0, 0.2527),
    (224, 0.5, 0, 0.2456),
    (224, 0.5, 112, 0.2527),
    (64, 1.16, 0, 0.2527),
)


class FreeEngine:
    """Stands for a GPU that answers at once."""

    backend = "none"
    precision = "fp16"
    compute = SimpleNamespace(device="cuda")
    batch_size = full_batch_size = 256

    def __init__(self, card):
        self._card = card

    def outputs(self, windows, stains):
        classes = len(self._card.classes)
        outputs = {ANSWER: np.full((len(windows), classes), 1 / classes, np.float32)}
        if self._card.tissue_check:
            outputs[UNFAMILIARITY] = np.zeros(len(windows), np.float32)
        return outputs


def start_runtime():
    global RUNTIME
    model = load_model("colorectal_fast")
    RUNTIME = Runtime(RunSettings(model), Compute(), lambda _: nullcontext())
    RUNTIME.engines = lambda: [FreeEngine(model.card)]


def read(block):
    tasks.score_blocks(RUNTIME, [[block]])
    return block.window_count


def rate(pool, blocks, readers):
    start_runtime()
    with pool(readers) as running:
        list(running.map(read, blocks[:readers]))
        start = time.perf_counter()
        return sum(running.map(read, blocks[readers:])) / (time.perf_counter() - start)


def gil_share(work):
    """The share of its time for which `work` holds the GIL.

    This thread sleeps and wakes. If it then has to wait for the GIL, Linux counts a second switch.
    """

    def switches():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        waited = []
        while not working.done():
            before = switches()
            time.sleep(0.001)
            waited.append(switches() - before > 1)
    working.result()
    return np.mean(waited)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    tissue_slide.add_options(parser)
    parser.add_argument("--side-mm", type=float, default=6)
    options = parser.parse_args()
    cores = cpu_count()
    free = gil_share(lambda: time.sleep(0.3))
    held = gil_share(lambda: sum(number for number in range(10**7)))
    print(f"The probe reads {free:.0%} for a thread that sleeps and {held:.0%} for pure Python.\n")
    print(
        f"| Window | Overlap | Slide, µm/px | 1 thread | {cores} threads | {cores} processes | "
        "Holds the GIL | Limit of one process |\n|" + " --- |" * 8
    )
    for side, mpp, overlap, slide_mpp in CASES:
        path = tissue_slide.build(options, options.side_mm, slide_mpp)
        plan = plan_tiles(path, tile_px=side, mpp=mpp, overlap_px=overlap, stain="macenko")
        blocks = [plan.block(tiles) for [(_, tiles)] in batches([plan], 128)]
        pools = (ThreadPoolExecutor, 1), (ThreadPoolExecutor, cores), (ProcessPoolExecutor, cores)
        rates = [rate(pool, blocks, readers) for pool, readers in pools]
        start_runtime()
        share = gil_share(lambda blocks=blocks: list(map(read, blocks)))
        cells = [f"{side} px at {mpp} µm/px", f"{overlap} px", slide_mpp]
        cells += [f"{windows_per_s:,.0f}" for windows_per_s in rates]
        cells += [f"{share:.0%}", f"{rates[0] / share:,.0f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
