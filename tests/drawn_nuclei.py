"""Sections whose every nucleus is known, drawn by the Beer-Lambert law."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.draw import ellipse

from wsikit.stain.hues import DAB

COUNTERSTAIN = 0.78, 0.58, 0.22
"""Bluer than the published haematoxylin, as real counterstains are."""
EOSIN = 0.216, 0.801, 0.558
DAB_OF_GRADE = 0, 0.32, 0.56, 1.0


class Drawn(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray
    centres: np.ndarray
    grades: np.ndarray


def draw_nuclei(size, grade_at=None, counterstain=0.45, pitch=32, counterstain_colour=COUNTERSTAIN):
    """Oval nuclei at 0.5 µm/px. `grade_at(x, y, rng)` gives each its DAB; with none it is H&E."""
    rng = np.random.default_rng(0)
    width, height = size
    labels = np.zeros((height, width), np.int32)
    centres = []
    # Whole rows and columns of them lie on the seams, which are 448 px apart.
    for y in range(pitch, height - pitch // 2, pitch):
        for x in range(pitch, width - pitch // 2, pitch):
            centres.append(np.array([x, y]) + rng.uniform(-2, 2, 2))
            col, row = centres[-1] - 0.5
            radii = rng.uniform(7.5, 9), rng.uniform(6, 7.5)
            labels[ellipse(row, col, *radii, rotation=rng.uniform(0, 3))] = len(centres)
    grades = np.array([grade_at(x, y, rng) if grade_at else 0 for x, y in centres])

    grain = 1 + 0.5 * ndimage.gaussian_filter(rng.normal(size=labels.shape), 1)
    blue = np.where(labels > 0, counterstain, counterstain / 12) * grain
    if grade_at:
        brown = np.array([0, *np.take(DAB_OF_GRADE, grades)])[labels] * grain
        blue[brown > 0] /= 3  # DAB keeps some of the counterstain out.
        density = blue[..., None] * counterstain_colour + brown[..., None] * DAB
    else:
        density = 1.6 * blue[..., None] * (0.65, 0.70, 0.29) + 0.25 * grain[..., None] * EOSIN
    light = ndimage.gaussian_filter(245 * 10**-density, (0.5, 0.5, 0))
    return Drawn(light.round().astype(np.uint8), labels, np.array(centres), grades)
