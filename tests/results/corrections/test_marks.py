import csv

import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.results.making import BINARY, TISSUES, make_card, make_scores, make_source, write_result
from tests.tiny_models import write_dense_model
from wsikit import open_result
from wsikit.cohorts.audit import load_cohort
from wsikit.errors import UsageError, WsikitError
from wsikit.evaluation.verdicts import stored_slides, verdicts
from wsikit.pipeline.summary import Row
from wsikit.results.corrections.file import (
    correct_regions,
    correct_tile,
    exclude_regions,
    read_corrections,
    undo_correction,
)
from wsikit.results.header import read_header
from wsikit.results.marks.history import corrections_path, examples_path
from wsikit.results.marks.records import Correction, Review, write_reviews
from wsikit.results.marks.shapes import stroke_correction
from wsikit.results.rules import Rule
from wsikit.results.wording import headline
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid

SOURCE = make_source(Box(0, 0, 800, 600))
RUN = {"stain": "none", "rule": "focus:tumor", "workers": 0}
MM2_PER_PX = 0.25e-6
DETECTOR = make_card(BINARY, rule="focus:tumor")
READING_TILES = "focus:tumor", "mean", "vote", "max:tumor:0.5", "top-3:tumor:0.5", "mean:tumor:0.2"


def rectangle(x, y, width, height):
    return np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]], float)


def detected(path, tumour_px, card=DETECTOR):
    """A result that is tissue all over, with sure tumour in its first `tumour_px` from the left."""
    grid = lay_grid(SOURCE.region, None, TileSpec((100, 100), 0))
    tumour = np.where(grid.boxes_level0[:, 0] < tumour_px, 0.99, 0.01)
    values = np.column_stack([1 - tumour, tumour])
    return make_scores(SOURCE, grid, values, card).save(path, overwrite=True)


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.fixture
def result(tmp_path):
    """Tumour in the first 300 × 200 px, and stroma beside it."""
    return write_result(tmp_path / "a.zarr", source=SOURCE)


@pytest.mark.parametrize(
    ("label", "meant"),
    [("Tumour", "tumor"), ("complex stroma", "complex_stroma"), ("glass", "background")],
)
def test_another_spelling_of_a_class_is_that_class(tmp_path, label, meant):
    card = make_card(TISSUES, classes=["background", "complex_stroma", "tumor"])
    result = write_result(tmp_path / "a.zarr", card=card, source=SOURCE)
    correct_regions(result, [rectangle(200, 0, 200, 100)], label)
    assert list(result.areas) == list(card.classes)
    assert read_corrections(result)[0].label == meant


@pytest.mark.parametrize("label", ["glass", "Unexamined"])
def test_what_is_no_tissue_cannot_become_a_class_of_tissue(tmp_path, label):
    result = detected(tmp_path / "a.zarr", 300)
    with pytest.raises(UsageError, match="exclude_regions"):
        correct_regions(result, [rectangle(0, 0, 100, 100)], label)
    assert not read_corrections(result)


def test_an_outline_counts_where_it_was_drawn_and_not_as_whole_tiles(result):
    before = result.areas
    assert correct_regions(result, [rectangle(520, 120, 40, 60)], "tumor") == 0
    for marked in (result, open_result(result.path)):
        assert marked.areas["tumor"] - before["tumor"] == pytest.approx(40 * 60 * MM2_PER_PX)
        assert marked.areas["stroma"] - before["stroma"] == pytest.approx(-40 * 60 * MM2_PER_PX)
    assert read_header(result.path).areas == result.areas
    assert "(edited)" in headline(result.header)


def test_small_outlines_that_start_at_one_point_are_all_kept(result):
    fan = [rectangle(500, 300, 40, 40), rectangle(500, 300, -40, -40)]
    correct_regions(result, fan, "nerve")
    assert len(read_corrections(open_result(result.path))) == 2


def test_undoing_gives_back_the_models_header_picture_and_probabilities(result):
    picture = result.path.with_suffix(".png")
    header, drawn, values = result.header, picture.read_bytes(), result.values.copy()
    correct_regions(result, [rectangle(0, 0, 350, 250)], "necrosis")
    assert result.areas["tumor"] == 0
    assert picture.read_bytes() != drawn
    assert result.unmarked.header == header
    np.testing.assert_array_equal(open_result(result.path).values, values)
    undo_correction(result)
    assert read_header(result.path) == result.header == header
    assert picture.read_bytes() == drawn


def test_the_eraser_gives_the_model_back_and_glass_takes_no_mark(result):
    before = result.areas
    correct_regions(result, [rectangle(500, 100, 60, 60)], "necrosis")
    result.history.add([stroke_correction(result, [(530, 130)], 80, None)])
    erased = open_result(result.path)
    assert (erased.areas, erased.header.is_edited) == (before, False)
    with pytest.raises(UsageError, match="no tissue"):
        stroke_correction(result, [(-500, -500), (-400, -500)], 20, "tumor")


def test_excluded_tissue_is_in_no_area(result):
    before = result.header
    exclude_regions(result, [rectangle(0, 0, 200, 100)])
    area = 200 * 100 * MM2_PER_PX
    assert result.areas["tumor"] == pytest.approx(before.areas["tumor"] - area)
    assert result.header.unexamined["excluded"] == pytest.approx(area)


@pytest.mark.parametrize("rule", [*READING_TILES, "area:tumor:10%", "largest-area"])
@pytest.mark.parametrize("how", ["normal", "necrosis", "excluded"])
def test_every_rule_follows_tumour_that_is_marked_away(tmp_path, rule, how):
    result = detected(tmp_path / "a.zarr", tumour_px=500)
    assert result.judge(rule).label == "tumor"
    tumour = [rectangle(0, 0, 510, 600)]
    if how == "excluded":
        exclude_regions(result, tumour)
    else:
        correct_regions(result, tumour, how)
    assert result.judge(rule).label == "normal"
    assert result.unmarked.judge(rule).label == "tumor"


@pytest.mark.parametrize("rule", READING_TILES)
def test_every_rule_follows_tumour_that_is_marked(tmp_path, rule):
    result = detected(tmp_path / "a.zarr", tumour_px=0)
    assert result.judge(rule).label == "normal"
    correct_regions(result, [rectangle(0, 0, 500, 600)], "tumor")
    assert result.judge(rule).label == "tumor"


def test_a_speck_of_marked_tumour_makes_a_detectors_slide_positive(tmp_path):
    result = detected(tmp_path / "a.zarr", tumour_px=0)
    correct_regions(result, [rectangle(410, 310, 10, 10)], "tumor")
    assert (result.label, result.header.confidence) == ("tumor", None)
    assert headline(result.header).startswith("Marked by hand: tumor")
    assert result.judge("max").label == "tumor"
    assert result.judge("area:tumor:10%").label == "normal"


def test_painting_over_one_focus_leaves_the_slide_positive_for_another(tmp_path):
    result = detected(tmp_path / "a.zarr", tumour_px=500)
    correct_regions(result, [rectangle(0, 0, 200, 600)], "normal")
    assert (result.label, result.header.is_labelled_by_marks) == ("tumor", False)


def test_a_slide_that_is_all_excluded_has_no_label(tmp_path):
    result = detected(tmp_path / "a.zarr", tumour_px=500)
    exclude_regions(result, [rectangle(-10, -10, 900, 700)])
    assert (result.label, result.status) == (None, "no_tissue")
    assert headline(result.header) == "No tissue is left (edited)"


def test_tiles_keep_their_probabilities_and_their_class_follows_the_marks(result, tmp_path):
    correct_regions(result, [rectangle(0, 0, 100, 100)], "necrosis")
    exclude_regions(result, [rectangle(100, 0, 80, 100)])
    expected = [("necrosis", True), ("excluded", True), ("tumor", False)]
    result.export(tmp_path / "tiles.csv")
    rows = table(tmp_path / "tiles.csv")[:3]
    assert [(row["predicted"], row["edited"] == "True") for row in rows] == expected
    assert [float(row["prob_tumor"]) for row in rows] == pytest.approx([0.9] * 3)
    frame = result.to_frame()[:3]
    assert list(zip(frame["predicted"], frame["edited"], strict=True)) == expected


def test_marks_of_another_study_and_taught_examples_stay_out(result, tmp_path):
    other = write_result(tmp_path / "other" / "a.zarr", source=SOURCE)
    correct_tile(other, 0, "stroma")
    taught = Correction(label="not invasive", tiles=[(0, 0, 64, 64)], stroke=[(9, 9)], radius=5)
    examples = Review(source=SOURCE, corrections=[taught], colours={"not invasive": "00FF00"})
    write_reviews(examples_path(SOURCE.fingerprint), [examples])
    # Release 0.2.0 copied them beside a result whose map was corrected.
    write_reviews(corrections_path(result.path), [examples])
    opened = open_result(result.path)
    assert (read_corrections(opened), opened.marks) == ([], ())
    assert (opened.areas, opened.header.is_edited) == (result.areas, False)


def test_a_released_correction_marks_its_whole_tiles(result):
    stroke = Correction(label="tumor", tiles=[(500, 100, 100, 100)], stroke=[(510, 110)], radius=5)
    write_reviews(corrections_path(result.path), [Review(source=SOURCE, corrections=[stroke])])
    gained = open_result(result.path).areas["tumor"] - result.areas["tumor"]
    assert gained == pytest.approx(100 * 100 * MM2_PER_PX)


def test_marks_that_cannot_be_read_are_never_passed_over(result):
    corrections_path(result.path).write_text("{")
    with pytest.raises(WsikitError, match="move it away"):
        open_result(result.path)


def test_a_result_that_is_saved_again_keeps_its_marks(result):
    correct_tile(result, 0, "stroma")
    again = write_result(result.path, card=TISSUES, source=SOURCE, overlap=50)
    assert read_header(again.path).is_edited


@pytest.fixture
def study(tiny_model, tmp_path):
    """The arguments of a run that has classified one patient's slide of 512 × 384 px."""
    write_svs(tmp_path / "a.svs", tissue_on_glass((512, 384)))
    (tmp_path / "slides.csv").write_text("path,patient\na.svs,007\n")
    arguments = tmp_path / "slides.csv", tiny_model, tmp_path / "out"
    wsikit.classify(*arguments, **RUN)
    return arguments


def test_a_folders_tables_follow_at_once_and_outlive_a_rerun(study, tmp_path):
    out = tmp_path / "out"
    names = "summary.csv", "patient-labels.csv", "report.html"
    result = open_result(out / "a.zarr")
    before = [(out / name).read_bytes() for name in names]
    correct_regions(result, [rectangle(0, 0, 512, 384)], "necrosis")
    correct_regions(result, [rectangle(240, 180, 40, 40)], "tumor")

    for _ in range(2):
        [row] = table(out / "summary.csv")
        assert (row["label"], "edited" in row["flags"]) == ("tumor", True)
        for name in ("tumor", "necrosis"):
            assert float(row[f"area_mm2_{name}"]) == pytest.approx(result.areas[name], abs=1e-6)
        [patient] = table(out / "patient-labels.csv")
        assert (patient["label"], patient["slide_labels"]) == ("tumor", "1 tumor (edited)")
        report = (out / "report.html").read_text()
        assert "Marked by hand: tumor" in report
        assert "necrosis" in report
        assert read_header(result.path).is_edited
        wsikit.classify(*study, **RUN, overwrite=True)

    wsikit.measure(out, tmp_path / "measures.csv")
    measured = table(tmp_path / "measures.csv")[0]
    assert "edited" in measured["flags"]
    assert float(measured["area_mm2_tumor"]) == pytest.approx(result.areas["tumor"], rel=0.01)
    undo_correction(result)
    undo_correction(result)
    assert [(out / name).read_bytes() for name in names[:2]] == before[:2]
    assert "edited" not in (out / "report.html").read_text()


def test_rows_follow_marks_that_were_copied_in(study, tmp_path):
    result = open_result(tmp_path / "out" / "a.zarr")
    result.history.add([stroke_correction(result, [(256, 192)], 20, "tumor")])
    [row] = wsikit.read_summary(tmp_path / "out").to_dict("records")
    assert (row["label"], "edited" in row["flags"]) == ("tumor", True)


def test_a_dense_models_map_takes_marks(tmp_path):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((512, 384)))
    model = write_dense_model(tmp_path / "model")
    result = wsikit.predict(slide, model, stain="none").save(tmp_path / "a.zarr")
    tissue = sum(result.areas.values())
    correct_regions(result, [rectangle(0, 0, 512, 384)], "necrosis")
    assert read_header(result.path).areas["necrosis"] == pytest.approx(tissue)
    assert set(result.to_frame()["predicted"]) == {"necrosis"}


def test_evaluate_scores_the_model_and_not_the_marks(tmp_path):
    missed = detected(tmp_path / "missed.zarr", tumour_px=0)
    correct_tile(missed, 0, "tumor")
    found = detected(tmp_path / "found.zarr", tumour_px=500)
    exclude_regions(found, [rectangle(0, 0, 800, 600)])
    assert (missed.label, found.label) == ("tumor", None)
    results = missed, found
    rows = [Row("a", each.path, result=each.path, header=each.header) for each in results]
    for seed in range(2):
        write_svs(tmp_path / f"{seed}.svs", tissue_on_glass((512, 384), seed=seed))
    (tmp_path / "slides.csv").write_text("path,label\n0.svs,tumor\n1.svs,normal\n")
    _, tables = stored_slides(load_cohort([tmp_path / "slides.csv"]), rows, skip_unreadable=False)
    judged = verdicts(tables, Rule.parse("focus:tumor"))
    assert [verdict.label for verdict in judged] == ["normal", "tumor"]
    assert judged[0].areas[1] == 0
