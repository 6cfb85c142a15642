import json

import numpy as np
import pytest
import shapely
from scipy import ndimage

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.tiny_models import write_tiny_model
from wsikit.results.maps.raster import Placed
from wsikit.results.maps.tile_view import tiles_to_judge
from wsikit.results.maps.tissue_map import Gap, MapInputs, Mark, make_map
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, grid_from_corners, lay_grid, single_tile

CLASSES = "adipose", "background", "stroma", "tumor"
REGION = Box(0, 0, 1000, 1000)
TILE_PX = 100
TILE_MM2 = 0.01


def answer(name, probability=0.99):
    return [probability if other == name else (1 - probability) / 3 for other in CLASSES]


def mapped(answers, mask=None, overlap_px=0, **more):
    """The map of a slide of 1 mm², whose tiles are stroma but for `answers` by (row, col)."""
    grid = lay_grid(REGION, (1, 1), TileSpec((TILE_PX, TILE_PX), overlap_px))
    rows = [answers.get(tuple(cell), answer("stroma")) for cell in grid.cells.tolist()]
    tissue = Placed(np.ones((200, 200), bool) if mask is None else mask, REGION)
    more["disease_classes"] = ["tumor"]
    inputs = MapInputs(
        np.float32(rows), grid, CLASSES, REGION, (1, 1), ["background"], tissue, **more
    )
    return make_map(inputs)


@pytest.mark.parametrize("probability", [0.55, 0.7, 0.85])
@pytest.mark.parametrize("around", [0.99, 0.55])
def test_a_lone_unsure_tile_is_no_focus(probability, around):
    answers = {(row, col): [0, 0, around, 1 - around] for row in range(10) for col in range(10)}
    answers[4, 4] = [0, 0, 1 - probability, probability]
    assert mapped(answers).areas["tumor"] == 0


@pytest.mark.parametrize("side", [1, 2, 3])
@pytest.mark.parametrize("probability", [0.92, 0.999])
def test_a_small_sure_focus_survives_in_one_piece(side, probability):
    focus = {
        (4 + row, 4 + col): answer("tumor", probability) for row, col in np.ndindex(side, side)
    }
    tissue_map = mapped(focus)
    assert ndimage.label(tissue_map.mask("tumor"))[1] == 1
    assert 0.4 * side**2 < tissue_map.areas["tumor"] / TILE_MM2 <= side**2


def test_two_fairly_sure_tiles_are_a_focus_and_two_unsure_ones_are_not():
    pair = (0, 0), (0, 1)
    assert mapped(dict.fromkeys(pair, answer("tumor", 0.87))).areas["tumor"] > TILE_MM2
    assert mapped(dict.fromkeys(pair, answer("tumor", 0.75))).areas["tumor"] == 0


def test_a_large_unsure_focus_is_one_piece_despite_its_gaps():
    focus = {(2 + row, 2 + col): [0, 0, 0.25, 0.75] for row, col in np.ndindex(6, 6)}
    focus[4, 4] = focus[5, 5] = [0, 0, 0.6, 0.4]
    tumour = mapped(focus).mask("tumor")
    assert ndimage.label(tumour)[1] == 1
    assert tumour[70:130, 70:130].all()


@pytest.mark.parametrize(
    "accident", [answer("background"), answer("adipose"), answer("tumor", 0.7)]
)
def test_tissue_in_a_tile_of_mostly_glass_takes_its_neighbours_class(accident):
    mask = np.zeros((200, 200), bool)
    mask[:, :106] = True
    areas = mapped({(row, 5): accident for row in range(10)}, mask).areas
    assert areas == pytest.approx({"adipose": 0, "background": 0, "stroma": 0.53, "tumor": 0})


def test_fat_is_tissue_up_to_its_edge_and_a_sure_focus_at_the_edge_stays():
    mask = np.zeros((200, 200), bool)
    mask[:, :108] = True
    fat = {(row, col): answer("adipose") for row in range(10) for col in range(10)}
    assert mapped(fat, mask).areas["adipose"] == pytest.approx(0.54)
    assert mapped({(4, 5): answer("tumor")}, mask).areas["tumor"] > 0.002


def test_a_fragment_that_fills_no_tile_is_never_glass_fat_or_tumour():
    mask = np.zeros((200, 200), bool)
    mask[82:92, 82:92] = True
    answers = {(row, col): [0.3, 0.69, 0.001, 0.009] for row in range(10) for col in range(10)}
    assert mapped(answers, mask).areas["stroma"] == pytest.approx(0.0025)


@pytest.mark.parametrize("overlap_px", [0, 30, 75])
def test_a_straight_border_stays_where_the_tiles_put_it(overlap_px):
    stride = TILE_PX - overlap_px
    left = [cell for cell in np.ndindex(40, 40) if cell[1] * stride + TILE_PX / 2 < 500]
    areas = mapped(dict.fromkeys(left, answer("tumor")), overlap_px=overlap_px).areas
    assert areas["tumor"] == pytest.approx(0.5, abs=0.02)
    assert sum(areas.values()) == pytest.approx(1)


def test_what_could_not_be_examined_is_taken_out_and_counted():
    artefacts = np.zeros((200, 200), np.uint8)
    artefacts[:20] = Gap.FOLD
    tissue_map = mapped({(9, 9): [np.nan] * 4}, artefacts=Placed(artefacts, REGION))
    assert tissue_map.unexamined == pytest.approx({Gap.FOLD: 0.1, Gap.UNREADABLE: TILE_MM2})
    assert tissue_map.areas["stroma"] == pytest.approx(0.89)
    assert np.isnan(tissue_map.probability("stroma")[:20]).all()


def test_a_rule_passes_over_the_answers_that_the_map_does_not_use():
    artefacts = np.zeros((200, 200), np.uint8)
    artefacts[80:86, 80:100] = Gap.FOLD  # Three tenths of one tile, and a tenth of the next.
    artefacts[80:82, 100:120] = Gap.FOLD
    tissue_map = mapped({(4, 4): answer("tumor")}, artefacts=Placed(artefacts, REGION))
    grid = lay_grid(REGION, (1, 1), TileSpec((TILE_PX, TILE_PX), 0))
    assert tissue_map.areas["tumor"] == 0
    assert grid.cells[~tiles_to_judge(grid, tissue_map)].tolist() == [[4, 4]]


@pytest.mark.parametrize("step_px", [100, 90, 50])
@pytest.mark.parametrize("second_piece", [(), (437, 541)])
def test_with_no_mask_the_tissue_is_what_scattered_tiles_cover(step_px, second_piece):
    piece = 100 + step_px * np.argwhere(np.ones((3, 3))).astype(float)
    corners = np.vstack([piece, piece + second_piece]) if second_piece else piece
    grid = grid_from_corners(corners, TILE_PX)
    answers = np.float32([answer("stroma")] * len(grid))
    tissue_map = make_map(MapInputs(answers, grid, CLASSES, REGION))
    covered = shapely.union_all(shapely.box(*corners.T, *(corners + TILE_PX).T))
    assert tissue_map.areas["stroma"] == pytest.approx(covered.area, rel=0.05)
    assert not tissue_map.unexamined


def test_the_map_of_one_tile_is_its_answer():
    answers = np.float32([answer("tumor", 0.4)])
    tissue_map = make_map(MapInputs(answers, single_tile(REGION), CLASSES, REGION, (1, 1)))
    assert tissue_map.areas["tumor"] == pytest.approx(1)
    assert tissue_map.probability("tumor") == pytest.approx(0.4)


def test_a_map_keeps_to_the_outline_that_was_asked_for():
    disc = shapely.Point(500, 500).buffer(300)
    assert mapped({}, outline=disc).areas["stroma"] == pytest.approx(disc.area / 1e6, rel=0.01)


def test_marks_have_the_last_word_on_tissue_only():
    mask = np.zeros((200, 200), bool)
    mask[:, :100] = True
    marks = [
        Mark(shapely.box(0, 0, 1000, 200), "Tumor"),
        Mark(shapely.box(0, 100, 1000, 300), excludes=True),
        Mark(shapely.box(0, 900, 100, 1000), "nerve"),
        Mark(shapely.box(0, 250, 1000, 300)),
    ]
    before = mapped({}, mask)
    after = before.with_marks(marks)
    expected = {"adipose": 0, "background": 0, "stroma": 0.365, "tumor": 0.05, "nerve": 0.01}
    assert after.areas == pytest.approx(expected)
    assert after.unexamined == pytest.approx({Gap.EXCLUDED: 0.075})
    assert (after.probability("tumor")[:20, :100] == 1).all()
    assert after.is_edited
    assert not before.is_edited
    assert before.areas["stroma"] == pytest.approx(0.5)


def test_a_core_that_fills_no_tile_keeps_its_sure_answers():
    mask = np.zeros((200, 200), bool)
    mask[84:92] = True
    answers = {(4, col): answer("tumor") for col in range(10)} | {(4, 5): answer("stroma")}
    core = mapped({(4, 5): answer("tumor")}, mask).areas
    assert core["tumor"] == pytest.approx(0.004, rel=0.5)
    assert mapped(answers, mask).areas["tumor"] > 0.03


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), non_tissue_classes=["glass"])


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    pixels = tissue_on_glass((2400, 2000), (333, 410, 1510, 1130))
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", pixels)


@pytest.mark.parametrize(("tile_px", "overlap_px"), [(128, 0), (128, 64), (300, 0), (400, 0)])
def test_a_piece_of_tissue_has_its_true_area_at_any_tile_size(
    slide, tiny_model, tile_px, overlap_px
):
    scores = wsikit.predict(slide, tiny_model, tile_px=tile_px, overlap_px=overlap_px, stain="none")
    assert sum(scores.areas.values()) == pytest.approx(1510 * 1130 * 0.25e-6, rel=0.05)
    assert scores.areas["glass"] == 0


def as_released(store):
    """Give a store the header of a release that counted whole tiles."""
    root = json.loads((store / "zarr.json").read_text())
    header = root["attributes"]["wsikit"]
    del header["map_version"], header["unexamined"]
    header["areas"]["tumor"] = 9.0
    (store / "zarr.json").write_text(json.dumps(root))


def test_aggregate_gives_a_stored_result_the_map_with_no_slide(slide, tiny_model, tmp_path, cli):
    [row] = wsikit.classify(slide, tiny_model, tmp_path, rule="area:tumor:1mm2", stain="none")
    as_released(row.result)
    assert wsikit.open_result(row.result).areas["tumor"] == 9
    assert "0.43 mm²" in cli("aggregate", tmp_path).out
    assert wsikit.open_result(row.result).header == row.header
    summary = wsikit.read_summary(tmp_path).iloc[0]
    assert summary["area_mm2_tumor"] == pytest.approx(row.header.areas["tumor"], abs=1e-6)
    assert summary["area_mm2_unexamined"] == 0


def test_a_summary_never_mixes_areas_of_tiles_with_those_of_maps(slide, tiny_model, tmp_path):
    [row] = wsikit.classify(slide, tiny_model, tmp_path / "out")
    as_released(row.result)
    wsikit.classify(write_svs(tmp_path / "b.svs"), tiny_model, tmp_path / "out")
    assert wsikit.read_summary(tmp_path / "out")["area_mm2_tumor"].max() < 1


def test_the_probability_at_a_point_is_that_of_the_whole_map():
    marks = [Mark(shapely.box(0, 0, 50, 50), "tumor"), Mark(shapely.box(50, 0, 99, 50), None, True)]
    tissue_map = mapped({(4, 4): answer("tumor")}).with_marks(marks)
    whole = tissue_map.probability("tumor")
    for x, y in [(12, 12), (72, 12), (402, 432), (452, 452), (999, 999)]:
        expected = pytest.approx(whole[y // 5, x // 5], abs=1e-6, nan_ok=True)
        assert tissue_map.probability_at("tumor", x, y) == expected
    assert np.isnan(tissue_map.probability_at("tumor", -1, 12))
