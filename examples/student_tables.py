"""Write the tables that `colorectal_fast` learns from. See benchmarks/README.md.

    python examples/student_tables.py DATA_FOLDER

- `student-labelled.csv` and `student-extra.csv`: labelled windows, on which the student starts.
- `student-windows.csv`: the tissue on which it then imitates its teacher, with a part held out.

The held-out patients are in neither of the first two. Run tissue_tables.py first, since the last
takes its other labs from `colon-own.csv` and `colon-other.csv`.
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
NODE_CENTRE = 10, 10, 76, 76
WHOLE = "", "", "", ""
# One file in so many is shown to the teacher, so that no large set crowds out the rest.
STEPS = {"low_grade": 3, "high_grade": 2, "adenocarcinoma": 2, "background": 4, "oral": 5}
TAUGHT_NODE_STEP = 10


def read(name: str) -> list[dict]:
    with (DATA / name / "labels.csv").open(encoding="utf-8") as file:
        return [row | {"path": DATA / name / row["path"]} for row in csv.DictReader(file)]


def thinned(rows: list[dict], column: str) -> list[dict]:
    """Return the rows, thinned by the step of each one's value in a column."""
    kept = []
    for value in sorted({row[column] for row in rows}):
        kept += [row for row in rows if row[column] == value][:: STEPS.get(value, 1)]
    return kept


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
    extra += [(path, classes, "nodes", 0.972, *NODE_CENTRE) for path in paths[::NODE_STEP]]
write("student-extra.csv", "path label patient mpp minx miny width height", extra)

windows = []
for rows, mpp in ((tiles, 0.495), (biopsies, 0.99)):
    for row in thinned(rows, "label"):
        split = "test" if row["patient"] in held_out else "train"
        windows.append((row["path"], row["patient"], split, mpp, *WHOLE))
for row in nodes[::TAUGHT_NODE_STEP]:
    windows.append((row["path"], "nodes", "train", 0.972, *NODE_CENTRE))
for name in ("colon-own.csv", "colon-other.csv"):
    with Path(name).open(encoding="utf-8") as file:
        fields = [row for row in csv.DictReader(file) if row["site"] not in ("kather", "biopsies")]
    for row in thinned(fields, "site"):
        windows.append((row["path"], Path(row["path"]).stem, "train", row["mpp"], *WHOLE))
write("student-windows.csv", "path patient split mpp minx miny width height", windows)
