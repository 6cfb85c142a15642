import numpy as np
import pytest

import wsikit
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

KINDS = "stroma", "tumor", "lymphocytes"
TILE = 112


def write_bands(path, seed=0):
    """Three bands of four tiles' width at the scale `cells`, six tiles high."""
    bands = [tissue_pixels((4 * TILE, 6 * TILE), kind, seed=seed) for kind in KINDS]
    return write_slide(path, (12 * TILE, 6 * TILE), array_painter(np.hstack(bands)))


def paint_bands(slide, kinds=KINDS):
    for kind in kinds:
        x = (4 * KINDS.index(kind) + 1.5) * TILE
        slide.paint([(x, 0.5 * TILE), (x, 3.5 * TILE)], 10, kind)


def truth(slide):
    return np.array(KINDS)[(slide.plan.boxes_level0[:, 0] // (4 * TILE)).astype(int)]


@pytest.fixture(scope="session")
def bands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    return [write_bands(folder / f"{seed}.svs", seed) for seed in range(2)]


@pytest.fixture
def teach(tiny_model):
    sessions = []

    def start(slides=(), **options):
        defaults = {} if "model" in options else {"scale": "cells", "backbone": tiny_model.folder}
        sessions.append(wsikit.teach(slides, **defaults | options))
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()
