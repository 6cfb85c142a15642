"""Write a table for the oral data (doi:10.17632/ftmp4cvtmb), which names no patients.

Neighbouring numbers look like the same patient, so each run of 20 stands in for one.
Files that repeat an earlier one of their class are left out. wsikit itself leaves out identical
images with different labels.

    python examples/oral_table.py ORAL_FOLDER oral.csv
"""

import csv
import sys
from pathlib import Path

RUN = 20

folder = Path(sys.argv[1]).resolve()
table = Path(sys.argv[2])
unique = {(path.parent, path.read_bytes()): path for path in sorted(folder.glob("*/*.jpg"))}
with table.open("w", encoding="utf-8", newline="") as file:
    rows = csv.writer(file)
    rows.writerow(["path", "label", "patient", "magnification"])
    for path in unique.values():
        label, magnification, number = path.stem.split("_")
        run = f"{label}_{magnification}_{(int(number) - 1) // RUN}"
        rows.writerow([path, label, run, magnification])
