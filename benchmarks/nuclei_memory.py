"""The CPU time and the peak memory of each step on a slide of over three million nuclei.

A tile of discs is repeated over 22 × 22 mm, in place of the answers of the network. Each step is a
process of its own. A whole run also holds the network and the slide: see nuclei_speed.py.
The viewer needs a display, such as that of `xvfb-run -a`.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import wsikit
from wsikit.pipeline.scores import TileScores
from wsikit.results.corrections.nuclei import add_nucleus
from wsikit.results.header import Provenance
from wsikit.results.nuclei.shapes import measure_nuclei
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid

STEPS = "store", "napari", "edit", "csv", "parquet", "geojson", "h5ad"
_TILE_PX = 448
_TILES_A_SIDE = 100
_PITCH_PX = 25
_MASK_PX = 2800
_WINDOW_PX = 1366, 768
_FRAMES = 20


def store(slide, path):
    model = wsikit.load_model("nuclei_unet")
    plan = wsikit.plan_tiles(slide, model)
    side = _TILE_PX * _TILES_A_SIDE
    box = Box(0, 0, side, side)
    grid = lay_grid(box, (0.5, 0.5), TileSpec((_TILE_PX, _TILE_PX), mpp=0.5))
    sizes = {"bounds": box, "region": box, "size_level0": (side, side), "mpp": (0.5, 0.5)}
    mask = np.ones((_MASK_PX, _MASK_PX), bool)
    tissue = replace(plan.tissue, mask=mask, box=box, artefacts=None, obscured=None)
    plan = replace(plan, grid=grid, source=plan.source.model_copy(update=sizes), tissue=tissue)

    rows, cols = np.indices((_TILE_PX, _TILE_PX))
    is_inside = np.hypot(rows % _PITCH_PX - 12, cols % _PITCH_PX - 12) < 8
    labels = is_inside * (1 + rows // _PITCH_PX * _TILE_PX + cols // _PITCH_PX)
    with wsikit.open_slide(slide) as opened:
        pixels = opened.read_region((0, 0), (_TILE_PX, _TILE_PX), 0.5)
    found = measure_nuclei(labels, pixels, 0.5)
    outputs = {"found": np.empty(len(grid), object), "highlights": np.zeros((len(grid), 3), "f4")}
    for tile, corner in enumerate(grid.boxes_level0[:, :2]):
        outputs["found"][tile] = found.copy()
        outputs["found"][tile]["centre"] += corner
    readable = np.ones(len(grid), bool)
    provenance = Provenance(model=model.name)
    TileScores.from_outputs(plan, outputs, readable, model.card, None, provenance).save(path)


def use_viewer(result):
    """Open the map, pan at the zoom with the most outlines, and teach two classes."""
    import napari
    from qtpy.QtWidgets import QApplication

    from wsikit.viewing.editing import edited_scene
    from wsikit.viewing.nuclei import COARSEST_OUTLINED_MPP, Effect, NucleusClick
    from wsikit.viewing.scene import Scene
    from wsikit_napari.window import dock, take_over_window

    workbench = dock(napari.Viewer())
    take_over_window(workbench)
    stage = workbench.stage
    stage.viewer.window.resize(*_WINDOW_PX)
    stage.show(Scene(None, result))
    stage.finish_placing()
    stage.viewer.scene.camera.zoom = 1.01 / COARSEST_OUTLINED_MPP
    QApplication.processEvents()
    began = time.process_time()
    for frame in range(_FRAMES):
        stage.centre_on((9000 + 50 * frame, 9000))
        workbench.marks.grab()
    frame_ms = 1000 * (time.process_time() - began) / _FRAMES
    outlines = len(stage.nuclei.in_box(stage.viewport.box))
    print(f"Drawing {outlines:,} outlines takes {frame_ms:.0f} ms.", file=sys.stderr)

    centres = result.nuclei.centres_level0[:: len(result.nuclei) // 8].tolist()
    clicks = [NucleusClick(x, y, Effect.TEACH, "ab"[n % 2]) for n, (x, y) in enumerate(centres)]
    began = time.process_time()
    stage.show_edited(edited_scene(stage.scene, clicks[:1], print), None)
    stage.show_edited(edited_scene(stage.scene, clicks[1:], print), None)
    print(f"Teaching takes {time.process_time() - began:.1f} s.", file=sys.stderr)
    result.path.with_suffix(".corrections.json").unlink()


def take_step(step, slide, work):
    path = work / "slide.zarr"
    if step == "store":
        store(slide, path)
    result = wsikit.open_result(path)
    if step == "napari":
        use_viewer(result)
    elif step == "edit":
        add_nucleus(result, 5000, 5000, "positive" if result.nuclei.is_dab else "nucleus")
    elif step != "store":
        result.export(work / f"nuclei.{step}")
        (work / f"nuclei.{step}").unlink()
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    count = result.header.totals["nuclei"]
    print(f"| {step} | {count:,} | {time.process_time():.0f} s | {gib:.2f} GiB |")


def main():
    if sys.argv[1:2] == ["--step"]:
        return take_step(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", help="Any small slide in H&E or DAB, with a resolution.")
    slide = parser.parse_args().slide
    print("| Step | Nuclei | CPU time | Memory |\n" + "| --- " * 4 + "|", flush=True)
    with tempfile.TemporaryDirectory() as work:
        for step in STEPS:
            subprocess.run([sys.executable, __file__, "--step", step, slide, work], check=True)


if __name__ == "__main__":
    main()
