"""Label mosaics of a training run's held-out tiles by the rules `focus` and `mean`.

    python benchmarks/foci.py MODEL_DIR predictions.csv

A mosaic is drawn from the held-out answers, so no network runs. Its tiles are independent, whereas
the false alarms of a real slide come in lumps.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from wsikit.models.card import UNCERTAIN
from wsikit.models.loading import load_model
from wsikit.results.aggregation import judge_tiles
from wsikit.results.rules import choose_rule
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid

MOSAICS = 100
# The mosaic's side, then the rows and columns of its tumour, in tiles.
CASES = [
    *((side, 0, 0) for side in (3, 6, 30, 100)),
    *((side, side // 3, side) for side in (3, 6, 30)),
    *((100, size, size) for size in (3, 5, 25)),
]


def main(model: str, predictions: str) -> None:
    card = load_model(model).card
    window, mpp = card.preprocessing.read_px, card.preprocessing.mpp
    with Path(predictions).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    answers = np.array([[row[f"prob_{name}"] for name in card.classes] for row in rows], np.float32)
    is_positive = np.array([row["label"] == card.positive_class for row in rows])
    random = np.random.default_rng(0)
    print("| Mosaic | Tumour | Positive | `uncertain` | Healthy | Positive by `mean` |")
    for side, down, across in CASES:
        box = Box(0, 0, side * window[0], side * window[1])
        grid = lay_grid(box, None, TileSpec(window))
        inside = (grid.cells < (down, across)).all(axis=1)
        labels = {"focus": Counter(), "mean": Counter()}
        for _ in range(MOSAICS):
            tiles = random.choice(answers[~is_positive], len(grid))
            tiles[inside] = random.choice(answers[is_positive], inside.sum())
            for name, counts in labels.items():
                rule = choose_rule(card, name)
                counts[judge_tiles(rule, card, tiles, grid, box, mpp and (mpp, mpp)).label] += 1
        found, unsure = labels["focus"][card.positive_class], labels["focus"][UNCERTAIN]
        counts = found, unsure, MOSAICS - found - unsure, labels["mean"][card.positive_class]
        print(f"| {side} × {side} | {down} × {across} |", " | ".join(map(str, counts)), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
