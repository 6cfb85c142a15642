"""A pixel is 0.01 mm."""

import math

import numpy as np
import pytest
import shapely

from tests.results.measures.drawn import GLASS, TUMOR, disc, drawn_map, level0, stroma
from wsikit.errors import UsageError
from wsikit.results.maps.tissue_map import Gap
from wsikit.results.measures.sizes import MapMeasurer, MeasureOptions, Measures


def measured(labels, diameter_mm=1.0, shape=None, **drawn):
    options = MeasureOptions(hot_spot_mm=diameter_mm)
    return MapMeasurer(drawn_map(labels, **drawn)).measure(options, shape=shape)


def two_foci():
    labels = stroma(400)
    labels[disc(labels, 100, 290, 25)] = TUMOR
    labels[disc(labels, 300, 90, 15)] = TUMOR
    return labels


@pytest.mark.parametrize("diameter_mm", [0.6, 1.0, 1.7])
def test_the_field_is_centred_on_the_richest_focus(diameter_mm):
    spot = measured(two_foci(), diameter_mm).hot_spots[TUMOR]
    assert spot.share == pytest.approx((0.5 / diameter_mm) ** 2, rel=0.02)
    assert (spot.x, spot.y) == pytest.approx(level0(100, 290), abs=50)


def test_a_field_lies_in_the_middle_of_a_focus_that_fills_it():
    labels = stroma(400)
    labels[disc(labels, 250, 150, 120)] = TUMOR
    spot = measured(labels).hot_spots[TUMOR]
    assert (spot.share, spot.x, spot.y) == pytest.approx((1, *level0(250, 150)), rel=0.01)


def test_a_field_is_round_on_the_glass_though_pixels_are_not_square():
    spot = measured(two_foci(), 2.0, mpp=(0.5, 1.0)).hot_spots[TUMOR]
    assert spot.share == pytest.approx(0.25 * 0.5, rel=0.02)


@pytest.mark.parametrize("is_glass", [True, False])
def test_a_field_that_is_mostly_glass_or_unexamined_does_not_win(is_glass):
    labels = stroma(400)
    labels[disc(labels, 300, 90, 15)] = TUMOR
    island = disc(labels, 100, 290, 30)
    labels[island] = TUMOR
    around = disc(labels, 100, 290, 110) & ~island
    if is_glass:
        found = measured(np.where(around, GLASS, labels))
    else:
        found = measured(labels, gaps=around * Gap.INK)
    assert found.hot_spots[TUMOR].share == pytest.approx(0.09, rel=0.02)


def test_a_region_has_its_own_hot_spot_and_a_small_one_has_none():
    spot = measured(two_foci(), shape=shapely.box(*level0(200, 20), *level0(400, 400))).hot_spots
    assert (spot[TUMOR].x, spot[TUMOR].y) == pytest.approx(level0(300, 90), abs=50)
    assert not measured(two_foci(), shape=shapely.box(*level0(0, 0), *level0(20, 400))).hot_spots


def test_a_class_that_is_absent_has_no_place_and_a_patient_has_their_richest():
    none = measured(stroma())
    assert (none.hot_spots[TUMOR].share, math.isnan(none.hot_spots[TUMOR].x)) == (0, True)
    joined = Measures.joined([none, measured(two_foci()), none])
    assert joined.hot_spots[TUMOR].share == pytest.approx(0.25, rel=0.02)
    with pytest.raises(UsageError, match="too coarse"):
        measured(stroma(), 0.02)
