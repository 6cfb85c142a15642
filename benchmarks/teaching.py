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

SIDE_PX, MPP, PAINTED, COLUMNS = 150, 0.495, 12, 6


def mosaic(table: Path, patient: str, path: Path) -> tuple[np.ndarray, list[str]]:
    """A slide with a band for each class that has 24 tiles or more, and each tile row's class."""
    rows = pd.read_csv(table).query("patient == @patient and label != 'background'")
    strips, labels = [], []
    for label, own in rows.groupby("label"):
        files = list(own.path.sample(frac=1, random_state=0))[:120] if len(own) >= 24 else []
        for start in range(0, len(files) - COLUMNS + 1, COLUMNS):
            strip = [Image.open(table.parent / it) for it in files[start : start + COLUMNS]]
            strips.append(np.hstack(strip))
            labels.append(str(label))
    pixels = np.vstack(strips)
    write_slide(path, pixels.shape[1::-1], array_painter(pixels), mpp=MPP, quality=95)
    return np.unique(labels, return_inverse=True)[1], sorted(set(labels))


def accuracy(work: Path, table: str, *patients: str) -> None:
    for patient in patients or sorted(set(pd.read_csv(table).patient)):
        bands, classes = mosaic(Path(table), patient, path := work / f"{patient}.svs")
        for scale in ("glands", SIDE_PX * MPP):
            with wsikit.teach(path, scale=scale) as session:
                session.wait()
                [slide], scores = session.slides, []
                top, height = slide.plan.boxes_level0[:, 1::2].T
                first, last = (
                    bands[(y // SIDE_PX).astype(int).clip(max=len(bands) - 1)]
                    for y in (top + height / 10, top + height * 0.9)
                )
                truth = np.where(first == last, first, -1)  # Tiles across two bands are left out.
                own = [np.flatnonzero(truth == at) for at in range(len(classes))]
                own = {at: tiles for at, tiles in enumerate(own) if len(tiles) > PAINTED}
                for seed in range(5):
                    random = np.random.default_rng(seed)
                    for at, tiles in own.items():
                        slide.label_tiles(random.choice(tiles, PAINTED, False), classes[at])
                    rest = np.isin(truth, list(own)) & (slide.labels() < 0)
                    said = np.array(session.classes)[slide.probabilities().argmax(1)]
                    scores.append(np.mean(said[rest] == np.array(classes)[truth[rest]]))
                    while slide.undo():
                        pass
            print(patient, scale, f"{len(own)} classes, {rest.sum()} tiles: {np.mean(scores):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WSIKIT_HOME"] = os.environ["WSIKIT_CACHE"] = folder
        accuracy(Path(folder), *sys.argv[1:])
