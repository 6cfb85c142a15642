"""What the driver spends on each task, from one worker to the 32 of a machine with eight GPUs.

The driver is `classify`'s own process, with Dask's scheduler in it, over TLS, as on a local
cluster. It also writes every store and picture. The workers are real Dask workers in one other
process, where planning, reading and the network cost nothing.
"""

import argparse
import asyncio
import logging
import multiprocessing
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import dask
import numpy as np
import tissue_slide
from distributed import Scheduler, Security, SpecCluster, Worker
from feed import FreeEngine

import wsikit
from wsikit.pipeline.execution import local_cluster, tasks
from wsikit.pipeline.execution.runtime import Runtime
from wsikit.pipeline.execution.stores import Stores

THREADS = 4


def serve(orders, address, security, plan, card):
    """Add workers until there are as many as each order says."""

    def planned(samples, *_, **__):
        names = ({"path": str(sample.path), "name": sample.name} for sample in samples)
        return [
            replace(plan, sample=sample, source=plan.source.model_copy(update=name))
            for sample, name in zip(samples, names, strict=True)
        ]

    def read(_, block):
        yield np.zeros((block.window_count, 1, 1, 3), np.uint8), np.ones(block.window_count, bool)

    async def work():
        workers, options = [], {"nthreads": THREADS, "memory_limit": 0, "protocol": "tls"}
        while count := await asyncio.to_thread(orders.recv):
            while len(workers) < count:
                worker = Worker(address, security=security, **options | local_cluster._LOOPBACK)
                workers.append(await worker)
            orders.send(count)

    tasks.plan_samples, tasks.import_module = planned, len
    Runtime.read, Runtime.engines = read, lambda _: [FreeEngine(card)]
    dask.config.set(local_cluster._LOCAL_CONFIG)
    logging.disable()
    asyncio.run(work())


def spent(slides, model, cluster):
    """The driver's CPU seconds, those that went on storing results, and the tasks and tiles."""
    stored, publish = [], Stores._publish

    def timed(*arguments):
        start = time.thread_time()
        outcome = publish(*arguments)
        stored.append(time.thread_time() - start)
        return outcome

    start = time.process_time()
    before = cluster.scheduler.n_tasks
    with tempfile.TemporaryDirectory() as out, patch.object(Stores, "_publish", timed):
        rows = wsikit.classify(slides, model, out, scheduler=cluster)
        total = time.process_time() - start
    assert all(row.status == "ok" for row in rows), rows
    return total, sum(stored), cluster.scheduler.n_tasks - before, sum(row.tiles for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    tissue_slide.add_options(parser)
    parser.add_argument("--model", default="colorectal_fast")
    parser.add_argument("--side-mm", type=float, default=15)
    parser.add_argument("--slides", type=int, default=12)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 16, 32])
    options = parser.parse_args()
    model = wsikit.load_model(options.model)
    slide = tissue_slide.build(options, options.side_mm)
    plan = wsikit.plan_tiles(slide, model)
    security = Security.temporary()
    shared = local_cluster._LOOPBACK | {"protocol": "tls", "security": security, "port": 0}
    scheduler = {"cls": Scheduler, "options": shared}
    with (
        dask.config.set(local_cluster._LOCAL_CONFIG),
        SpecCluster({}, scheduler, security=security, silence_logs=logging.CRITICAL) as cluster,
        tempfile.TemporaryDirectory(dir=options.work) as folder,
    ):
        for number in range(options.slides):
            Path(folder, f"{number}.svs").hardlink_to(slide)
        orders, theirs = multiprocessing.Pipe()
        given = theirs, cluster.scheduler_address, security, plan, model.card
        process = multiprocessing.get_context("spawn").Process(
            None, serve, None, given, daemon=True
        )
        process.start()
        print(
            "| Workers | ms a task | Storing, ms a slide | Tiles/s on one core |\n|" + " --- |" * 4
        )
        for count in sorted(options.workers):
            orders.send(count)
            orders.recv()
            if count == min(options.workers):
                spent(Path(folder, "0.svs"), model, cluster)  # Imports.
            total, storing, submitted, tiles = spent(folder, model, cluster)
            print(
                f"| {count} | {(total - storing) / submitted * 1000:.1f} | "
                f"{storing / options.slides * 1000:.0f} | {tiles / total:,.0f} |",
                flush=True,
            )
        process.kill()


if __name__ == "__main__":
    main()
