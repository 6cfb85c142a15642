"""Small labelled data sets, and a reader of what training wrote."""

import csv

import numpy as np
from PIL import Image

from wsikit.slides.synthetic import tissue_pixels


def write_cohort(folder, *, patients=4, per_patient=3, size_px=(64, 64), classes=None, seed=0):
    """Class folders, and labels.csv beside them. `classes` maps labels to kinds of tissue."""
    lines = ["path,label,patient"]
    for number, (label, kind) in enumerate(
        (classes or {"stroma": "stroma", "tumor": "tumor"}).items()
    ):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for patient, image in np.ndindex(patients, per_patient):
            name = f"{label}/{patient}-{image}.png"
            image_seed = seed + 1000 * number + 50 * patient + image
            pixels = tissue_pixels(size_px, kind, seed=image_seed, strength=0.9 + patient / 20)
            Image.fromarray(pixels).save(folder / name)
            lines.append(f"{name},{label},p{patient}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def rewrite(table, name, change):
    """A table beside `table`, with each row put through `change`; `None` drops it."""
    rows = [row for row in map(change, read_rows(table)) if row]
    lines = [rows[0], *(row.values() for row in rows)]
    table.with_name(name).write_text("\n".join(map(",".join, lines)))
    return table.with_name(name)


def probabilities(folder, name="prob_tumor"):
    return np.array([float(row[name]) for row in read_rows(folder / "predictions.csv")])
