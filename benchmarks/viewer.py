"""How long napari takes to show a large result, and to follow a stroke with a map.

    xvfb-run -a python benchmarks/viewer.py [--flat] [--folder DIR]
    xvfb-run -a python benchmarks/viewer.py --only stroke
    xvfb-run -a python benchmarks/viewer.py --first-map SLIDE [--mpp X]

The result is of a synthetic 100,000 × 60,000 slide, with made-up probabilities of eight classes.
The clock starts with napari's empty window drawn, in a fresh process, and stops when the slide,
its heatmap and the panels are drawn. The other classes' hidden layers come after that.

A stroke is timed from the release of the mouse button to the new map on the screen, on a slide of
50,176 tiles, and on one of 100 mm² that is taught by cells. Their features are made up, and as
wide as the default backbone's.

The first map is of your own slide, with the default backbone and no stored features. It is timed
from Start teaching, and includes loading the network and two strokes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from wsikit.results.kinds.probabilities import PROBABILITIES

SIZE_PX = 100_000, 60_000
WINDOW_PX = 1366, 768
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
    feed = Feed(card.preprocessing, GroupStain())
    sample = Sample(Path(source.path), source.name)
    plan = TilePlan(
        sample, source, grid, grid.tile_level0, (feed,), tissue=tissue, thumbnail=tissue.thumbnail
    )
    values = np.float32(odds / odds.sum(axis=1, keepdims=True))
    readable = np.ones(len(grid), bool)
    scores = TileScores(plan, values, readable, PROBABILITIES, Provenance(model=card.name), card)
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
        from wsikit_napari.window import dock, take_over_window

        take_over_window(panels := dock(viewer))
        viewer.window.resize(*WINDOW_PX)
        assert panels.stage.open(folder / "first.zarr")

    viewer = napari.Viewer()
    viewer.window.resize(*WINDOW_PX)
    drawn_after(QApplication.processEvents)
    before = psutil.Process().memory_info().rss
    if plain:
        seconds = drawn_after(lambda: viewer.add_image(np.zeros((64, 64), np.uint8)))
        print(f"For comparison, napari's own time for a first image of 64 px: {seconds:.2f} s")
        return viewer.close()
    print(f"First result shown: {drawn_after(view):.2f} s")
    panels = viewer.window.dock_widgets["Slides (wsikit)"]
    stage = panels.stage
    print(f"Its hidden layers added: {drawn_after(stage.finish_placing):.2f} s more")
    print(f"Next result shown: {drawn_after(lambda: stage.open(folder / 'second.zarr')):.2f} s")
    tiles = len(stage.result.grid)
    jumps = [
        drawn_after(lambda n=n: panels.result.choose_tile(tiles * n // 6, jump=True))
        for n in range(6)
    ]
    print(f"Jump to a tile: {sorted(jumps)[3]:.2f} s (median of 6, among {tiles:,} tiles)")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"Peak memory over the empty window: {(peak - before) / 2**20:.0f} MiB")
    viewer.close()


class Window:
    """The window of `wsikit view` on a slide, under Teach."""

    def __init__(self, path, mpp=None):
        import napari

        from wsikit_napari.window import dock, take_over_window

        self.viewer = napari.Viewer()
        take_over_window(panels := dock(self.viewer))
        self.viewer.window.resize(*WINDOW_PX)
        assert panels.stage.open(path, mpp)
        panels.show_panel(panels.teach)
        self.panels, self.teach, self.state = panels, panels.teach, panels.teach.state
        self.until(lambda: True)

    def until(self, is_done):
        """Run the window until that holds, and draw it."""
        from qtpy.QtWidgets import QApplication

        while QApplication.processEvents() or not is_done():
            assert not self.panels.notice.text(), self.panels.notice.text()
            time.sleep(0.01)
        QApplication.processEvents()

    def start(self):
        self.teach.setup.start()
        self.until(lambda: self.state.slide is not None)
        return self.state.session, self.state.slide

    def press(self, name, tiles):
        """Paint from the first tile to the last, and return what lets go of the button."""
        from qtpy.QtCore import QPoint, Qt
        from qtpy.QtTest import QTest

        from wsikit_napari.canvas.world import canvas_of

        self.teach.pick_class(self.state.session.add_class(name))
        boxes = self.state.slide.plan.boxes_level0[tiles]
        canvas = canvas_of(self.viewer)
        places = self.panels.stage.viewport.to_screen(boxes[:, :2] + boxes[:, 2:] / 2)
        first, last = (QPoint(*place) for place in places.round().astype(int).tolist())
        QTest.mousePress(canvas, Qt.MouseButton.LeftButton, pos=first)
        QTest.mouseMove(canvas, last)
        self.until(lambda: True)
        return lambda: QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=last)

    def close(self):
        self.state.begin(None)
        self.viewer.close()


def strokes(folder, scale, side_px):
    import numpy as np

    from wsikit.slides import synthetic
    from wsikit_napari.qt.jobs import _running

    if not (path := folder / f"taught-{side_px}.svs").exists():
        tissue = synthetic.array_painter(synthetic.tissue_pixels((512, 512)))
        folder.mkdir(parents=True, exist_ok=True)
        size, levels = (side_px, side_px), (1, 4, 16, 32)
        synthetic.write_slide(path, size, tissue, mpp=0.5, downsamples=levels, period_px=8192)
    window = Window(path)
    window.teach.setup.scale.setCurrentIndex(max(window.teach.setup.scale.findData(scale), 0))
    session, slide = window.start()
    window.until(slide.features.known.any)
    session.close()
    values = slide.features.values
    width = values.shape[-1]
    random = np.random.default_rng(0)
    for quarter in np.array_split(values, 4):
        kind = random.standard_normal(width, np.float32)
        quarter[:] = random.standard_normal(quarter.shape, np.float32) + kind / 3
    count = len(slide.plan)
    slide.features.known[:] = True
    seconds = []
    for number in range(11):
        y = (number % 4 * 56 + 10.5 + number * 3) / 224 * side_px
        ends = [slide.tile_at(share * side_px, y) for share in (0.09, 0.225)]
        release = window.press(f"class {number % 4}", ends)
        window.until(lambda: not _running)
        last = window.state.map
        start = time.perf_counter()
        release()
        window.until(lambda: number == 0 or window.state.map is not last)  # noqa: B023
        seconds.append(time.perf_counter() - start)
    unit = "tiles" if scale else "cells"
    print(
        f"A stroke to the map: {np.median(seconds[1:]):.2f} s (median of 10; the longest "
        f"{max(seconds[1:]):.2f} s), for {count:,} {unit} of {width} features, with up to "
        f"{sum(session.counts().values()):,} examples. The target is 1 s."
    )
    window.close()


def first_map(path, mpp):
    window = Window(path, mpp)
    start = time.perf_counter()
    cpu_before = time.process_time()
    session, slide = window.start()
    count = len(slide.plan)

    def say(what):
        cpu = time.process_time() - cpu_before
        print(f"{what}: {time.perf_counter() - start:.1f} s ({cpu:.1f} s of CPU time)")

    say(f"Ready to paint on {count:,} cells")
    for name, tile in (("one", count // 4), ("other", 3 * count // 4)):
        window.press(name, [tile, tile])()
    window.until(lambda: window.state.map is not None)
    say(f"First map, of {session.status().done:,} tiles")
    window.until(lambda: window.state.shares)  # Only the map of the whole slide has shares.
    say("Whole map (the target is 120 s on two cores)")
    window.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--flat", action="store_true", help="give the slide no pyramid")
    parser.add_argument("--folder", type=Path, help="keep the large slides here, to use again")
    parser.add_argument("--only", choices=["build", "measure", "plain", "stroke"])
    parser.add_argument("--first-map", type=Path, metavar="SLIDE", help="time this slide instead")
    parser.add_argument("--mpp", type=float, help="its µm/px, if it states none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # No examples or features from an earlier run, and none left behind.
        os.environ["WSIKIT_HOME"] = os.environ["WSIKIT_CACHE"] = scratch
        root = Path(options.folder or scratch)
        folder = root / ("flat" if options.flat else "pyramid")
        if options.first_map:
            first_map(options.first_map, options.mpp)
        elif options.only == "build":
            build(folder, options.flat)
        elif options.only == "stroke":
            strokes(root, "glands", 224 * 224)
            strokes(root, None, 20_000)
        elif options.only:
            measure(folder, options.only == "plain")
        else:
            command = [sys.executable, __file__, "--folder", root]
            if options.flat:
                command.append("--flat")
            steps = ["measure", "plain", "stroke"]
            if not (folder / "second.zarr").exists():
                steps.insert(0, "build")
            for step in steps:
                subprocess.run([*command, "--only", step], check=True)
