import csv
import json

import numpy as np
import pytest
from PIL import Image

import wsikit
from tests.cohorts.making import write_images, write_table
from tests.tiny_models import record_training_data, write_tiny_model
from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.options import DataOptions
from wsikit.errors import UsageError
from wsikit.evaluation.matching import Matching
from wsikit.models.card import Calibration
from wsikit.models.folder import copy_model

pytestmark = pytest.mark.usefixtures("no_charts")

# Not in the model's order, which is glass, fat, stroma, tumor, lymphocytes.
FOLDERS = {"Lymphocytes": "lymphocytes", "STROMA": "stroma", "tumor": "tumor"}
PLAIN = {"mpp": 0.5, "stain": "none", "precision": "fp32"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Class folders of 6 tiles each, and beside them a table with two patients at two sites."""
    root = tmp_path_factory.mktemp("tiles")
    rows = []
    for folder, kind in FOLDERS.items():
        names = [f"tiles/{folder}/{n}.png" for n in range(6)]
        write_images(root, *names, size=(128, 128), kind=kind)
        rows += [f"{name},{folder},P{n % 2},{'AB'[n % 2]}" for n, name in enumerate(names)]
    write_table(root / "table.csv", "path,label,patient,site", *rows)
    return root


def changed(model, folder, **fields):
    return copy_model(model, folder, card=model.card.model_copy(update=fields))


def test_the_command_matches_folders_by_name_and_writes_the_report(cli, data, tiny_model, tmp_path):
    arguments = "--model", tiny_model.folder, "--out", tmp_path, "--mpp", 0.5, "--stain", "none"
    call = cli("evaluate", data / "tiles", *arguments, "--positive", "TUMOR")
    assert call.status == 0, call.err
    metrics = json.loads((tmp_path / "metrics.json").read_text("utf-8"))
    assert (metrics["accuracy"], metrics["auroc"], metrics["positive_class"]) == (1, 1, "tumor")
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 18
    assert all(FOLDERS[row["path"].split("/")[0]] == row["predicted"] for row in rows)
    assert "may be too high" in call.err
    assert "may be too high" in (tmp_path / "report.html").read_text("utf-8")
    assert "Sensitivity (tumor)" in call.out


def test_a_table_gives_the_same_probabilities_as_through_classify(data, tiny_model, tmp_path):
    settings = {"mpp": 0.5, "precision": "fp32"}
    ours = wsikit.evaluate(data / "table.csv", tiny_model, tmp_path / "report", **settings)
    rows = wsikit.classify(data / "table.csv", tiny_model, tmp_path / "out", workers=0, **settings)
    theirs = np.concatenate([row.open().probabilities for row in rows])
    np.testing.assert_allclose(ours.predictions.probabilities, theirs, atol=1e-4)
    raw = wsikit.evaluate(data / "table.csv", tiny_model, tmp_path / "raw", **PLAIN)
    assert np.abs(raw.predictions.probabilities - theirs).max() > 1e-3, "the stain was not fitted"


def test_an_unknown_label_is_refused_until_it_is_mapped_or_ignored(cli, data, tiny_model, tmp_path):
    rows = [f"{data}/tiles/tumor/{n}.png,{label}" for n, label in enumerate(["TUM", "TUM", "DEB"])]
    table = write_table(tmp_path / "t.csv", "path,label", *rows)
    arguments = "evaluate", table, "--model", tiny_model.folder, "--out", tmp_path / "out"
    call = cli(*arguments, "--mpp", 0.5)
    assert (call.status, "no class 'DEB', 'TUM'" in call.err) == (2, True)
    assert not (tmp_path / "out").exists()
    call = cli(
        *arguments, "--mpp", 0.5, "--map", "TUM=tumor", "--ignore", "DEB", "--positive", "TUM"
    )
    assert call.status == 0
    metrics = json.loads((tmp_path / "out/metrics.json").read_text("utf-8"))
    assert (metrics["samples"], metrics["sensitivity"], metrics["auroc"]) == (2, 1, None)


def test_merged_classes_add_their_probabilities(data, tiny_model, tmp_path):
    benign = "stroma+lymphocytes"
    options = DataOptions(map={"STROMA": benign})
    apart = wsikit.evaluate(data / "tiles", tiny_model, tmp_path / "a", **PLAIN).predictions
    merged = wsikit.evaluate(data / "tiles", tiny_model, tmp_path, data_options=options, **PLAIN)
    assert merged.predictions.classes == ("glass", "fat", benign, "tumor")
    assert merged.metrics["per_class"][benign]["samples"] == 12
    expected = apart.probabilities[:, 2] + apart.probabilities[:, 4]
    np.testing.assert_allclose(merged.predictions.probabilities[:, 2], expected)


def test_a_plus_in_a_class_is_no_merge_and_merges_may_not_overlap():
    assert Matching.of(["HER2+", "HER2-"], ["her2+"]).classes == ("HER2+", "HER2-")
    assert Matching.of("abc", ["a+b", "B + A"]).classes == ("a+b", "c")
    with pytest.raises(UsageError, match="'b' is in both"):
        Matching.of("abc", ["a+b", "b+c"])


def test_subgroups_are_scored_apart(data, tiny_model, tmp_path):
    metrics = wsikit.evaluate(
        data / "table.csv", tiny_model, tmp_path, by=["site"], **PLAIN
    ).metrics
    sites = metrics["subgroups"]["site"]
    assert {name: part["samples"] for name, part in sites.items()} == {"A": 9, "B": 9}
    assert (metrics["units"], metrics["unit"]) == (2, "patient")


def test_only_the_test_rows_of_a_split_are_scored_unless_asked(data, tiny_model, tmp_path):
    splits = ["train", "train", "val", "test"]
    rows = [f"{data}/tiles/tumor/{n}.png,tumor,{split}" for n, split in enumerate(splits)]
    table = write_table(tmp_path / "t.csv", "path,label,split", *rows)
    for split, expected in [(None, 1), ("train", 2), ("all", 4)]:
        found = wsikit.evaluate(table, tiny_model, tmp_path / str(split), split=split, **PLAIN)
        assert found.metrics["samples"] == expected


def test_an_ensemble_averages_its_members_by_class_name(data, tiny_model, tmp_path):
    other = changed(tiny_model, tmp_path / "other", classes=tiny_model.card.classes[::-1])
    alone = wsikit.evaluate(data / "tiles", tiny_model, tmp_path / "a", **PLAIN).predictions
    with pytest.raises(UsageError, match="ensemble=True"):
        wsikit.evaluate(data / "tiles", [tiny_model, other], tmp_path / "b", **PLAIN)
    both = wsikit.evaluate(data / "tiles", [tiny_model, other], tmp_path, ensemble=True, **PLAIN)
    expected = (alone.probabilities + alone.probabilities[:, ::-1]) / 2
    np.testing.assert_allclose(both.predictions.probabilities, expected, atol=1e-6)


def test_a_model_abstains_below_its_bar_and_is_still_scored(data, tiny_model, tmp_path):
    plain = wsikit.evaluate(data / "tiles", tiny_model, tmp_path / "a", **PLAIN)
    bar = float(np.median(plain.predictions.confidence))
    wary = changed(tiny_model, tmp_path / "wary", calibration=Calibration(uncertain_below=bar))
    found = wsikit.evaluate(data / "tiles", wary, tmp_path / "b", **PLAIN)
    assert found.predictions.uncertain.tolist() == (plain.predictions.confidence < bar).tolist()
    assert (found.metrics["abstention"]["coverage"], found.metrics["accuracy"]) == (0.5, 1)


def test_a_slide_threshold_in_the_card_is_not_applied_to_tiles(data, tiny_model, tmp_path):
    model = changed(tiny_model, tmp_path / "model", rule="area:tumor:0.5mm2")
    assert (
        wsikit.evaluate(data / "tiles", model, tmp_path / "out", **PLAIN).metrics["accuracy"] == 1
    )


def trained_on(data, folder, rows):
    """A model that has learnt from these rows of the table."""
    model = write_tiny_model(folder, scale="whole_image", training={"mode": "probe"})
    record_training_data(folder, load_cohort([data / "table.csv"]).select(np.array(rows)))
    return model


def test_training_files_are_left_out_with_the_rest_of_their_patient(data, tmp_path):
    model = copy_model(trained_on(data, tmp_path / "model", [0]), tmp_path / "copy")
    found = wsikit.evaluate(data / "table.csv", model, tmp_path / "out")
    assert [sample.patient for sample in found.predictions.samples] == ["P1"] * 9
    assert (found.metrics["held_out"], found.metrics["caveat"]) == (True, None)
    (left_out,) = (
        finding for finding in found.metrics["findings"] if "Left out 9" in finding["message"]
    )
    assert left_out["items"][:2] == ["tiles/Lymphocytes/0.png", "tiles/Lymphocytes/2.png"]


@pytest.mark.parametrize(("rows", "options"), [([0, 1], []), ([0], ["--include-training"])])
def test_training_figures_are_called_so_before_any_figure(cli, data, tmp_path, rows, options):
    model = trained_on(data, tmp_path / "model", rows)
    out = tmp_path / "out"
    call = cli("evaluate", data / "table.csv", "--model", model.folder, "--out", out, *options)
    metrics = json.loads((out / "metrics.json").read_text("utf-8"))
    page = (out / "report.html").read_text("utf-8")
    assert (call.status, metrics["samples"], metrics["held_out"]) == (0, 18, False)
    assert call.out.startswith("These are training figures")
    assert page.index("These are training figures") < page.index("Accuracy")


def test_blank_tiles_do_not_pass_for_the_held_out_part_of_training_data(data, tmp_path):
    Image.new("RGB", (128, 128), "white").save(tmp_path / "blank.png")
    table = write_table(
        tmp_path / "t.csv", "path,label", f"{data}/tiles/tumor/0.png,tumor", "blank.png,glass"
    )
    model = trained_on(data, tmp_path / "model", range(18))
    metrics = wsikit.evaluate(table, model, tmp_path / "out").metrics
    assert (metrics["samples"], metrics["held_out"]) == (2, False)


def test_new_files_under_a_training_patients_id_are_not_called_held_out(data, tmp_path):
    rows = [f"{data}/tiles/tumor/{n}.png,tumor,{name}" for n, name in enumerate(["p0", "P7"])]
    table = write_table(tmp_path / "t.csv", "path,label,patient", *rows)
    model = trained_on(data, tmp_path / "model", [0])
    metrics = wsikit.evaluate(table, model, tmp_path / "out").metrics
    assert (metrics["samples"], metrics["held_out"]) == (2, None)
    assert metrics["caveat"].endswith("take their rows out. [p0]")


def test_new_tiles_of_a_training_slide_are_not_called_held_out(data, tmp_path):
    first, second = (
        write_table(
            tmp_path / f"{n}.csv", "path,label,slide", f"{data}/tiles/tumor/{n}.png,tumor,A"
        )
        for n in range(2)
    )
    model = write_tiny_model(tmp_path / "model", scale="whole_image")
    record_training_data(model.folder, load_cohort([first]))
    metrics = wsikit.evaluate(second, model, tmp_path / "out").metrics
    assert (metrics["held_out"], "shares 1 slide id" in metrics["caveat"]) == (None, True)


def test_an_earlier_report_is_replaced_only_on_request_and_a_models_never(
    data, tiny_model, tmp_path
):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UsageError, match="overwrite=True"):
        wsikit.evaluate(data / "tiles", tiny_model, tmp_path, **PLAIN)
    assert (tmp_path / "report.html").read_text() == "mine"
    wsikit.evaluate(data / "tiles", tiny_model, tmp_path, overwrite=True, **PLAIN)
    assert "Confusion matrix" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(UsageError, match="a model"):
        wsikit.evaluate(data / "tiles", tiny_model, tiny_model.folder, overwrite=True, **PLAIN)
