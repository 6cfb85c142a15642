import json

import numpy as np
import pytest
from PIL import Image

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.tiny_models import write_tiny_model
from tests.training.cohorts import read_rows, write_cohort
from wsikit.errors import UsageError, WsikitError
from wsikit.models.card import TissueCheck
from wsikit.models.folder import copy_model
from wsikit.models.loading import bundled_names
from wsikit.results.aggregation import check_tissue
from wsikit.results.flags import Flag
from wsikit.results.maps.raster import Raster
from wsikit.results.pictures.painting import map_sheet
from wsikit.results.wording import headline
from wsikit.slides.synthetic import tissue_pixels
from wsikit.training.tissue_check.trial import HeldOutLab, lowest_bar

CPU = {"device": "cpu", "precision": "fp32"}


def write_lab(folder, kind, strength, images=12):
    folder.mkdir()
    for seed in range(images):
        pixels = tissue_pixels((128, 128), kind, seed=seed + int(100 * strength), strength=strength)
        Image.fromarray(pixels).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """The model's organ is stroma, and the other is lymphoid. Each has a pale and a dark lab."""
    root = tmp_path_factory.mktemp("labs")
    return {
        side: [
            write_lab(root / f"St Anne {side} {strength}", kind, strength)
            for strength in (0.8, 1.2)
        ]
        for side, kind in (("own", "stroma"), ("other", "lymphocytes"))
    }


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    facts = {"rule": "largest-area", "positive_class": "tumor", "non_tissue_classes": ["glass"]}
    model = write_tiny_model(tmp_path_factory.mktemp("tiny"), **facts)
    raw = model.preprocessing.model_copy(update={"stain": "none"})
    card = model.card.model_copy(update={"preprocessing": raw})
    return copy_model(model, tmp_path_factory.mktemp("plain"), card=card)


@pytest.fixture(scope="module")
def checked(tmp_path_factory, plain, labs):
    return wsikit.add_check(plain, tmp_path_factory.mktemp("checked"), mpp=0.5, **labs, **CPU)


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for name, kind in (("own", "stroma"), ("other", "lymphocytes")):
        write_svs(folder / f"{name}.svs", tissue_on_glass(kind=kind, seed=7))
    write_svs(folder / "own-too.svs", tissue_on_glass(kind="stroma", seed=8))
    rows = "own.svs,a", "other.svs,b", "own-too.svs,b"
    (folder / "slides.csv").write_text("\n".join(["path,patient", *rows]))
    return folder


def test_a_withheld_label_is_never_counted_as_a_label(checked, slides, tmp_path, cli):
    options = "--model", checked.folder, "--out", tmp_path, "--workers", 0
    call = cli("classify", slides / "slides.csv", *options)
    assert "2 labelled, 1 withheld" in call.out
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<b>2</b>labelled" in page
    assert "<b>1</b>with the label withheld" in page
    assert "2 patients</a>: <b>1</b> labelled, <b>1</b> uncertain" in page
    assert "1 withheld" in read_rows(tmp_path / "patient-labels.csv")[1]["slide_labels"]


def test_another_organ_gets_no_diagnosis_under_any_rule(checked, slides, tmp_path):
    wsikit.classify(slides / "slides.csv", checked, tmp_path, workers=0, **CPU)
    for rule in ("largest-area", "vote", "area:lymphocytes:1%", "focus"):
        wsikit.aggregate(tmp_path, rule)
        rows = {row["slide"]: row for row in read_rows(tmp_path / "summary.csv")}
        assert rows["other.svs"]["label"] == "uncertain"
        assert rows["other.svs"]["flags"].startswith("unfamiliar tissue")
        assert float(rows["other.svs"]["area_mm2_lymphocytes"]) > 0
        assert "unfamiliar" not in rows["own.svs"]["flags"]
        last_columns = [("organ", "synthetic tissue"), ("value", ""), ("notes", "")]
        assert list(rows["own.svs"].items())[-5:-2] == last_columns
        assert rows["own.svs"]["organ_check"] == "passed"
        assert rows["other.svs"]["organ_check"] == "failed"
        patients = read_rows(tmp_path / "patient-labels.csv")
        assert [row["label"] == "uncertain" for row in patients] == [False, True]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "uncertain (unfamiliar tissue)" in page
    assert page.count("tumor area") == 0


def test_the_headline_assumes_the_organ_or_says_what_to_try(checked, slides):
    familiar, other = (
        wsikit.predict(slides / f"{name}.svs", checked, **CPU) for name in ("own", "other")
    )
    assert headline(familiar.header, "tumor").startswith(
        "Assuming synthetic tissue – Most area: stroma"
    )
    shown = headline(other.header, "tumor")
    assert shown.startswith("Unlike synthetic tissue: uncertain (unfamiliar tissue). If ")
    assert "--assume-organ" in shown
    assert not [name for name in bundled_names() if name in shown]
    assert "teach" in shown
    assert "mm²" not in shown


def test_a_model_with_no_check_says_that_the_organ_was_not_checked(plain, slides, tmp_path, cli):
    options = "--model", plain.folder, "--out", tmp_path, "--workers", 0
    call = cli("classify", slides / "other.svs", *options)
    said = "Assuming synthetic tissue (organ not checked) – "
    assert said in call.out
    assert said in (tmp_path / "report.html").read_text("utf-8")
    [row] = read_rows(tmp_path / "summary.csv")
    assert row["organ_check"] == "not checked"


def test_assuming_the_organ_gives_the_label_with_a_flag(checked, slides):
    own, other = (
        wsikit.predict(slides / name, checked, assume_organ=True, **CPU).header
        for name in ("own.svs", "other.svs")
    )
    assert (other.label, other.flags[0]) == ("lymphocytes", Flag.ORGAN_ASSUMED)
    assert headline(other).endswith("(organ assumed despite unfamiliar tissue)")
    assert Flag.ORGAN_ASSUMED not in own.flags
    assert (own.organ_check, other.organ_check) == ("passed", "failed")


def test_finished_results_follow_the_assumption_and_are_not_run_again(
    checked, slides, tmp_path, cli
):
    def classify(*options):
        given = "--model", checked.folder, "--out", tmp_path, "--workers", 0, *options
        call = cli("classify", slides / "slides.csv", *given)
        return call.err, read_row()

    def read_row():
        rows = {row["slide"]: row for row in read_rows(tmp_path / "summary.csv")}
        return rows["other.svs"]

    _, withheld = classify()
    said, assumed = classify("--assume-organ")
    assert "Already finished: 3 of 3" in said
    assert assumed["label"] == "lymphocytes"
    assert assumed["flags"].startswith(Flag.ORGAN_ASSUMED)
    assert read_rows(tmp_path / "patient-labels.csv")[1]["label"] != "uncertain"
    wsikit.aggregate(tmp_path)
    assert read_row() == assumed
    assert classify()[1] == withheld


def test_a_given_bar_takes_the_place_of_the_held_out_labs(plain, labs, tmp_path):
    model = wsikit.add_check(plain, tmp_path / "given", mpp=0.5, bar=0.45, **labs, **CPU)
    assert model.card.tissue_check.above == 0.45
    assert "bar was given" in model.card.figures["tissue_check"]["method"]
    with pytest.raises(UsageError, match="between 0 and 1"):
        wsikit.add_check(plain, tmp_path / "percent", bar=50, **labs)


@pytest.mark.parametrize(
    ("bar", "reason"), [(0.001, "up to 100% of a lab"), (0.999, "from 0% of other tissue")]
)
def test_a_check_that_fails_either_test_is_not_kept(checked, labs, slides, tmp_path, bar, reason):
    model = wsikit.add_check(checked, tmp_path, mpp=0.5, bar=bar, **labs, **CPU)
    assert model.card.tissue_check is None
    assert reason in model.card.figures["tissue_check"]
    assert wsikit.predict(slides / "other.svs", model, **CPU).label == "lymphocytes"


def test_a_check_that_can_only_learn_the_labs_is_not_kept(plain, labs, slides, tmp_path, cli):
    own = "--own", labs["own"][0], "--own", labs["other"][0]
    other = "--other", labs["own"][1], "--other", labs["other"][1]
    out = tmp_path / "model"
    quick = "--mpp", 0.5, "--precision", "fp32"
    call = cli("models", "add-check", plain.folder, *own, *other, *quick, "--out", out)
    assert "with no tissue check" in call.out
    assert "not kept" in " ".join(call.err.split())
    call = cli(
        "classify", slides / "own.svs", "--model", out, "--out", tmp_path / "results", *quick
    )
    assert "no tissue check" in " ".join(call.err.split())


def test_only_the_classes_that_tell_the_organ_count(plain, labs, tmp_path):
    given = {"mpp": 0.5} | labs | CPU
    card = wsikit.add_check(plain, tmp_path / "a", classes=["stroma", "lymphocytes"], **given).card

    def judge(names, scores):
        probabilities = np.array([np.equal(card.classes, name) for name in names], float)
        return check_tissue(card, np.array(scores), probabilities, windows_per_tile=1)

    assert judge(["stroma", "tumor", "tumor"], [0.25, 1, 1]) == (0.25, False)
    assert judge(["stroma", "tumor", "tumor"], [1, 0, 0]) == (1, True)
    assert judge(["tumor"], [1]) == (None, False)
    with pytest.raises(UsageError, match="no class 'strom'"):
        wsikit.add_check(plain, tmp_path / "b", classes="strom", **given)


@pytest.mark.parametrize("images", [1, 9, 10, 19, 40])
def test_the_bar_is_the_lowest_that_spares_nine_tenths_of_a_lab(images):
    scores = np.linspace(0.9, 0, images) ** 4 + 0.3
    keys = np.arange(images)
    lab = HeldOutLab(scores, np.full(images, 100), keys, keys)
    assert lab.withheld(TissueCheck(above=lowest_bar([lab]))) == (images // 10) / images


def test_a_check_changes_no_probability_and_fades_the_map(checked, plain, slides):
    before, after = (
        wsikit.predict(slides / "other.svs", model, **CPU) for model in (plain, checked)
    )
    np.testing.assert_array_equal(before.values, after.values)
    assert (before.label, after.label) == ("lymphocytes", "uncertain")
    assert checked.digest != plain.digest
    raster = Raster(before.map.box, (100, 100))
    bold, faint = (
        np.asarray(map_sheet(scores, raster, outlined=False))[..., 3].max()
        for scores in (before, after)
    )
    assert 0 < faint <= bold / 2


def test_an_ensemble_withholds_by_the_members_that_have_a_check(checked, slides, tmp_path):
    pair = [write_tiny_model(tmp_path, seed=1), checked]
    labels = [
        wsikit.predict(slides / name, pair, ensemble=True, rule="mean", **CPU).label
        for name in ("own.svs", "other.svs")
    ]
    assert labels == ["stroma", "uncertain"]


def test_evaluate_still_scores_the_top_class(checked, plain, tmp_path):
    kinds = {"stroma": "stroma", "lymphocytes": "lymphocytes"}
    table = write_cohort(tmp_path / "data", patients=2, size_px=(128, 128), classes=kinds)
    before, after = (
        wsikit.evaluate(table, model, tmp_path / name, mpp=0.5, **CPU)
        for name, model in (("before", plain), ("after", checked))
    )
    np.testing.assert_array_equal(after.predictions.predicted, before.predictions.predicted)
    assert after.metrics.accuracy == before.metrics.accuracy
    assert any("unfamiliar" in finding["message"] for finding in after.metrics.findings)


def test_the_folder_is_format_2_names_no_lab_and_is_copied_whole(checked, plain, tmp_path):
    text = (checked.folder / "model.json").read_text(encoding="utf-8")
    assert json.loads(text)["format_version"] == 2
    assert "Anne" not in text
    assert json.loads((plain.folder / "model.json").read_bytes())["tissue_check"] is None
    assert copy_model(checked, tmp_path).digest == checked.digest


def test_a_card_with_a_check_and_no_weights_for_it_is_refused(plain, tmp_path):
    card = plain.card.model_copy(update={"tissue_check": TissueCheck(above=0.5)})
    with pytest.raises(WsikitError, match="weights are damaged"):
        copy_model(plain, tmp_path, card=card).network()


def test_images_on_both_sides_are_refused(plain, labs, tmp_path, cli):
    both = "--own", labs["own"][0], "--other", labs["own"][0]
    call = cli("models", "add-check", plain.folder, *both, "--out", tmp_path / "new")
    assert call.status == 2
    assert "both as the model's organ" in " ".join(call.err.split())
    assert not (tmp_path / "new").exists()


def test_train_keeps_no_check_that_knows_one_lab_of_its_organ(table, tiny_model, labs, tmp_path):
    call = table, tiny_model, tmp_path / "out"
    settings = {"folds": 2, "mpp": 0.5, "stain": "none"} | CPU
    without = wsikit.train(*call, **settings).model.card
    assert without.tissue_check is None
    assert without.figures["tissue_check"].startswith("None: this model labels any tissue")
    model = wsikit.train(*call, other_tissue=labs["other"], **settings).model
    assert model.card.tissue_check is None
    assert "needs two labs" in model.card.figures["tissue_check"]
    assert wsikit.load_model(tmp_path / "out").digest == model.digest
    with pytest.raises(UsageError, match="mil"):
        wsikit.train(*call, other_tissue=labs["other"], mode="mil", **settings)
