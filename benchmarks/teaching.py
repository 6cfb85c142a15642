"""How well and how fast a few painted tiles map a slide.

python benchmarks/teaching.py accuracy TABLE PATIENT...   # tiles of 150 px at 0.495 µm/px
python benchmarks/teaching.py speed SLIDE MPP
python benchmarks/teaching.py refit
"""

import os
import sys
import tempfile
import time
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
    for patient in patients:
        bands, classes = mosaic(Path(table), patient, path := work / f"{patient}.svs")
        for scale in (SIDE_PX * MPP, "glands"):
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


def speed(_: Path, path: str, mpp: str) -> None:
    start = time.monotonic()

    def say(what: str) -> None:
        print(f"{what}: {time.monotonic() - start:.1f} s, CPU {time.process_time():.1f} s")

    with wsikit.teach(path, mpp=float(mpp), device="cpu") as session:
        [slide] = session.slides
        say(f"{len(slide.plan):,} tiles planned")
        for at, name in enumerate("ab"):
            slide.label_tiles(np.arange(PAINTED) + at * len(slide.plan) // 2, name)
        session.wait(examples_only=True)
        slide.scores()
        say("First map")
        session.wait()
        slide.scores()
        say("Whole map")


def refit(work: Path) -> None:
    """On made-up features, since the time does not depend on them."""
    tissue = array_painter(wsikit.slides.synthetic.tissue_pixels((4096, 4096)))
    path = write_slide(work / "large.svs", (224 * 224,) * 2, tissue, period_px=4096)
    with wsikit.teach(path) as session:
        [slide] = session.slides
    tiles, random = np.arange(len(slide.plan)), np.random.default_rng(0)
    kinds = tiles * 4 // len(tiles)
    features = random.standard_normal((len(tiles), 768), np.float32)
    slide.features.values = features + random.standard_normal((4, 768), np.float32)[kinds] / 3
    slide.features.known[:] = True
    for painted in (PAINTED, 5000):
        for kind in range(4):
            slide.label_tiles(tiles[kinds == kind][:painted], f"class {kind}")
        slide.scores()
        start = time.process_time()
        slide.paint([(500, 500), (3000, 900)], 200, "class 0")
        slide.scores().top_classes()
        print(
            f"{len(tiles):,} tiles, {4 * painted} marked: CPU {time.process_time() - start:.2f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WSIKIT_HOME"] = folder
        os.environ.setdefault("WSIKIT_CACHE", folder)
        {it.__name__: it for it in (accuracy, speed, refit)}[sys.argv[1]](
            Path(folder), *sys.argv[2:]
        )
