"""The memory and time of slide-level training with its defaults, as the cohort grows.

    python benchmarks/bags.py [--slides 250 500 1000] [--tiles 10000] [--width 1024] [--real-files]

Features are random, and half of the slides hold a focus of 1% of their tiles. A thousand files take
41 GB, so by default each is an HDF5 virtual dataset: a stretch of one shared pool, and a focus of
its own. Every tile is still read and computed on, but from the page cache, so the times leave the
disk out. --real-files writes them whole. Each cohort trains in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

POOL_SLIDES = 5
FOCUS_SHIFT = 10


def write_slides(folder, slides, tiles, width, real_files):
    rng = np.random.default_rng(0)
    size = max(tiles // 100, 1)
    pool = rng.standard_normal((POOL_SLIDES * tiles, width), np.float32)
    with h5py.File(folder / "pool.hdf", "w") as file:
        file["pool"] = pool
    shared = h5py.VirtualSource(folder / "pool.hdf", "pool", pool.shape, "f4")
    for number in range(slides):
        focus = rng.standard_normal((size, width), np.float32)
        focus += number % 2 * FOCUS_SHIFT / width**0.5
        start = rng.integers(len(pool) - tiles)
        rest = slice(start, start + tiles - size)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            if real_files:
                file["features"] = np.concatenate([focus, pool[rest]])
            else:
                file["focus"] = focus
                layout = h5py.VirtualLayout((tiles, width), "f4")
                layout[:size] = h5py.VirtualSource(".", "focus", focus.shape, "f4")
                layout[size:] = shared[rest]
                file.create_virtual_dataset("features", layout)


def train(folder, slides):
    """Train on so many slides, and return the seconds, CPU seconds, peak GiB and AUROC."""
    table, out = folder / f"{slides}.csv", folder / f"model-{slides}"
    rows = [f"{number}.h5,{'y' if number % 2 else 'n'}\n" for number in range(slides)]
    table.write_text("path,label\n" + "".join(rows))
    command = [sys.executable, "-m", "wsikit_cli", "train", table, "--mode", "mil", "--out", out]
    started = time.monotonic()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    auroc = json.loads((out / "metrics.json").read_text())["auroc"]
    cpu = usage.ru_utime + usage.ru_stime
    return time.monotonic() - started, cpu, usage.ru_maxrss / 2**20, auroc


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slides", type=int, nargs="+", default=[250, 500, 1000])
    parser.add_argument("--tiles", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--real-files", action="store_true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first = None
        write_slides(folder, max(options.slides), options.tiles, options.width, options.real_files)
        for slides in sorted(options.slides):
            seconds, cpu, peak, auroc = train(folder, slides)
            first = first or cpu / slides
            print(
                f"{slides:,} slides, {4 * slides * options.tiles * options.width / 1e9:.1f} GB: "
                f"{seconds:.0f} s, {cpu:.0f} s of CPU, {cpu / slides / first:.2f} times the first "
                f"cohort's for each slide; peak {peak:.2f} GiB; AUROC {auroc:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
