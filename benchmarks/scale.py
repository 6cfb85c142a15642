"""Measure how `wsikit classify` scales: a giant slide, a growing cohort, and a nightly archive.

    python benchmarks/scale.py [--slides 10 110] [--images 10 310] [--giant 200000 100000]
                               [--embedded 1000 10000] [--archives 10 1000 10000]

The cohorts' network is tiny, so that the pipeline's own time and memory show. Each run is the real
command on a local cluster; memory is each process's highest resident size, as Linux reports it.
`--embedded` runs every input through `embed`, which draws no pictures and so costs least.
`--archives` fills a results folder with copies of ten results, and times a night with nothing to do
and the adding of one image. An option with no number skips its part.
"""

import argparse
import os
import shutil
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
from tissue_slide import WORK

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.builders import tissue_on_glass, write_image, write_svs
from tests.tiny_models import write_tiny_model
from wsikit.pipeline.summary import read_rows
from wsikit.results.header import read_header, write_header
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

PERIOD_PX = 32_768
DISTINCT = 10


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


def classify(slides: Path, model: Path | str, out: Path, *options: object) -> Measured:
    return measure("classify", slides, model, out, *options)


def measure(verb: str, slides: Path, model: Path | str, out: Path, *options: object) -> Measured:
    command = [sys.executable, "-m", "wsikit_cli", verb, slides, "--model", model]
    command = [str(word) for word in (*command, "--out", out, *options)]
    started = time.monotonic()
    peaks = {}
    cpu = {}
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for process in (driver, *driver.children(recursive=True)):
                peaks[process.pid] = peak_bytes(process.pid)
                cpu[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(0.1)
    if driver.returncode:
        raise SystemExit(f"wsikit {verb} ended with status {driver.returncode}.")
    driver_mib, worker_mib = peaks.pop(driver.pid) / 2**20, max(peaks.values(), default=0) / 2**20
    return Measured(time.monotonic() - started, sum(cpu.values()), driver_mib, worker_mib)


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def giant_slide(size_px: tuple[int, int], work: Path) -> Path:
    """A folder with one slide: glass, with an island of tissue in every period."""
    path = work / "giant-{}-{}".format(*size_px) / "giant.svs"
    if not path.exists():
        island = array_painter(tissue_on_glass((2048, 2048), (0, 0, 2048, 2048)))

        def paint(x: int, y: int, side: int, downsample: int) -> np.ndarray:
            tile = np.full((side, side, 3), 245, np.uint8)
            width, height = (max(2048 // downsample - start, 0) for start in (x, y))
            if width and height:
                tile[:height, :width] = island(x, y, side, downsample)[:height, :width]
            return tile

        write_slide(path, size_px, paint, downsamples=(1, 4, 16, 64), period_px=PERIOD_PX)
    return path.parent


def cohort(kind: str, count: int, work: Path) -> Path:
    """A folder of slides of 512 px, microscope images of 224 px, or tiles of 128 px."""
    folder, suffix = work / f"{count}-{kind}", "svs" if kind == "slides" else "jpg"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        if (path := folder / f"{number}.{suffix}").exists():
            continue
        if number >= DISTINCT:
            path.write_bytes(path.with_stem(str(number % DISTINCT)).read_bytes())
        elif kind == "slides":
            write_svs(path, tissue_on_glass((512, 512), (0, 0, 384, 384), seed=number))
        else:
            side_px = 224 if kind == "images" else 128
            write_image(path, tissue_pixels((side_px, side_px), seed=number))
    return folder


def grow(kind: str, counts: list[int], work: Path, model: Path, scratch: Path) -> None:
    seconds = {}
    for count in counts:
        command = cohort(kind, count, work), model, scratch / f"{count}-{kind}", "--mpp", 0.5
        print(f"{count:,} {kind}: {(measured := classify(*command))}")
        seconds[count] = measured.seconds
        if count == counts[-1]:
            print(f"{count:,} {kind}, resumed: {classify(*command)}")
    for fewer, more in pairwise(seconds):
        each_s = (seconds[more] - seconds[fewer]) / (more - fewer)
        print(f"From {fewer:,} to {more:,} {kind}, each one more takes {each_s:.3f} s")


def embed_tiles(counts: list[int], work: Path, model: Path, scratch: Path) -> None:
    options = "--mpp", 0.5, "--tile-size", 128, "--stain", "none", "--workers", 0
    for count in counts:
        out = scratch / f"{count}-embedded"
        measured = measure("embed", cohort("tiles", count, work), model, out, *options)
        print(f"{count:,} tiles, embedded: {measured}", flush=True)


def copy_results(originals: Path, tiles: Path, out: Path) -> None:
    """Fill `out` with a result for each tile, from those of the distinct tiles."""
    pictures = Path(".wsikit", "pictures")
    (out / pictures).mkdir(parents=True)
    shutil.copy(originals / "wsikit-run.json", out)
    for tile in tiles.iterdir():
        original = int(tile.stem) % DISTINCT
        store = out / f"{tile.stem}.zarr"
        shutil.copytree(originals / f"{original}.zarr", store, copy_function=os.link)
        header = read_header(store)
        source = header.source.model_copy(update={"name": str(tile), "path": str(tile)})
        write_header(store, header.model_copy(update={"source": source}))
        os.link(originals / f"{original}.png", store.with_suffix(".png"))
        shutil.copyfile(
            originals / pictures / f"{original}.webp", out / pictures / f"{tile.stem}.webp"
        )


def keep_archives(counts: list[int], work: Path, model: Path, scratch: Path) -> None:
    options = "--mpp", 0.5, "--workers", 0
    originals = scratch / "originals"
    added = write_image(scratch / "added.jpg", tissue_pixels((128, 128), seed=DISTINCT))
    classify(cohort("tiles", DISTINCT, work), model, originals, *options)
    for count in counts:
        tiles = cohort("tiles", count, work)
        out = scratch / f"{count}-archive"
        copy_results(originals, tiles, out)
        steps = {"tables made anew": tiles, "a night with no change": tiles, "one added": added}
        for step, inputs in steps.items():
            print(
                f"{count:,} results, {step}: {classify(inputs, model, out, *options)}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slides", type=int, nargs="*", default=[10, 110])
    parser.add_argument("--images", type=int, nargs="*", default=[10, 310])
    parser.add_argument("--embedded", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--archives", type=int, nargs="*", default=[10, 1000, 10_000])
    parser.add_argument("--giant", type=int, nargs="*", default=[200_000, 100_000])
    parser.add_argument("--model", default="colorectal_fast", help="for the giant slide")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1], help="likewise")
    parser.add_argument("--work", type=Path, default=WORK, help="keeps the inputs")
    options = parser.parse_args()
    print(f"{cpu_count()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.workers if options.giant else ():
            folder = giant_slide(options.giant, options.work)
            out = Path(scratch, f"giant-{count}")
            measured = classify(folder, options.model, out, "--workers", count)
            size = "{:,} × {:,} px".format(*options.giant)
            print(f"{size}, {read_rows(out)[0].tiles:,} tiles, {count} workers: {measured}")
        model = write_tiny_model(Path(scratch, "model")).folder
        for kind in ("slides", "images"):
            grow(kind, getattr(options, kind), options.work, model, Path(scratch))
        if options.archives:
            keep_archives(options.archives, options.work, model, Path(scratch))
        embed_tiles(options.embedded, options.work, model, Path(scratch))


if __name__ == "__main__":
    main()
