"""Write the tables that `colorectal_fast` learns from. See benchmarks/README.md.

    python examples/student_tables.py DATA_FOLDER

- `student-labelled.csv` and `student-extra.csv`: labelled windows, on which the student starts.
- `student-windows.csv`: the tissue on which it then imitates its teacher, with a part held out.

The held-out patients are in neither of the first two. Where a set states no resolution, its µm/px
is judged from its nuclei.
"""

import csv
import sys
from pathlib import Path

DATA = Path(sys.argv[1]).resolve()
HELD_OUT_PATIENT = "CRC-09"
HELD_OUT_BIOPSY_STEP = 12
NODE_CLASSES = {"tumor": "tumor", "normal": "lymphocytes|stroma|complex_stroma|adipose|debris"}
NODE_STEP = 11
# Boxes of 74 µm in a biopsy's field. At 1.3 µm/px its crypts have their usual size.
BIOPSY_MPP = 1.3
CENTRE = 83, 83, 57, 57
OFF_CENTRE = (40, 55, 57, 57), (127, 111, 57, 57)


def read(name: str) -> list[dict]:
    with (DATA / name / "labels.csv").open(encoding="utf-8") as file:
        return [row | {"path": DATA / name / row["path"]} for row in csv.DictReader(file)]


def write(name: str, headings: str, rows: list[tuple]) -> None:
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([headings.split(), *rows])


tiles = read("colorectal")
biopsies = read("colon-biopsies")
nodes = [row for row in read("lymph-node") if row["split"] == "train"]
cases = sorted({row["patient"] for row in biopsies})
held_out = {HELD_OUT_PATIENT, *cases[::HELD_OUT_BIOPSY_STEP]}

labelled = [row for row in tiles if row["patient"] not in held_out]
write(
    "student-labelled.csv",
    "path label patient",
    [(row["path"], row["label"], row["patient"]) for row in labelled],
)

# All of a benign field is mucosa, but a carcinoma is sure to show only in the middle of its field.
extra = []
for row in biopsies:
    if row["patient"] in held_out:
        continue
    if row["label"] in ("normal", "polyp"):
        for box in (CENTRE, *OFF_CENTRE):
            extra.append((row["path"], "mucosa", row["patient"], BIOPSY_MPP, *box))
    elif row["label"] in ("high_grade", "adenocarcinoma"):
        extra.append((row["path"], "tumor", row["patient"], BIOPSY_MPP, *CENTRE))
for label, classes in NODE_CLASSES.items():
    paths = [row["path"] for row in nodes if row["label"] == label]
    extra += [(path, classes, "nodes", 0.972, 10, 10, 76, 76) for path in paths[::NODE_STEP]]
write("student-extra.csv", "path label patient mpp minx miny width height", extra)
