import numpy as np
import pytest
from scipy import ndimage

from wsikit.tiling.discs import closed_by_disc, grown_by_disc


@pytest.mark.parametrize("radius_px", [0.4, 1, 3.7, 9, 80])
def test_a_grown_mask_holds_all_that_is_within_the_radius(radius_px):
    mask = np.random.default_rng(0).random((40, 60)) < 0.004
    within = ndimage.distance_transform_edt(~mask) <= radius_px
    assert np.array_equal(grown_by_disc(mask, radius_px), within)


def test_closing_fills_a_slit_and_does_not_reach_for_the_border():
    mask = np.zeros((40, 40), bool)
    mask[2:38, 2:38] = True
    mask[10:30, 18:22] = False
    assert np.array_equal(closed_by_disc(mask, 5), ndimage.binary_fill_holes(mask))
