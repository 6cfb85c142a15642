"""How well a dozen painted tiles of each class map the rest of a slide. The target is 0.85.

    python benchmarks/teaching.py TABLE [PATIENT...]

TABLE has the path, label and patient of tiles of 150 px at 0.495 µm/px. Each patient's tiles are
laid out as one slide. It is taught at the default scale, and at the scale of its tiles.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import wsikit
from wsikit.slides.synthetic import array_painter, write_slide

SIDE_PX = 150
MPP = 0.495
PAINTED = 12
COLUMNS = 6


def mosaic(table: Path, patient: str, path: Path) -> tuple[np.ndarray, list[str]]:
    """A slide with a band for each class that has 24 tiles or more, and each tile row's class."""
    rows = pd.read_csv(table).query("patient == @patient and label != 'background'")
    strips, labels = [], []
    for label, tiles in rows.groupby("label"):
        files = list(tiles.path.sample(frac=1, random_state=0))[:120] if len(tiles) >= 24 else []
        for start in range(0, len(files) - COLUMNS + 1, COLUMNS):
            strip = [Image.open(table.parent / name) for name in files[start : start + COLUMNS]]
            strips.append(np.hstack(strip))
            labels.append(str(label))
    pixels = np.vstack(strips)
    write_slide(path, pixels.shape[1::-1], array_painter(pixels), mpp=MPP, quality=95)
    return np.unique(labels, return_inverse=True)[1], sorted(set(labels))


def accuracy(work: Path, table: str, *patients: str) -> None:
    for patient in patients or sorted(set(pd.read_csv(table).patient)):
        path = work / f"{patient}.svs"
        bands, classes = mosaic(Path(table), patient, path)
        for scale in ("glands", SIDE_PX * MPP):
            with wsikit.teach(path, scale=scale) as session:
                session.wait()
                [slide] = session.slides
                scores = []
                top, height = slide.plan.boxes_level0[:, 1::2].T
                first, last = (
                    bands[(y // SIDE_PX).astype(int).clip(max=len(bands) - 1)]
                    for y in (top + height / 10, top + height * 0.9)
                )
                truth = np.where(first == last, first, -1)  # Tiles across two bands are left out.
                by_class = {}
                for label in range(len(classes)):
                    tiles = np.flatnonzero(truth == label)
                    if len(tiles) > PAINTED:
                        by_class[label] = tiles
                for seed in range(5):
                    random = np.random.default_rng(seed)
                    for label, tiles in by_class.items():
                        slide.label_tiles(random.choice(tiles, PAINTED, False), classes[label])
                    rest = np.isin(truth, list(by_class)) & (slide.labels() < 0)
                    said = np.array(session.classes)[slide.probabilities().argmax(1)]
                    scores.append(np.mean(said[rest] == np.array(classes)[truth[rest]]))
                    while slide.undo():
                        pass
            print(
                patient,
                scale,
                f"{len(by_class)} classes, {rest.sum()} tiles: {np.mean(scores):.3f}",
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WSIKIT_HOME"] = os.environ["WSIKIT_CACHE"] = folder
        accuracy(Path(folder), *sys.argv[1:])
