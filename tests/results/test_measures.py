"""On shapes whose answers are known. A tile is 100 px, which is 0.05 mm."""

import math

import numpy as np
import pytest

from tests.results.making import make_scores, make_source
from wsikit.errors import UsageError
from wsikit.results.measures import Measures, measure_map
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid

STROMA, TUMOR = 1, 2


def measured(is_tumor, side_px=6000, mpp=(0.5, 0.5), overlap=0, distance=0.2, least=0):
    """Stroma, with tumour in the tiles whose centre `is_tumor(x, y)` marks, in pixels."""
    source = make_source(Box(120, 40, side_px, side_px), mpp)
    grid = lay_grid(source.region, None, TileSpec((100, 100), overlap))
    top = np.where(is_tumor(*(grid.boxes_level0[:, :2] + 50 - (120, 40)).T), TUMOR, STROMA)
    return measure_map(make_scores(source, grid, np.eye(3)[top]), [TUMOR], distance, least)


def rectangle(x, y):
    return (x > 1000) & (x < 1600) & (y > 2000) & (y < 2800)


def disc(x, y):
    return np.hypot(x - 3000, y - 3000) < 2000


def test_a_rectangle_has_its_area_and_its_diagonal():
    found = measured(rectangle)
    assert found.areas == pytest.approx([0, 9 - 0.12, 0.3 * 0.4])
    assert found.foci.tolist() == [0, 1, 1]
    assert found.largest_mm == pytest.approx([0, 3 * math.sqrt(2), 0.5])
    stretched = measured(rectangle, mpp=(2.0, 0.625))
    assert (stretched.areas[TUMOR], stretched.largest_mm[TUMOR]) == pytest.approx((0.6, 1.3))


@pytest.mark.parametrize("overlap", [0, 50])
def test_a_disc_has_its_diameter_and_a_ring_for_a_margin(overlap):
    found = measured(disc, overlap=overlap)
    assert found.areas[TUMOR] == pytest.approx(math.pi, rel=0.05)
    assert 1.95 < found.largest_mm[TUMOR] < 2.07
    assert found.near[TUMOR, STROMA] == pytest.approx(math.pi * (1.2**2 - 1), rel=0.1)


def test_a_straight_edge_has_an_exact_margin_in_either_direction():
    across = measured(lambda x, y: x < 1000, mpp=(0.5, 1.0))
    assert across.near[TUMOR, STROMA] == pytest.approx(0.2 * 6)
    down = measured(lambda x, y: y < 1000, mpp=(0.5, 1.0))
    assert down.near[TUMOR, STROMA] == pytest.approx(0.2 * 3)
    with pytest.raises(UsageError, match="too coarse"):
        measured(disc, distance=0.01)


def test_foci_are_counted_and_the_longest_need_not_be_the_largest():
    def shapes(x, y):
        strand = (x == y) & (x > 4000) & (x < 5000)
        return rectangle(x, y) | strand | ((x == 150) & (y == 5050))

    found = measured(shapes)
    assert (found.foci[TUMOR], found.largest_mm[TUMOR]) == pytest.approx((3, math.sqrt(0.5)))
    assert measured(shapes, least=0.2).foci[TUMOR] == 2
    both = Measures.joined([found, measured(rectangle)])
    assert (both.foci[TUMOR], both.largest_mm[TUMOR]) == (4, found.largest_mm[TUMOR])


def test_a_focus_ends_at_the_images_edge():
    found = measured(lambda x, y: x > 0, side_px=1040)
    assert found.largest_mm[TUMOR] == pytest.approx(0.52 * math.sqrt(2))
    assert found.areas[TUMOR] == pytest.approx(0.52**2)


def test_with_no_resolution_nothing_is_given_in_millimetres():
    found = measured(rectangle, mpp=None)
    assert (found.areas[TUMOR], found.foci[TUMOR]) == (600 * 800, 1)
    assert np.isnan([*found.largest_mm, *found.near.ravel()]).all()
