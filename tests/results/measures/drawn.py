"""Maps that are drawn pixel by pixel, so that their measures are known. A pixel is 0.01 mm."""

import numpy as np

from wsikit.results.maps.field import Field
from wsikit.results.maps.tissue_map import NO_CLASS, TissueMap
from wsikit.slides.geometry import Box

GLASS, STROMA, TUMOR = NO_CLASS, 1, 2
CLASSES = "background", "stroma", "tumor"
PIXEL_LEVEL0 = 20
CORNER = 120, 40


def stroma(side=300):
    return np.full((side, side), STROMA, np.int16)


def disc(labels, row, col, radius):
    rows, cols = np.indices(labels.shape) + 0.5
    return np.hypot(rows - row, cols - col) <= radius


def level0(row, col):
    return CORNER[0] + col * PIXEL_LEVEL0, CORNER[1] + row * PIXEL_LEVEL0


def drawn_map(labels, gaps=None, mpp=(0.5, 0.5)):
    """The model is sure of every pixel."""
    gaps = np.zeros(labels.shape, np.uint8) if gaps is None else gaps.astype(np.uint8)
    planes = np.stack([labels == index for index in range(len(CLASSES))]).astype(np.float32)
    return TissueMap(
        labels=np.where(gaps, NO_CLASS, labels).astype(np.int16),
        gaps=gaps,
        classes=CLASSES,
        box=Box(*CORNER, *np.multiply(labels.shape[::-1], PIXEL_LEVEL0).tolist()),
        mpp=mpp,
        field=Field(planes, CORNER, (PIXEL_LEVEL0, PIXEL_LEVEL0)),
        non_tissue_classes=CLASSES[:1],
    )
