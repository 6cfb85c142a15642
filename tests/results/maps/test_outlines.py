import time

import numpy as np
import pytest
import shapely
from scipy import ndimage

from wsikit.results.maps.outlines import trace_pieces
from wsikit.results.maps.raster import Raster
from wsikit.slides.geometry import Box


def noise(side, sigma, share=0.5):
    field = ndimage.gaussian_filter(np.random.default_rng(side).random((side, side)), sigma)
    return field < np.quantile(field, share)


@pytest.mark.parametrize("sigma", [0, 1, 6])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_pieces_are_valid_and_hold_their_own_pixels_and_their_area(sigma, share):
    mask = noise(150, sigma, share)
    box = Box(100, -40, 150 * 16, 150 * 10)
    shapes, counts = trace_pieces(mask, box)
    whole = shapely.multipolygons(shapes)
    assert whole.is_valid
    np.testing.assert_array_equal(Raster(box, mask.shape).inside(whole), mask)
    assert sorted(counts) == sorted(np.bincount(ndimage.label(mask)[0].ravel())[1:])
    assert whole.area == pytest.approx(mask.sum() * 160, rel=0.005)
    assert shapely.box(100, -40, 2500, 1460).covers(whole)


def test_a_disc_has_the_outline_of_a_circle_and_no_steps():
    y, x = np.indices((100, 100)) - 49.5
    [disc] = trace_pieces(np.hypot(x, y) < 40, Box(0, 0, 100, 100)).shapes
    assert disc.length == pytest.approx(2 * np.pi * 40, rel=0.01)  # Steps would add 27%.
    assert disc.hausdorff_distance(shapely.Point(50, 50).buffer(40, 64)) < 0.5


def test_an_empty_mask_has_no_pieces():
    assert not len(trace_pieces(np.zeros((3, 3), bool), Box(0, 0, 3, 3)).shapes)


def test_the_time_grows_in_step_with_the_map_though_it_is_full_of_holes():
    def seconds(side):
        mask = noise(side, 0, 0.9)
        start = time.process_time()
        trace_pieces(mask, Box(0, 0, side, side))
        return time.process_time() - start

    assert seconds(1000) < 3 * 16 * seconds(250)
