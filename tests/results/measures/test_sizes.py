"""On shapes whose answers are known. A pixel is 0.01 mm."""

import math

import numpy as np
import pytest
import shapely

from tests.results.making import make_scores, make_source
from tests.results.measures.drawn import GLASS, STROMA, TUMOR, disc, drawn_map, level0, stroma
from wsikit.errors import UsageError
from wsikit.results.maps.tissue_map import Gap, Mark
from wsikit.results.measures.sizes import MapMeasurer, MeasureOptions, Measures
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask


def measured(labels, distance=0.2, least=0, shape=None, **drawn):
    options = MeasureOptions(distance, least)
    return MapMeasurer(drawn_map(labels, **drawn)).measure(options, [TUMOR], shape)


def rectangle():
    labels = stroma()
    labels[100:140, 50:80] = TUMOR
    return labels


def test_a_rectangle_has_its_area_and_its_diagonal():
    found = measured(rectangle())
    assert found.areas == pytest.approx([0, 9 - 0.12, 0.3 * 0.4])
    assert found.foci.tolist() == [0, 1, 1]
    assert found.largest_mm == pytest.approx([0, 3 * math.sqrt(2), 0.5], rel=1e-3)
    stretched = measured(rectangle(), mpp=(2.0, 0.625))
    assert stretched.areas[TUMOR] == pytest.approx(0.6)
    assert stretched.largest_mm[TUMOR] == pytest.approx(1.3, rel=1e-3)


def test_a_disc_has_its_diameter_and_a_ring_for_a_margin():
    labels = stroma()
    labels[disc(labels, 150, 150, 100)] = TUMOR
    found = measured(labels)
    assert found.areas[TUMOR] == pytest.approx(math.pi, rel=0.01)
    assert found.largest_mm[TUMOR] == pytest.approx(2, rel=0.01)
    assert found.near[TUMOR, STROMA] == pytest.approx(math.pi * (1.2**2 - 1), rel=0.02)


def test_a_straight_edge_has_an_exact_margin_in_either_direction():
    labels = stroma()
    labels[:, :50] = TUMOR
    assert measured(labels, mpp=(0.5, 1.0)).near[TUMOR, STROMA] == pytest.approx(0.2 * 6)
    assert measured(labels.T, mpp=(0.5, 1.0)).near[TUMOR, STROMA] == pytest.approx(0.2 * 3)
    with pytest.raises(UsageError, match="too coarse"):
        measured(labels, distance=0.004)


def test_foci_are_counted_and_the_longest_need_not_be_the_largest():
    labels = rectangle()
    labels[range(200, 250), range(200, 250)] = TUMOR
    labels[250:255, 5:10] = TUMOR
    found = measured(labels)
    assert (found.foci[TUMOR], found.largest_mm[TUMOR]) == pytest.approx((3, math.sqrt(0.5)))
    assert measured(labels, least=0.2).foci[TUMOR] == 2
    both = Measures.joined([found, measured(rectangle())])
    assert (both.foci[TUMOR], both.largest_mm[TUMOR]) == (4, found.largest_mm[TUMOR])


@pytest.mark.parametrize(
    ("between", "width_px", "foci"),
    [
        ("crack", 8, 1),
        ("crack", 20, 2),
        ("lumen", 40, 1),
        ("lumen", 70, 2),
        ("background", 40, 1),
        ("fold", 40, 1),
        ("fold", 70, 2),
        ("stroma", 3, 2),
    ],
)
def test_a_focus_goes_on_across_a_crack_a_lumen_or_a_fold(between, width_px, foci):
    labels = stroma()
    labels[140:160, 50:250] = TUMOR
    gaps = np.zeros(labels.shape)
    cols = slice(120, 120 + width_px)
    if between == "crack":
        labels[:, cols] = GLASS
    elif between == "fold":
        gaps[:, cols] = Gap.FOLD
    else:
        labels[100:200, cols] = {"lumen": GLASS, "background": 0, "stroma": STROMA}[between]
    found = measured(labels, gaps=gaps)
    assert found.foci[TUMOR] == foci
    assert (found.largest_mm[TUMOR] > 2) == (foci == 1)
    assert found.areas[TUMOR] == pytest.approx(0.2 * (2 - width_px / 100))
    assert found.unexamined == pytest.approx(3 * width_px / 100 if between == "fold" else 0)


def test_two_foci_on_the_wall_of_a_lumen_are_not_joined_through_it():
    labels = stroma()
    labels[100:200, 50:250] = GLASS
    labels[80:100, 100:130] = TUMOR
    labels[80:100, 140:170] = TUMOR
    assert measured(labels).foci[TUMOR] == 2


def map_of_tiles(tumor_tiles, tissue):
    """Tiles of 0.1 mm over a mask of 0.01 mm. Only those with a tenth of tissue are classified."""
    source = make_source(Box(0, 0, 4000, 4000))
    grid = lay_grid(source.region, None, TileSpec((200, 200)))
    shares = tissue.reshape(20, 10, 20, 10).mean(axis=(1, 3))
    grid = grid.select(shares[tuple(grid.cells.T)] >= 0.1)
    top = np.where(tumor_tiles[tuple(grid.cells.T)], TUMOR, STROMA)
    mask = TissueMask(tissue, source.region, np.zeros((200, 200, 3), np.uint8), 0.0)
    return make_scores(source, grid, np.eye(3)[top], tissue=mask).map


def test_a_crumb_beside_a_focus_is_none_and_a_small_sure_focus_is_one():
    tissue = np.zeros((200, 200), bool)
    tissue[:62] = True
    tissue[76:79, 20:23] = True  # It has no tile, and takes its neighbours' class.
    tumor_tiles = np.zeros((20, 20), bool)
    tumor_tiles[2:7, 1:5] = True
    tissue_map = map_of_tiles(tumor_tiles, tissue)
    assert (tissue_map.labels[76:79, 20:23] == TUMOR).all()
    assert MapMeasurer(tissue_map).measure(MeasureOptions()).foci[TUMOR] == 1

    tumor_tiles[2, 12] = True
    tumor_tiles[17, 17] = True
    tissue[172:177, 172:177] = True
    found = MapMeasurer(map_of_tiles(tumor_tiles, tissue)).measure(MeasureOptions())
    assert found.foci[TUMOR] == 3


def test_marks_are_measured_with_classes_of_their_own():
    marks = [
        Mark(shapely.box(*level0(0, 0), *level0(30, 40)), "Necrosis"),
        Mark(shapely.box(*level0(100, 50), *level0(110, 80)), excludes=True),
    ]
    classes = ["background", "stroma", "tumor", "mucus", "necrosis"]
    measurer = MapMeasurer(drawn_map(rectangle()).with_marks(marks), classes)
    found = measurer.measure(MeasureOptions())
    assert found.areas[2:] == pytest.approx([0.09, np.nan, 0.12], nan_ok=True)
    assert found.foci[2:] == pytest.approx([1, np.nan, 1], nan_ok=True)
    assert found.unexamined == pytest.approx(0.03)
    assert found.share(4) == pytest.approx(0.12 / 8.97)


def test_nothing_outside_a_shape_counts_even_as_near():
    half = measured(rectangle(), shape=shapely.box(*level0(120, 0), *level0(300, 100)))
    assert half.areas == pytest.approx([0, 1.8 - 0.06, 0.06])
    assert half.largest_mm[TUMOR] == pytest.approx(math.hypot(0.3, 0.2), rel=1e-3)
    beside = measured(rectangle(), shape=shapely.box(*level0(100, 81), *level0(140, 100)))
    assert (beside.foci[TUMOR], beside.near[TUMOR, STROMA]) == (0, 0)
    off_map = measured(rectangle(), shape=shapely.box(0, 0, 10, 10))
    assert (off_map.tissue_area, off_map.foci.sum()) == (0, 0)


def test_with_no_resolution_nothing_is_given_in_millimetres():
    found = measured(rectangle(), mpp=None)
    assert (found.areas[TUMOR], found.foci[TUMOR]) == (600 * 800, 1)
    assert np.isnan([*found.largest_mm, *found.near.ravel()]).all()
