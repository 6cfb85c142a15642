"""The feed alone: 224 px tiles at 0.5 µm/px from a 40x JPEG slide, with no model behind it."""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import tissue_slide
from dask.system import cpu_count

from wsikit import plan_tiles
from wsikit.planning.blocks import OpenSlides

SLIDES = OpenSlides()


def read(block):
    return sum(len(pixels) for pixels, _ in block.read(SLIDES))


def rate(pool, blocks, readers):
    with pool(readers) as running:
        list(running.map(read, blocks[:readers]))
        start = time.perf_counter()
        tiles = sum(running.map(read, (blocks * readers)[: 8 * readers]))
        return tiles / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tissue", type=Path, help=tissue_slide.TISSUE_HELP)
    pixels = tissue_slide.texture(parser.parse_args().tissue)
    with tempfile.TemporaryDirectory() as folder:
        path = tissue_slide.build(Path(folder), pixels, 48, 224 * 0.5)
        print("| Cores | Overlap | Threads, tiles/s | Processes, tiles/s |\n|" + " --- |" * 4)
        counts = [(2**n, 0) for n in range(cpu_count().bit_length())]
        for readers, overlap in [*counts, (1, 112)]:
            plan = plan_tiles(path, overlap_px=overlap, stain="macenko")
            blocks = [plan.block(indices) for indices in plan.block_indices()]
            rates = [
                rate(pool, blocks, readers) for pool in (ThreadPoolExecutor, ProcessPoolExecutor)
            ]
            print(f"| {readers} | {overlap} px | {rates[0]:,.0f} | {rates[1]:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
