"""Tissue microarrays whose cores' names are known. Lengths are in mm."""

import string
from dataclasses import dataclass, field

import numpy as np

from tests.results.measures.drawn import GLASS, STROMA, drawn_map


@dataclass
class Microarray:
    rows: int = 5
    cols: int = 7
    diameter: float = 0.6
    pitch: tuple = (0.9, 0.9)
    turn_degrees: float = 0
    skew_degrees: float = 0
    bend: float = 0
    """How far the middle of a row sags, in steps."""
    jitter: float = 0.04
    wider_after_col: int | None = None
    """Half a step is added after this column, as between two blocks."""
    missing: set = field(default_factory=set)
    broken: set = field(default_factory=set)
    """Cores of which two scraps are left."""
    extras: tuple = ()
    """The (column, row) of cores that are no part of the grid."""
    debris: int = 0
    seed: int = 0

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        places = [(col, row) for row in range(self.rows) for col in range(self.cols)]
        self.names = [f"{string.ascii_uppercase[row]}{col + 1}" for col, row in places]
        steps = np.array([*places, *self.extras], float)
        steps[:, 1] += self.bend * np.sin(np.pi * steps[:, 0] / (self.cols - 1))
        if self.wider_after_col:
            steps[:, 0] += 0.5 * (steps[:, 0] >= self.wider_after_col)
        points = (steps + rng.normal(0, self.jitter, steps.shape)) * self.pitch
        points[:, 0] += np.tan(np.radians(self.skew_degrees)) * points[:, 1]
        turn = np.radians(self.turn_degrees)
        points = points @ [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
        points += 2 * self.diameter - points.min(axis=0)
        self.size = points.max(axis=0) + 2 * self.diameter
        extra_names = [f"extra {number + 1}" for number in range(len(self.extras))]
        self.centres = dict(zip(self.names + extra_names, points, strict=True))

    def mask(self, pixel_mm):
        rng = np.random.default_rng(self.seed)
        mask = np.zeros((self.size[::-1] / pixel_mm).astype(int), bool)

        def blob(centre, radius):
            left, top = np.maximum((centre - 1.3 * radius) / pixel_mm, 0).astype(int)
            side = int(2.6 * radius / pixel_mm) + 2
            part = mask[top : top + side, left : left + side]
            rows, cols = np.indices(part.shape)
            x = (cols + left + 0.5) * pixel_mm - centre[0]
            y = (rows + top + 0.5) * pixel_mm - centre[1]
            angle = np.arctan2(y, x) + rng.uniform(0, 7)
            wobble = 1 + 0.05 * np.sin(2 * angle) + 0.02 * np.sin(5 * angle)
            part |= np.hypot(x, y) < radius * wobble

        radius = self.diameter / 2
        for name, centre in self.centres.items():
            if name in self.broken:
                blob(centre + np.multiply(radius, (0.5, 0.2)), 0.42 * radius)
                blob(centre - np.multiply(radius, (0.5, 0.3)), 0.33 * radius)
            elif name not in self.missing:
                blob(centre, radius * rng.uniform(0.92, 1.05))
        for _ in range(self.debris):
            blob(rng.uniform(0, self.size), radius * rng.uniform(0.05, 0.15))
        return mask

    def map(self):
        return drawn_map(np.where(self.mask(0.02), STROMA, GLASS), mpp=(1.0, 1.0))

    def pixels(self, texture, mpp):
        """The cores as cut from a picture of tissue, on glass."""
        mask = self.mask(mpp / 1000)
        lacking = np.maximum(np.subtract(mask.shape, texture.shape[:2]), 0)
        filled = np.pad(texture, ((0, lacking[0]), (0, lacking[1]), (0, 0)), "symmetric")
        pixels = filled[: mask.shape[0], : mask.shape[1]].copy()
        pixels[~mask] = 244
        return pixels


def hard_array(**changes):
    """Turned and skewed, less a row and two corners, with scraps, debris and an extra core."""
    settings = {
        "turn_degrees": 9,
        "skew_degrees": 5,
        "missing": {"A1", "A2", "B1", "E7", *(f"C{col}" for col in range(1, 8))},
        "broken": {"B4", "E1"},
        "extras": [(-1, -1)],
        "debris": 15,
    }
    return Microarray(**settings | changes)
