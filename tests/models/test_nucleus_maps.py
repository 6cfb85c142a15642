"""From the network's maps to separate nuclei, and the bundled network on what is no nucleus."""

import numpy as np
import pytest
from PIL import Image
from skimage.draw import ellipse
from skimage.measure import label

import wsikit
from wsikit.evaluation.nuclei import match_nuclei
from wsikit.inference.compute import Compute
from wsikit.models.card import NUCLEI_UNET
from wsikit.models.nuclei.maps import CELL_PX, CHANNELS, REACH_PX, separate_nuclei
from wsikit.training.nuclei.learner import Learner
from wsikit.training.nuclei.loss import targets_of


def perfect_maps(labels):
    targets = targets_of(labels[None])
    centre = targets.centre[0].clip(1e-3, 1 - 1e-3)
    return np.dstack([8 * targets.inside[0] - 4, np.log(centre / (1 - centre)), targets.offset[0]])


@pytest.fixture(scope="module")
def bundled():
    model = wsikit.load_model(NUCLEI_UNET)
    return Learner(model.network(), model.preprocessing, Compute("cpu").resolved())


def test_perfect_maps_give_back_touching_thin_and_large_nuclei():
    labels = np.zeros((96, 128), np.int32)
    shapes = [(20, 20, 8, 8), (20, 34, 8, 8), (33, 27, 7, 7), (70, 30, 2.5, 22), (50, 95, 24, 20)]
    for number, shape in enumerate(shapes, 1):
        labels[ellipse(*shape, rotation=0.4)] = number
    found = separate_nuclei(perfect_maps(labels))
    assert match_nuclei(labels, found) == (5, 5, 5, 5)
    assert ((found > 0) != (labels > 0)).sum() < 5


def test_maps_of_nothing_give_no_nucleus():
    assert not separate_nuclei(np.full((8, 4, CHANNELS), -5, np.float32)).any()


def test_even_in_noise_a_nucleus_is_one_piece_and_the_same_in_any_crop():
    maps = np.random.default_rng(0).normal(1, 1.2, (150, 150, CHANNELS)).astype(np.float32)
    whole = separate_nuclei(maps)
    assert label(whole, connectivity=1).max() == whole.max() == len(np.unique(whole)) - 1

    cut_px = 14 * CELL_PX
    inner = np.s_[3 * REACH_PX :, 3 * REACH_PX :]
    of_crop = separate_nuclei(maps[14:, 14:])[inner]
    of_whole = whole[cut_px:, cut_px:][inner]
    assert of_whole.any()
    assert np.array_equal(label(of_crop, connectivity=1), label(of_whole, connectivity=1))


def test_matching_counts_each_nucleus_once_and_passes_over_the_unknown():
    outlined = np.zeros((10, 50), np.int32)
    outlined[:, :10], outlined[:, 10:20], outlined[:, 20:30], outlined[:, 40:] = 1, 2, 3, -1
    found = np.zeros_like(outlined)
    found[:, :8] = 7
    found[:5, 10:20], found[5:, 10:20] = 8, 9
    found[:, 32:38], found[:, 42:48] = 10, 11
    matches = match_nuclei(outlined, found)
    assert matches == (3, 4, 2, 1)
    assert (matches.f1_centre, matches.f1_overlap) == (4 / 7, 2 / 7)
    assert match_nuclei(outlined, 0 * found) == (3, 0, 0, 0)


@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 0), (40, 130, 90), (60, 60, 160)])
def test_the_bundled_network_finds_nothing_in_glass_or_flat_ink(bundled, colour):
    noise = np.random.default_rng(0).normal(0, 2, (96, 96, 3))
    assert not bundled.find((colour + noise).clip(0, 255).astype(np.uint8)).any()


def test_the_bundled_network_tells_real_lymphocytes_from_glass_and_fat(bundled, real_data):
    def mean_count(name):
        paths = sorted((real_data / "colorectal" / name).glob("*.jpg"))[7::100]
        return np.mean([bundled.find(np.array(Image.open(path))).max() for path in paths])

    assert mean_count("lymphocytes") > 50
    assert mean_count("adipose") < 6  # Fat cells have nuclei too.
    assert mean_count("background") < 1
