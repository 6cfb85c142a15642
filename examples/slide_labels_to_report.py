"""From slide labels alone to a report, and to a map of a new slide. The slides are synthetic.

    python examples/slide_labels_to_report.py OUT [BACKBONE]

The same with your own slides, on the command line:

    wsikit train slides.csv --mode mil --model resnet18 --out model --positive tumor
    wsikit classify new.svs --model model
"""

import itertools
import sys
from pathlib import Path

import numpy as np

import wsikit
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

TILE_PX = 128


def make_slide(path: Path, seed: int, label: str) -> None:
    """Stroma under a row of lymphocytes. A tumour slide has one tile of tumour as well."""
    kinds = [["lymphocytes"] * 3, ["stroma"] * 3, ["stroma"] * 3]
    if label == "tumor":
        kinds[1 + seed % 2][seed % 3] = "tumor"
    seeds = itertools.count(10 * seed)
    tiles = [
        [[tissue_pixels((TILE_PX, TILE_PX), kind, seed=next(seeds))] for kind in row]
        for row in kinds
    ]
    pixels = np.block(tiles)
    write_slide(path, pixels.shape[:2], array_painter(pixels), downsamples=(1, 4))


def main(out: Path, backbone: str = "resnet18") -> None:
    table = ["path,label,patient"]
    for patient, label in enumerate(["normal", "tumor"] * 6):
        make_slide(out / f"{patient}.svs", patient, label)
        table.append(f"{patient}.svs,{label},{patient}")
    (out / "slides.csv").write_text("\n".join(table))

    trained = wsikit.train(
        out / "slides.csv",
        backbone,
        out / "model",
        mode="mil",
        folds=3,
        tile_px=TILE_PX,
        input_px=TILE_PX,
        positive="tumor",
        organ="synthetic tissue",
        features=out / "features",
        workers=0,  # Too little work for worker processes.
    )
    print(f"Slide AUROC on held-out patients: {trained.metrics['auroc']:.2f}")
    print(f"Report: {out / 'model' / 'report.html'}")

    make_slide(out / "new.svs", seed=104, label="tumor")
    (row,) = wsikit.classify(out / "new.svs", trained.model, out / "results")
    print(f"The new slide is labelled {row.label}. Map: {row.result.with_suffix('.png')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
