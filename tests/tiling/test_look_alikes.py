"""Tissue that looks like a fold or a dot of ink is not left out, and the real ones are."""

import numpy as np
import pytest
from scipy import ndimage

from wsikit.slides.geometry import Box
from wsikit.tiling.look_alikes import sure_dots, sure_folds
from wsikit.tiling.tissue import TissueMask

ROWS, COLUMNS = np.indices((200, 200))
BAND = np.abs(ROWS - 100) < 15
DOT = np.hypot(ROWS - 100, COLUMNS - 100) < 25
EOSIN = np.array([0.2, 0.6, 0.3])
HAEMATOXYLIN = np.array([0.65, 0.7, 0.3])


def layer(colour, seed, unevenness=0.25):
    """The optical densities (200, 200, 3) of one layer of tissue."""
    grain = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=ROWS.shape), 1)
    return (1 + unevenness * grain / grain.std())[..., None] * colour


def section(place, inside):
    """A section of eosinophilic tissue, with other densities in one place."""
    density = np.where(place[..., None], inside, layer(EOSIN, 0))
    picture = (250 * np.exp(-density)).clip(0, 255).astype(np.uint8)
    return TissueMask(np.ones_like(place), Box(0, 0, 200, 200), picture, 0, 8, (250, 250, 250))


@pytest.mark.parametrize("layers", [2, 3])
def test_more_layers_of_the_same_tissue_are_a_fold(layers):
    folded = sum(layer(EOSIN, seed) for seed in range(layers))
    assert np.array_equal(sure_folds(BAND, section(BAND, folded)), BAND)


@pytest.mark.parametrize(
    "inside",
    [layer(EOSIN, 1) + layer(HAEMATOXYLIN, 2), layer(2 * EOSIN, 1, unevenness=0.1)],
    ids=["rich in nuclei", "solid"],
)
def test_a_band_of_denser_tissue_is_no_fold(inside):
    assert not sure_folds(BAND, section(BAND, inside)).any()


@pytest.mark.parametrize("ink", [(0.2, 2.1, 1.8), (0.8, 1.8, 0.5), (0.7, 0.7, 0.7)])
def test_red_violet_and_grey_dots_are_ink(ink):
    assert np.array_equal(sure_dots(DOT, section(DOT, layer(EOSIN, 0) + ink)), DOT)


@pytest.mark.parametrize("added", [(0.6, 1.1, 0.5), (0.1, 1.1, 1.2)], ids=["tumour", "blood"])
def test_a_round_piece_of_dense_tissue_is_no_ink(added):
    assert not sure_dots(DOT, section(DOT, layer(EOSIN + added, 1, unevenness=0.1))).any()
