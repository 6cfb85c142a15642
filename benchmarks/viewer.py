"""How long a result for a 100,000 × 60,000 slide takes to show in napari, and in how much memory.

    xvfb-run -a python benchmarks/viewer.py [--flat] [--folder DIR]

The slide is synthetic and full of tissue, and the eight classes' probabilities are made up:
the viewer's work does not depend on them. The clock starts with napari's empty window drawn, in
a fresh process, and stops when the slide, its heatmap and the panels are drawn. The other
classes' hidden layers come after that, between redraws.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SIZE_PX = 100_000, 60_000
CLASSES = "adipose background complex_stroma debris lymphocytes mucosa stroma tumor"


def build(folder, flat):
    import numpy as np
    from scipy import ndimage

    from wsikit import Sample, TilePlan, TileScores
    from wsikit.models.card import ModelCard
    from wsikit.planning.plan import Feed
    from wsikit.results.header import Provenance, Source
    from wsikit.slides import synthetic
    from wsikit.slides.fingerprint import fingerprint
    from wsikit.slides.opening import open_slide
    from wsikit.stain.group import GroupStain
    from wsikit.tiling.grid import TileSpec, lay_grid
    from wsikit.tiling.tissue import TissueMask

    path = synthetic.write_slide(
        folder / "slide.svs",
        SIZE_PX,
        synthetic.array_painter(synthetic.tissue_pixels((512, 512))),
        downsamples=(1,) if flat else (1, 4, 16, 32),
        quality=50,
        period_px=8192,
    )
    seen = {"window_px": (150, 150), "mpp": 0.495, "input_px": 160}
    card = ModelCard(
        name="made-up",
        backbone={"name": "resnet18", "architecture": "resnet18"},
        preprocessing=seen | {"scale": "physical", "mean": (0.5,) * 3, "std": (0.5,) * 3},
        classes=CLASSES.split(),
        positive_class="tumor",
    )
    with open_slide(path) as slide:
        source = Source.of(slide, path.name, fingerprint(path))
    grid = lay_grid(source.bounds, source.mpp, TileSpec((150, 150), mpp=0.495))
    noise = np.random.default_rng(0).standard_normal((*grid.shape, len(card.classes)), np.float32)
    odds = np.exp(100 * ndimage.gaussian_filter(noise, (8, 8, 0))).reshape(len(grid), -1)
    mask = np.ones((2190, 3650), bool)
    tissue = TissueMask(mask, source.bounds, synthetic.tissue_pixels((1280, 768), mpp=8), 0.0)
    feed, sample = Feed(card.preprocessing, GroupStain()), Sample(Path(source.path), source.name)
    plan = TilePlan(
        sample, source, grid, grid.tile_level0, (feed,), tissue=tissue, thumbnail=tissue.thumbnail
    )
    values, readable = np.float32(odds / odds.sum(axis=1, keepdims=True)), np.ones(len(grid), bool)
    scores = TileScores(plan, values, readable, "probabilities", Provenance(model=card.name), card)
    for name in ("first", "second"):
        scores.save(folder / f"{name}.zarr")


def measure(folder, plain):
    import resource

    import napari
    import numpy as np
    from qtpy.QtWidgets import QApplication

    def drawn_after(action):
        start = time.perf_counter()
        action()
        QApplication.processEvents()
        viewer.screenshot(canvas_only=True, flash=False)
        return time.perf_counter() - start

    def view():
        from wsikit_napari.window import dock

        assert dock(viewer).session.open(folder / "first.zarr")

    viewer = napari.Viewer()
    viewer.window.resize(1400, 900)
    drawn_after(QApplication.processEvents)
    before = psutil.Process().memory_info().rss
    if plain:
        seconds = drawn_after(lambda: viewer.add_image(np.zeros((64, 64), np.uint8)))
        print(f"For comparison, napari's own time for a first image of 64 px: {seconds:.2f} s")
        return viewer.close()
    print(f"First result shown: {drawn_after(view):.2f} s")
    session = viewer.window.dock_widgets["Slides (wsikit)"].session
    print(f"Its hidden layers added: {drawn_after(session.finish_placing):.2f} s more")
    print(f"Next result shown: {drawn_after(lambda: session.open(folder / 'second.zarr')):.2f} s")
    tiles = len(session.result.grid)
    jumps = [
        drawn_after(lambda n=n: session.choose_tile(tiles * n // 6, jump=True)) for n in range(6)
    ]
    print(f"Jump to a tile: {sorted(jumps)[3]:.2f} s (median of 6, among {tiles:,} tiles)")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"Peak memory over the empty window: {(peak - before) / 2**20:.0f} MiB")
    viewer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--flat", action="store_true", help="give the slide no pyramid")
    parser.add_argument("--folder", type=Path, help="keep the 1 GB slide here, and use it again")
    parser.add_argument("--step", choices=["build", "measure", "plain"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step == "build":
        build(options.folder, options.flat)
    elif options.step:
        measure(options.folder, options.step == "plain")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(options.folder or scratch) / ("flat" if options.flat else "pyramid")
            command = [sys.executable, __file__, "--folder", folder, *["--flat"] * options.flat]
            for step in ["build"] * (not (folder / "second.zarr").exists()) + ["measure", "plain"]:
                subprocess.run([*command, "--step", step], check=True)
