"""Measure how `wsikit classify` scales: a giant slide, a growing cohort, and a resume.

    python benchmarks/scale.py [--slides 10 100 1000] [--giant 200000 100000] [--workers N...]

The network is tiny, so that the pipeline's own time and memory show. Each run is the real
command on a local cluster; memory is each process's highest resident size, as Linux reports it.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from dask.system import cpu_count

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.builders import tissue_on_glass, write_svs
from tests.tiny_models import write_tiny_model
from wsikit.pipeline.summary import read_rows
from wsikit.slides.synthetic import array_painter, write_slide

PERIOD_PX = 32_768
DISTINCT_SLIDES = 10


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    driver_mib: float
    worker_mib: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), "
            f"driver {self.driver_mib:.0f} MiB, worker {self.worker_mib:.0f} MiB"
        )


def classify(slides: Path, model: Path, out: Path, *options: object) -> Measured:
    command = [sys.executable, "-m", "wsikit_cli", "classify", slides, "--model", model]
    command = [str(each) for each in (*command, "--out", out, *options)]
    started, peaks, cpu = time.monotonic(), {}, {}
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for process in (driver, *driver.children(recursive=True)):
                peaks[process.pid] = peak_bytes(process.pid)
                cpu[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(0.2)
    if driver.returncode:
        raise SystemExit(f"wsikit classify ended with status {driver.returncode}.")
    driver_mib, worker_mib = peaks.pop(driver.pid) / 2**20, max(peaks.values(), default=0) / 2**20
    return Measured(time.monotonic() - started, sum(cpu.values()), driver_mib, worker_mib)


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def giant(size_px: tuple[int, int], root: Path, model: Path, workers: list[int]) -> None:
    """Glass with an island of tissue in every period."""
    island = array_painter(tissue_on_glass((2048, 2048), (0, 0, 2048, 2048)))

    def paint(x: int, y: int, side: int, downsample: int) -> np.ndarray:
        tile = np.full((side, side, 3), 245, np.uint8)
        width, height = (max(2048 // downsample - start, 0) for start in (x, y))
        if width and height:
            tile[:height, :width] = island(x, y, side, downsample)[:height, :width]
        return tile

    (folder := root / "giant").mkdir()
    write_slide(
        folder / "giant.svs", size_px, paint, downsamples=(1, 4, 16, 64), period_px=PERIOD_PX
    )
    for count in workers or [None]:
        out = root / f"giant-{count}"
        measured = classify(
            folder, model, out, *(["--workers", count] if count is not None else [])
        )
        [row] = read_rows(out)
        print(
            f"{size_px[0]:,} × {size_px[1]:,} px, {row.tiles:,} tiles, "
            f"workers {'by default' if count is None else count}: {measured}"
        )


def cohort(count: int, root: Path, model: Path) -> float:
    folder, out = root / f"cohort-{count}", root / f"cohort-{count}-results"
    folder.mkdir()
    for number in range(min(count, DISTINCT_SLIDES)):
        pixels = tissue_on_glass((512, 512), (0, 0, 384, 384), seed=number)
        write_svs(folder / f"{number}.svs", pixels)
    for number in range(DISTINCT_SLIDES, count):
        original = folder / f"{number % DISTINCT_SLIDES}.svs"
        (folder / f"{number}.svs").write_bytes(original.read_bytes())
    measured = classify(folder, model, out)
    print(f"{count:,} slides: {measured}")
    print(f"{count:,} slides, resumed: {classify(folder, model, out)}")
    return measured.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slides", type=int, nargs="*", default=[10, 100, 1000])
    parser.add_argument("--giant", type=int, nargs="*", default=[200_000, 100_000])
    parser.add_argument("--workers", type=int, nargs="*", default=[], help="for the giant slide")
    arguments = parser.parse_args()
    print(f"{cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = write_tiny_model(root / "model").folder
        if arguments.giant:
            giant(tuple(arguments.giant), root, model, arguments.workers)
        seconds = {count: cohort(count, root, model) for count in arguments.slides}
    for fewer, more in pairwise(seconds):
        each_s = (seconds[more] - seconds[fewer]) / (more - fewer)
        print(f"From {fewer:,} to {more:,} slides, each one more takes {each_s:.3f} s")


if __name__ == "__main__":
    main()
