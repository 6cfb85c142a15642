"""Write the tables that the bundled model of nuclei learns from. See benchmarks/README.md.

    python examples/nuclei_tables.py DATA_FOLDER

- `nuclei.csv`: the TNBC fields, which are in H&E at a known resolution.
- `nuclei-extra.csv`: the Data Science Bowl's fields, less those whose nuclei are too small to use.
- `nuclei-unlabelled.csv`: H&E of several labs with no outlines.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

DATA = Path(sys.argv[1]).resolve()
TNBC_MPP = 0.2
# In this copy these were warped, and their masks no longer fit them.
MISALIGNED = {"1010", "1032", "1041"}
LEAST_NUCLEUS_PX = 110
COLORECTAL_STEPS = {"tumor": 40, "mucosa": 30, "stroma": 20, "debris": 20, "adipose": 60}


def write(name: str, headings: str, rows: list[tuple]) -> None:
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([headings.split(), *rows])


def typical_area_px(labels: Path) -> float:
    _, areas = np.unique(Image.open(labels), return_counts=True)
    return np.median(areas[1:])


tnbc = [path for path in sorted(DATA.glob("nuclei/tnbc/*.jpg")) if path.stem not in MISALIGNED]
rows = [(path, path.with_suffix(".mask.png"), TNBC_MPP) for path in tnbc]
write("nuclei.csv", "path annotation mpp", rows)

rows = []
for kind in ("brightfield", "fluorescence"):
    for path in sorted(DATA.glob(f"nuclei/{kind}/*.jpg")):
        labels = path.with_suffix(".labels.png")
        if typical_area_px(labels) >= LEAST_NUCLEUS_PX:
            rows.append((path, labels))
write("nuclei-extra.csv", "path annotation", rows)

# Two of these sets state no resolution, and look like 0.5 to 1 µm/px.
pictures = sorted(DATA.glob("other-organs/*/*.jpg"))
for name, step in COLORECTAL_STEPS.items():
    pictures += sorted(DATA.glob(f"colorectal/{name}/*.jpg"))[::step]
pictures.append(DATA / "slides/CMU-1-Small-Region.svs")
write("nuclei-unlabelled.csv", "path mpp", [(path, 0.5) for path in pictures])
