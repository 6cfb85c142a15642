"""Learn from slide labels on slides that are built from real tiles, with small tumour foci.

    python benchmarks/built_slides.py COLORECTAL/labels.csv --out built

The tiles are those of Kather et al. (doi:10.5281/zenodo.53169), in a table with the columns path,
label and patient. A slide is a mosaic of one patient's stroma, debris and lymphocytes, and half of
a patient's slides hold one focus of tumour. These slides are built: they show that the method
works from pixels to a map, and are no measure of how it does on real sections.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import wsikit
from wsikit.files.spreadsheet import write_csv
from wsikit.models.pooling import tile_map
from wsikit.slides.synthetic import array_painter, write_slide
from wsikit.training.report import MEAN_POOLING

TILE_PX, MPP = 150, 0.495
FOCUS = 2
BENIGN = ("debris", "lymphocytes", "stroma")


def build(table, folder, slides_each, side, seed):
    """Write the slides. Returns each one's patient and (side, side) map of its focus, by path."""
    pools = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(table.read_text().splitlines()):
        kind = "benign" if row["label"] in BENIGN else row["label"]
        pools[row["patient"]][kind].append(table.parent / row["path"])
    rng = np.random.default_rng(seed)
    slides = {}
    for patient, pool in sorted(pools.items()):
        for number in range(slides_each):
            focus = np.zeros((side, side), bool)
            row, column = rng.integers(side - FOCUS + 1, size=2)
            focus[row : row + FOCUS, column : column + FOCUS] = number % 2
            files = np.resize(rng.permutation(pool["benign"]), (side, side))
            files[focus] = rng.permutation(pool["tumor"])[: focus.sum()]
            path = folder / f"{patient}-{number}-of-{side}-seed-{seed}.svs"
            if not path.exists():
                pixels = np.vstack([np.hstack(list(map(Image.open, line))) for line in files])
                size = pixels.shape[:2]
                write_slide(
                    path, size, array_painter(pixels), mpp=MPP, downsamples=(1, 4), quality=95
                )
            slides[path.resolve()] = patient, focus
    return slides


def top_tiles_on_foci(model, slides, features):
    """For each tumour slide, the share of the map's highest tiles that are its focus."""
    head = model.network().head
    for store in features.glob("*.zarr"):
        result = wsikit.open_result(store)
        _, focus = slides.get(Path(result.header.source.path).resolve(), (None, np.zeros(0)))
        if focus.any():
            with torch.no_grad():
                values = tile_map(head(torch.tensor(result.features[:])).numpy(), model.card)
            is_focus = focus[tuple(result.grid.cells.T)]
            yield is_focus[np.argsort(-values)[: is_focus.sum()]].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, default=Path("built-slides"))
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--input-size", type=int, help="by default, the backbone's")
    parser.add_argument("--slides", type=int, default=6, help="for each patient")
    parser.add_argument("--side", type=int, default=6, help="of a slide, in tiles")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    out, features = options.out, options.out / f"features-{options.model}-{options.input_size}"
    slides = build(options.table, out / "slides", options.slides, options.side, options.seed)
    rows = [
        (path, "tumor" if focus.any() else "normal", patient)
        for path, (patient, focus) in slides.items()
    ]
    write_csv(out / "slides.csv", ["path", "label", "patient"], rows)
    trained = wsikit.train(
        out / "slides.csv",
        options.model,
        out / "model",
        mode="mil",
        folds=3,
        tile_size=TILE_PX,
        target_mpp=MPP,
        input_size=options.input_size,
        positive="tumor",
        features=features,
        workers=0,
        overwrite=True,
    )
    print(f"{len(slides)} built slides of {options.side**2} tiles, with a focus of {FOCUS**2}.")
    print(trained)
    for name in ("Chosen inside the folds", MEAN_POOLING):
        print(f"{name}: {trained.metrics.about.get(name, 'none')}")
    share = np.mean(list(top_tiles_on_foci(trained.model, slides, features)))
    print(
        f"The model learnt from all the slides. {share:.0%} of its highest tiles are on the foci."
    )


if __name__ == "__main__":
    main()
