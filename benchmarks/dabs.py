"""How well eight dabs of each class map a tumour. The target is a Dice of 0.82.

    python benchmarks/dabs.py MPP IMAGE...

Beside each IMAGE lies its mask, NAME.tumour.png. A dab is one touch of the brush, at a random place
where all of it lies in its class. The Dice is that of the map which the user sees, against the mask
at its full resolution. Each image is taught with cells and with tiles, from the same dabs.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import wsikit

DABS = 8
RADII_UM = 10, 20
SEEDS = 10
SCALES = None, "cells", "glands"


def dice(tissue_map, truth: np.ndarray) -> float:
    mask = tissue_map.mask("tumour")
    box = tissue_map.box
    rows = (np.arange(truth.shape[0]) + 0.5 - box.y) * mask.shape[0] / box.height
    cols = (np.arange(truth.shape[1]) + 0.5 - box.x) * mask.shape[1] / box.width
    found = mask[rows.astype(int)][:, cols.astype(int)]
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def paint_dabs(slide, centres: dict[str, np.ndarray], radius_px: float, seed: int) -> None:
    random = np.random.default_rng(seed)
    for name, places in centres.items():
        on_tissue = (
            place for place in random.permutation(places) if slide.tile_at(*place) is not None
        )
        for _ in range(DABS):
            slide.paint([next(on_tissue)], radius_px, name)


def measure(path: Path, mpp: float, scale: str | None) -> None:
    truth = np.array(Image.open(path.with_suffix(".tumour.png")).convert("1"))
    depths = {
        "tumour": ndimage.distance_transform_edt(truth),
        "other": ndimage.distance_transform_edt(~truth),
    }
    with wsikit.teach(path, scale=scale, mpp=mpp, device="cpu") as session:
        session.wait()
        [slide] = session.slides
        for radius_um in RADII_UM:
            radius_px = radius_um / mpp
            centres = {
                name: np.argwhere(depth[::4, ::4] >= radius_px)[:, ::-1] * 4
                for name, depth in depths.items()
            }
            scores = []
            seconds = []
            for seed in range(SEEDS):
                paint_dabs(slide, centres, radius_px, seed)
                start = time.process_time()
                tissue_map = slide.scores().map
                seconds.append(time.process_time() - start)
                scores.append(dice(tissue_map, truth))
                while slide.undo():
                    pass
            print(
                f"{path.name}, scale {scale}, dabs of radius {radius_um} µm: Dice "
                f"{np.mean(scores):.3f} (SD {np.std(scores, ddof=1):.3f} over {SEEDS} draws); "
                f"{np.median(seconds):.2f} CPU s to fit and map"
            )


if __name__ == "__main__":
    for image in sys.argv[2:]:
        for tile_scale in SCALES:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["WSIKIT_HOME"] = folder
                measure(Path(image), float(sys.argv[1]), tile_scale)
