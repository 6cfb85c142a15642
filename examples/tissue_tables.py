"""Write the tables that the bundled models' tissue checks learn from. See benchmarks/README.md.

    python examples/tissue_tables.py DATA_FOLDER

Each organ gets `ORGAN-own.csv` and `ORGAN-other.csv`, with a `site` for each lab. No set that is
kept for testing is in them. Where a set states no resolution, its µm/px is judged from its nuclei.
The copies of OCDC and CAMELYON have red and blue swapped, so mended ones are written to `mended/`.
"""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

DATA = Path(sys.argv[1]).resolve()
# It is H&E, but so brown that the models refuse it as DAB.
BROWN_FIELD = "SOB_B_F-14-9133-400-013"


def listed(name: str, **wanted: Iterable[str]) -> list[tuple[Path, str]]:
    """The path and patient of each row that has one of the `wanted` values in those columns."""
    with (DATA / name / "labels.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for column, values in wanted.items():
        rows = [row for row in rows if row[column] in values]
    return [(DATA / name / row["path"], row.get("patient", "")) for row in rows]


def found(pattern: str) -> list[tuple[Path, str]]:
    return [(path, "") for path in sorted(DATA.glob(pattern)) if path.stem != BROWN_FIELD]


def mended(name: str) -> list[tuple[Path, str]]:
    """Copy a folder's images with red and blue swapped, and return the copies."""
    folder = Path("mended", name).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    copies = []
    for path, patient in found(f"{name}/*"):
        blue, green, red = Image.open(path).convert("RGB").split()
        copy = folder / f"{path.stem}.png"
        Image.merge("RGB", (red, green, blue)).save(copy, compress_level=1)
        copies.append((copy, patient))
    return copies


def hospital(row: tuple[Path, str]) -> str:
    """The tissue source site in the TCGA barcode of a row's file."""
    return row[0].name.split("TCGA-")[1][:2]


def write(name: str, **labs: tuple[list[tuple[Path, str]], float | None]) -> None:
    rows = [(*row, lab, mpp) for lab, (files, mpp) in labs.items() for row in files]
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "patient", "site", "mpp"), *rows])


glands = ["tumor", "mucosa", "stroma", "complex_stroma", "debris"]
biopsies = listed("colon-biopsies")
bcss, tnbc, breakhis, osteosarcoma = (
    found(f"other-organs/{lab}/*") for lab in ("bcss", "tnbc", "breakhis", "osteosarcoma")
)
shared = {
    "bcss": (bcss, 0.5),
    "tnbc": (tnbc, 0.5),
    "breakhis": (breakhis, 0.6),
    "osteosarcoma": (osteosarcoma, 0.7),
    "oral": (found("oral/*/*400x*"), 1),
}

# The check heeds only epithelium, so most of the tiles show that. A model of 0.495 µm/px refuses
# anything coarser than 1.04, and the TCGA tiles have 1.14.
epithelium = listed("colorectal", label=["tumor", "mucosa"])
wall = listed("colorectal", label=["stroma", "complex_stroma", "debris", "lymphocytes", "adipose"])
# Each of TCGA's hospitals gave only a few tiles, so they are dealt into two groups.
tcga = found("tcga-colon/*")
hospitals = sorted({hospital(row) for row in tcga})
write(
    "colon-own.csv",
    kather=(epithelium + wall[::8], 0.495),
    biopsies=(biopsies, 0.99),
    tcga_1=([row for row in tcga if hospital(row) in hospitals[::2]], 1.03),
    tcga_2=([row for row in tcga if hospital(row) in hospitals[1::2]], 1.03),
)
write(
    "colon-other.csv",
    **shared,
    ocdc=(mended("ocdc"), 0.5),
    camelyon=(mended("camelyon-fields"), 0.972),
)

# All the nodes are from CAMELYON, which does not say which of its centres gave a tile.
nodes = listed("lymph-node", split=["train"])
write("nodes-own.csv", camelyon=(nodes, 0.972))
kather = listed("colorectal", label=glands)
write("nodes-other.csv", **shared, kather=(kather, 0.62), biopsies=(biopsies, 1))

# The breast model's window is 400 µm wide. Fields that are far smaller would mislead the check.
write(
    "breast-own.csv",
    idc=(listed("breast"), 8),
    bcss=(bcss, 0.8),
    breakhis=(found("other-organs/breakhis/*-[12]00-*"), 1.5),
)
write(
    "breast-other.csv",
    oral=(found("oral/*/*100x*"), 4),
    biopsies=(biopsies, 1.8),
    head_and_neck=(found("slides/tcga-cr-*.svs"), 1),
)
