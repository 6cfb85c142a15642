"""Ink and folds are taken out of the map, in memory, in stores and in stores of older releases."""

import shutil

import numpy as np
import pytest
import shapely

import wsikit
from tests.builders import write_svs
from tests.results.maps.test_tissue_map import REGION, answer, as_released, mapped
from tests.tiny_models import write_tiny_model
from wsikit.results.maps.raster import Placed
from wsikit.results.maps.tissue_map import Gap
from wsikit.results.units import format_area
from wsikit.slides.synthetic import section_painter

SIDE_PX = 1024
MPP = 4
ROWS, COLUMNS = np.indices((SIDE_PX, SIDE_PX))
DOT = np.hypot(ROWS - 350, COLUMNS - 450) * MPP < 200
FOLD = (np.abs(ROWS - 580) * MPP < 100) & (np.abs(COLUMNS - 450) < 250)
GREEN = 20, 120, 80


def area_mm2(mask):
    return mask.sum() * MPP**2 / 1e6


@pytest.fixture(scope="module")
def section():
    return section_painter((SIDE_PX * 8,) * 2)(0, 0, SIDE_PX, 8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), mpp=MPP)


@pytest.fixture(scope="module")
def marred_slide(section, tmp_path_factory):
    upper_layer = (np.roll(section, (9, 14), (0, 1)) / 245).clip(0, 1)
    pixels = np.where(FOLD[..., None], section * upper_layer, section).astype(np.uint8)
    pixels[DOT] = 200, 30, 40
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", pixels, mpp=MPP)


def test_a_sure_answer_on_a_fold_does_not_colour_the_tissue_beside_it():
    artefacts = np.zeros((200, 200), np.uint8)
    artefacts[80:88] = Gap.FOLD
    on_fold = {(4, col): answer("tumor", 0.999) for col in range(10)}
    tissue_map = mapped(on_fold, artefacts=Placed(artefacts, REGION))
    assert tissue_map.unexamined == pytest.approx({Gap.FOLD: 0.04})
    assert tissue_map.areas["stroma"] == pytest.approx(0.96)


def test_a_focus_that_a_fold_only_grazes_stays():
    artefacts = np.zeros((200, 200), np.uint8)
    artefacts[80:83] = Gap.FOLD
    tissue_map = mapped({(4, 4): answer("tumor")}, artefacts=Placed(artefacts, REGION))
    assert tissue_map.areas["tumor"] > 0.004


def test_tissue_far_from_any_clean_tile_gets_no_class():
    artefacts = np.zeros((200, 200), np.uint8)
    artefacts[:160:2] = Gap.INK
    tissue_map = mapped({}, artefacts=Placed(artefacts, REGION))
    assert tissue_map.unexamined == pytest.approx({Gap.INK: 0.4, Gap.NO_TILE: 0.35})
    assert tissue_map.areas["stroma"] == pytest.approx(0.25)


def test_a_result_reports_the_ink_and_folds_of_its_map(marred_slide, model, tmp_path):
    [row] = wsikit.classify(marred_slide, model, tmp_path, stain="none")
    result = row.open()
    inked = result.map.unexamined[Gap.INK]
    folded = result.map.unexamined[Gap.FOLD]
    assert inked == pytest.approx(area_mm2(DOT), rel=0.2)
    assert folded == pytest.approx(area_mm2(FOLD), rel=0.3)
    assert (result.header.unexamined["ink"], result.header.unexamined["fold"]) == (inked, folded)
    assert result.header.notes == [
        f"Ink hides about {format_area(inked, 'mm2')} of the tissue, which was not examined.",
        f"About {format_area(folded, 'mm2')} of the tissue is folded, and was not examined.",
    ]
    summary = wsikit.read_summary(tmp_path).iloc[0]
    assert summary["area_mm2_unexamined"] == pytest.approx(inked + folded, rel=0.05)
    [again] = wsikit.aggregate(tmp_path)
    assert again.header == result.header


def test_the_notes_of_a_region_speak_only_of_that_region(marred_slide, model):
    scores = wsikit.predict(marred_slide, model, stain="none", region=shapely.box(0, 0, 1024, 480))
    [note] = scores.header.notes
    assert note.startswith("Ink hides")


def test_ink_on_bare_glass_is_no_unexamined_tissue(section, model, tmp_path):
    pixels = section.copy()
    pixels[np.hypot(ROWS - 80, COLUMNS - 80) < 40] = GREEN
    scores = wsikit.predict(write_svs(tmp_path / "a.svs", pixels, mpp=MPP), model, stain="none")
    assert Gap.INK not in scores.map.unexamined
    assert scores.header.notes == []


def test_examined_and_hidden_tissue_add_up_to_the_whole(section, model, tmp_path):
    pixels = np.where(DOT[..., None], np.uint8(GREEN), section)
    totals = []
    for name, picture in ("clean.svs", section), ("inked.svs", pixels):
        scores = wsikit.predict(write_svs(tmp_path / name, picture, mpp=MPP), model, stain="none")
        totals.append(sum(scores.areas.values()) + scores.header.unexamined_area)
    assert totals[1] == pytest.approx(totals[0], abs=0.1 * area_mm2(DOT))


def test_clusters_leave_out_the_ink_and_folds_of_their_features(marred_slide, model, tmp_path):
    wsikit.embed(marred_slide, model, tmp_path / "features", target_mpp=MPP, stain="none")
    [row] = wsikit.cluster(tmp_path / "features", 2, tmp_path / "clusters")
    assert row.header.unexamined["ink"] == pytest.approx(area_mm2(DOT), rel=0.2)
    assert row.open().map.unexamined[Gap.FOLD] == row.header.unexamined["fold"]


def test_an_older_store_gets_them_from_its_thumbnail(marred_slide, model, tmp_path):
    [row] = wsikit.classify(marred_slide, model, tmp_path, stain="none")
    as_released(row.result)
    shutil.rmtree(row.result / "artefacts")
    [renewed] = wsikit.aggregate(tmp_path)
    assert renewed.header.unexamined == pytest.approx(row.header.unexamined, rel=0.05)


def test_a_band_that_may_be_tissue_is_flagged_and_keeps_its_class(section, model, tmp_path):
    denser = section * np.median(section[FOLD], axis=0) / 245
    pixels = np.where(FOLD[..., None], denser, section).astype(np.uint8)
    scores = wsikit.predict(write_svs(tmp_path / "a.svs", pixels, mpp=MPP), model, stain="none")
    assert "fold" in scores.header.flags
    assert Gap.FOLD not in scores.map.unexamined
    assert "may be a fold" in " ".join(scores.header.notes)
