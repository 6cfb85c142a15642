"""The Ki67 index against DeepLIIF's masks, and how far it moves with the counterstain.

Give the folder Datasets/Sample_Dataset of github.com/nadeemlab/DeepLIIF. Its fields are taken to be
at 0.25 µm/px. The counterstain is weakened and strengthened in optical density, with a colour that
is not the one that wsikit measures.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import wsikit
from wsikit.stain.hues import DAB

MPP = 0.25
STRENGTHS = 1, 0.5, 2
_COUNTERSTAIN = 0.76, 0.60, 0.25
_PANEL_PX = 512
_MASK_PANEL = 5
_LEAST_NUCLEUS_PX = 20


def fields(folder):
    """Yield each field's name, pixels and mask, in which positive is red and negative blue."""
    for path in sorted(folder.glob("val/*.png")):
        panels = np.asarray(Image.open(path).convert("RGB"))
        yield path.stem, panels[:, :_PANEL_PX], panels[:, _MASK_PANEL * _PANEL_PX :]
    for path in sorted(folder.glob("test_groundtruth/*.png")):
        pixels = Image.open(folder / "test_cli" / path.name).convert("RGB")
        yield path.stem, np.asarray(pixels), np.asarray(Image.open(path).convert("RGB"))


def count(mask, channel):
    labels, _ = ndimage.label((mask[..., channel] > 150) & (mask[..., 1] < 100))
    return int((np.bincount(labels.ravel())[1:] >= _LEAST_NUCLEUS_PX).sum())


def restained(pixels, strength):
    white = np.percentile(pixels, 98, axis=(0, 1)) + 1
    density = -np.log10((pixels + 1.0) / white)
    counterstain = (density @ np.linalg.pinv([_COUNTERSTAIN, DAB]))[..., :1].clip(0)
    density += (strength - 1) * counterstain * _COUNTERSTAIN
    return (white * 10**-density - 1).round().clip(0, 255).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    listed = list(fields(parser.parse_args().folder))
    with tempfile.TemporaryDirectory() as work:
        paths = []
        for name, pixels, _ in listed:
            for strength in STRENGTHS:
                paths.append(Path(work, f"{name}-{strength}.png"))
                Image.fromarray(restained(pixels, strength)).save(paths[-1])
        rows = iter(wsikit.find_nuclei(paths, Path(work, "out"), mpp=MPP, workers=0))

    print(
        "| Field | Nuclei in the mask | Found | Index of the mask | Index | With half the "
        "counterstain | With twice |\n|" + " --- |" * 7
    )
    for name, _, mask in listed:
        positive = count(mask, 0)
        marked = positive + count(mask, 2)
        totals = [next(rows).header.totals for _ in STRENGTHS]
        shares = [positive / marked, *(found["positive_share"] for found in totals)]
        cells = ["taken for H&E" if share is None else f"{share:.1%}" for share in shares]
        print(f"| {name} | {marked} | {totals[0]['nuclei']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
