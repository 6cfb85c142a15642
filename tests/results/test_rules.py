import numpy as np
import pytest

from tests.results.making import BINARY, TISSUES, make_card
from wsikit.errors import UsageError, WsikitError
from wsikit.results.aggregation import judge_tiles
from wsikit.results.maps.tissue_map import MapInputs, make_map
from wsikit.results.rules import Rule, choose_rule
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid

TUMOR, STROMA, GLASS = [0.1, 0.1, 0.8], [0.1, 0.6, 0.3], [0.9, 0.06, 0.04]
SURE_TUMOR, SURE_STROMA = [0, 0.02, 0.98], [0, 0.98, 0.02]


def judge(text, rows, card=TISSUES, width=None, mpp=(1.0, 1.0)):
    """The verdict on one row of tiles that are 0.01 mm² each."""
    region = Box(0, 0, width or 100 * len(rows), 100)
    grid = lay_grid(region, None, TileSpec((100, 100)))
    return judge_tiles(choose_rule(card, text), card, np.float32(rows), grid, region, mpp)


@pytest.mark.parametrize(
    "text",
    [
        "mean",
        "top-5",
        "largest-area",
        "max:tumor:0.9",
        "top-3:Tumor: Positive:0.123456789012",
        "vote:3:0.25",
        "mean:tumor:1e-05",
        "area:tumor:0.5mm2",
        "area:tumor:10%",
    ],
)
def test_a_rule_prints_as_it_is_written(text):
    assert str(Rule.parse(text)) == text


def test_case_spaces_and_a_superscript_do_not_change_a_rule():
    assert str(choose_rule(TISSUES, " Area : TUMOR : 2 mm² ")) == "area:tumor:2mm2"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("meen", "Did you mean 'mean'"),
        ("area:tumor:5", "with its unit"),
        ("area:tumor:0,5mm2", "decimal point"),
        ("area:tumor:120%", "0 to 100"),
        ("mean:tumor:50", "0 to 1"),
        ("mean:tumor:50%", "plain number"),
        ("mean:tumour", "Did you mean 'tumor'"),
        ("top-0", "no tiles"),
        ("attention", "does not suit"),
    ],
)
def test_a_wrong_rule_is_refused_with_advice(text, advice):
    with pytest.raises(UsageError, match=advice):
        choose_rule(TISSUES, text)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("mean", "tumor"),
        ("vote", "stroma"),
        ("max", "tumor"),
        ("top-2", "tumor"),
        ("largest-area", "stroma"),
        ("max:tumor:0.79", "tumor"),
        ("top-3:tumor:0.7", "not tumor"),
        ("vote:tumor:0.39", "tumor"),
    ],
)
def test_each_rule_gives_its_own_label(text, label):
    verdict = judge(text, [TUMOR, TUMOR, STROMA, STROMA, STROMA])
    assert verdict.label == label
    assert verdict.top in TISSUES.classes
    assert sum(verdict.scores) == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("area:tumor:0.019mm2", "tumor"),
        ("area:tumor:0.021mm2", "not tumor"),
        ("area:tumor:39%", "tumor"),
        ("area:tumor:20000px", "not tumor"),
    ],
)
def test_a_rule_of_area_reads_the_map(text, label):
    assert judge(text, [SURE_TUMOR] * 2 + [SURE_STROMA] * 3).label == label
    assert judge(text, [TUMOR] + [SURE_STROMA] * 4).measure == 0


def test_background_is_never_the_class_with_most_area():
    verdict = judge(
        "largest-area", [GLASS, GLASS, GLASS, GLASS, SURE_STROMA, SURE_STROMA, SURE_TUMOR]
    )
    assert verdict.label == "stroma"
    assert verdict.scores == pytest.approx([0, 2 / 3, 1 / 3], abs=0.02)
    assert judge("largest-area", [GLASS, GLASS]).label is None
    sure_glass = [0.98, 0.01, 0.01]
    half_tumour = judge("area:tumor:40%", [sure_glass, sure_glass, SURE_STROMA, SURE_TUMOR])
    assert half_tumour.measure == pytest.approx(50)
    assert judge("largest-area", [GLASS, GLASS, STROMA, GLASS]).label == "stroma"


@pytest.mark.parametrize("text", ["mean", "vote", "max", "top-5", "largest-area"])
def test_an_image_of_one_tile_scores_that_tile(text):
    verdict = judge(text, [GLASS])
    assert verdict.scores == pytest.approx(GLASS)
    assert verdict.top == "background"


@pytest.mark.parametrize("text", ["mean", "vote", "max", "largest-area"])
def test_a_sliver_at_the_edge_does_not_outweigh_a_whole_tile(text):
    assert judge(text, [STROMA, [0, 0, 1]], width=105).label == "stroma"


def test_the_mean_breaks_a_tied_vote():
    assert judge("vote", [STROMA, TUMOR]).label == "tumor"
    assert judge("vote", [[0, 1, 0], TUMOR]).label == "stroma"


def test_the_maximum_of_a_two_class_model_asks_about_the_positive_class():
    assert judge("max", [[0.999, 0.001], [0.1, 0.9]], BINARY).label == "tumor"
    assert judge("max", [[0.999, 0.001], [0.6, 0.4]], BINARY).label == "normal"


def test_a_slide_threshold_in_the_card_decides_the_label_and_leaves_the_score():
    verdict = judge(None, [[0.7, 0.3]] * 2, make_card(BINARY, rule="mean:tumor:0.25"))
    assert (verdict.label, verdict.top) == ("tumor", "tumor")
    assert verdict.scores == pytest.approx([0.7, 0.3])


def test_a_model_abstains_only_under_the_rule_that_its_bar_was_chosen_for():
    card = make_card(BINARY, uncertain=0.8, training={"rule": "mean"})
    rows = [[0.3, 0.7], [0.3, 0.7], [0.6, 0.4]]
    assert (judge(None, rows, card).label, judge(None, rows, card).top) == ("uncertain", "tumor")
    assert judge("vote", rows, card).label == "tumor"
    assert judge(None, [[0.1, 0.9]], card).label == "tumor"


def test_an_area_in_mm2_needs_a_resolution():
    with pytest.raises(WsikitError, match="mpp="):
        judge("area:tumor:1mm2", [TUMOR], mpp=None)


@pytest.mark.parametrize("overlap", [0, 30, 75, 120])
def test_overlap_does_not_change_an_area(overlap):
    region = Box(70, 30, 2000, 1000)
    mpp = (0.25, 0.5)
    grid = lay_grid(region, mpp, TileSpec((150, 150), overlap, 0.495))
    inputs = MapInputs(np.float32([TUMOR] * len(grid)), grid, ["a", "b", "c"], region, mpp)
    assert list(make_map(inputs).areas.values()) == pytest.approx([0, 0, 0.25])
