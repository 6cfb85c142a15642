"""Make up a survival study at two hospitals, for the tutorial in docs/tutorials/cohort.md.

    python examples/practice_cohort.py [PATIENTS_PER_HOSPITAL]

Each hospital gets a clinical table as cBioPortal writes it, a table of slides, and a folder of
features as TRIDENT writes them. Nothing here is real. A patient's hazard rises with their age,
their stage, and the share of their tiles that have an aggressive pattern.
"""

import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

WIDTH, SIDE = 64, 8
STAGES = ["Stage I", "Stage II", "Stage III"]


def write_features(path, features):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features.astype("f4")).attrs["encoder"] = "made_up"
        corners = file.create_dataset("coords", data=np.argwhere(np.ones((SIDE, SIDE))) * 512)
        corners.attrs.update(patch_size=256, patch_size_level0=512, overlap=0)
        corners.attrs.update(level0_magnification=40, target_magnification=20)
        corners.attrs.update(level0_width=SIDE * 512, level0_height=SIDE * 512)


def write_hospital(folder, patients, tissues, pattern, rng):
    (folder / "features").mkdir(parents=True)
    scanner = rng.normal(0, 0.15, WIDTH)
    clinical = []
    slides = []
    for number in range(patients):
        patient = f"{folder.name}-{number:03}"
        age = rng.integers(45, 85)
        stage = rng.integers(3)
        share = rng.beta(1.2, 3)
        hazard = np.exp(4 * share + 0.03 * (age - 65) + 0.4 * stage) / 250
        death = rng.exponential(1 / hazard)
        last_seen = rng.uniform(24, 96)
        status = "1:DECEASED" if death < last_seen else "0:LIVING"
        clinical.append((patient, age, STAGES[stage], round(min(death, last_seen), 1), status))
        tint = scanner + rng.normal(0, 0.2, WIDTH)
        for slide in [f"{patient}-DX{n + 1}" for n in range(1 + (rng.random() < 0.2))]:
            tiles = tissues[rng.integers(len(tissues), size=SIDE**2)] + tint
            tiles += (rng.random((SIDE**2, 1)) < share) * pattern + rng.normal(size=tiles.shape)
            write_features(folder / "features" / f"{slide}.h5", tiles)
            slides.append((slide, patient))
    columns = ["PATIENT_ID", "AGE", "STAGE", "OS_MONTHS", "OS_STATUS"]
    pd.DataFrame(clinical, columns=columns).to_csv(folder / "clinical.csv", index=False)
    table = pd.DataFrame(slides, columns=["SLIDE_ID", "PATIENT_ID"])
    table.to_csv(folder / "slides.csv", index=False)


def main(patients=200):
    rng = np.random.default_rng(0)
    tissues = rng.normal(size=(5, WIDTH))
    pattern = rng.normal(size=WIDTH)
    for name in ("north", "south"):
        write_hospital(Path(name), patients, tissues, pattern, rng)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
