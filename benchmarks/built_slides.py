"""Learn from slide labels on slides that are built from real tiles, with small tumour foci.

    python benchmarks/built_slides.py COLORECTAL/labels.csv --out built

The tiles are those of Kather et al. (doi:10.5281/zenodo.53169), in a table with the columns path,
label and patient. A slide is a mosaic of one patient's tiles, and half of a patient's slides hold
one focus of tumour. These slides are built: they show that the method works, and are no measure of
how it does on real sections.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import wsikit
from wsikit.evaluation.report.wording import summarise
from wsikit.models.model import headless
from wsikit.models.slide_head import pool_slide
from wsikit.pipeline.embed import embed
from wsikit.slides.synthetic import array_painter, write_slide
from wsikit.spreadsheet import write_csv
from wsikit.training.mil import Embedding
from wsikit.training.output import MEAN_POOLING
from wsikit_cli.display import progress_display

TILE_PX, MPP = 150, 0.495
FOCUS = 2
# Complex stroma holds tumour cells, and background is no tissue.
BENIGN = ("adipose", "debris", "lymphocytes", "mucosa", "stroma")
ATTENTION_FOLDS = 3


def build(table, folder, slides_each, side, seed):
    """Write the slides. Returns each one's path, patient and (side, side) map of its focus."""
    pools = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(table.read_text().splitlines()):
        kind = "benign" if row["label"] in BENIGN else row["label"]
        pools[row["patient"]][kind].append(table.parent / row["path"])
    rng, slides = np.random.default_rng(seed), []
    for patient, pool in sorted(pools.items()):
        # A patient with only one kind of slide would let the stain give the label away.
        if len(pool["tumor"]) < FOCUS**2 or len(pool["benign"]) < side:
            continue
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
            slides.append((path.absolute(), patient, focus))
    return slides


def write_table(path, slides, tested=None):
    rows = [
        [slide, "tumor" if focus.any() else "normal", patient]
        + ([] if tested is None else ["test" if patient in tested else "train"])
        for slide, patient, focus in slides
    ]
    write_csv(path, ["path", "label", "patient", "split"][: len(rows[0])], rows)
    return path


def attention_on_foci(model, slides, features):
    """For each slide: the focus's share of the attention, and whether it holds the top tile."""
    featurizer = headless(model.card.backbone, model.preprocessing)
    rows = embed([path for path, _, _ in slides], featurizer, features, workers=0)
    head = model.network().head
    for row, (_, _, focus) in zip(rows, slides, strict=True):
        result = row.open()
        with torch.no_grad():
            attention, _ = pool_slide(head(torch.tensor(result.features[:])).numpy(), model.card)
        inside = focus[tuple(result.grid.cells.T)]
        yield attention[inside].sum(), inside[attention.argmax()], inside.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, default=Path("built-slides"))
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--stages", default="3", help="to pool; 8 suits vit_b16")
    parser.add_argument("--input-size", type=int, default=160)
    parser.add_argument("--slides", type=int, default=14, help="for each patient")
    parser.add_argument("--side", type=int, default=7, help="of a slide, in tiles")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    out, features = options.out, options.out / f"features-{options.model}-{options.stages}"
    slides = build(options.table, out / "slides", options.slides, options.side, options.seed)
    patients = sorted({patient for _, patient, _ in slides})
    settings = {
        "mode": "mil",
        "tile_size": TILE_PX,
        "target_mpp": MPP,
        "input_size": options.input_size,
        "stages": options.stages,
        "positive": "tumor",
        "organ": "slides built from colorectal tiles",
        "embedding": Embedding(features, workers=0),
        "overwrite": True,
    }
    table = write_table(out / "slides.csv", slides)
    with progress_display() as progress:
        trained = wsikit.train(
            table, options.model, out / "model", folds=len(patients), progress=progress, **settings
        )
    print(f"Built slides of {options.side**2} tiles, with a focus of {FOCUS**2}.")
    print(summarise(trained.metrics))
    print(f"{MEAN_POOLING}: {trained.metrics['about'][MEAN_POOLING]}")

    found = []
    for fold in range(ATTENTION_FOLDS):
        tested = patients[fold::ATTENTION_FOLDS]
        table = write_table(out / f"split-{fold}.csv", slides, tested)
        model = wsikit.train(
            table, options.model, out / f"split-{fold}", val_share=0, **settings
        ).model
        positives = [slide for slide in slides if slide[1] in tested and slide[2].any()]
        found += attention_on_foci(model, positives, features)
    share, on_top, area = np.mean(found, axis=0)
    print(
        f"On {len(found)} tumour slides of held-out patients, the focus is {area:.0%} of the tiles "
        f"and gets {share:.0%} of the attention. It holds the top tile in {on_top:.0%} of them."
    )


if __name__ == "__main__":
    main()
