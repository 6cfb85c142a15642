import base64
import csv
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.cohorts.making import write_images
from tests.evaluation.making import predictions_of
from wsikit.cohorts.findings import Finding
from wsikit.cohorts.samples import Sample
from wsikit.evaluation.report.page import Evaluation, write_report

CLASSES = ("<script>alert(1)</script>", "=1+1 $\\x$ 癌")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    paths = write_images(folder, *(f"{n}.png" for n in range(6)))
    names = ["right", "=cmd", "<b>sure", "unsure", "e", "f"]
    predictions = predictions_of(
        [0, 1, 0, 1, 0, 1],
        [0.1, 0.8, 0.99, 0.45, 0.3, 0.7],
        samples=list(map(Sample, paths, names)),
        classes=CLASSES,
        folds=np.array([0, 0, 0, 1, 1, 1]),
        uncertain=np.arange(6) == 3,
    )
    write_report(
        folder,
        predictions,
        title="<i>model</i>",
        about={"Data": "<u>ours</u>"},
        findings=[Finding("warning", "Left out <a>.", ("<img src=x>",))],
        positive=CLASSES[1],
        subgroups={"<site>": list("xxyyzz")},
        curves=[{"train_loss": [1, 0.5], "val_loss": [1, 0.7], "val_accuracy": [0.5, 0.6]}] * 2,
    )
    return folder


def test_metrics_json_has_the_main_figures_at_its_top_level(out):
    metrics = json.loads((out / "metrics.json").read_text("utf-8"))
    assert metrics["accuracy"] == metrics["balanced_accuracy"] == pytest.approx(4 / 6)
    assert metrics["auroc"] == pytest.approx(6 / 9)
    assert metrics["abstention"] == pytest.approx({"coverage": 5 / 6, "accuracy": 4 / 5})


def test_predictions_csv_keeps_abstention_apart_and_formulas_as_text(out):
    with (out / "predictions.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    probabilities = [f"prob_{name}" for name in CLASSES]
    assert header == ["path", "label", "predicted", *probabilities, "fold", "uncertain"]
    assert rows[3] == ["unsure", f"'{CLASSES[1]}", CLASSES[0], "0.55", "0.45", "2", "1"]
    assert rows[1][0] == "'=cmd"


def test_the_page_holds_every_figure_and_loads_nothing(out):
    page = (out / "report.html").read_text("utf-8")
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    drawings = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    text = "".join(
        "".join(ElementTree.fromstring(base64.b64decode(d)).itertext()) for d in drawings
    )
    for words in (*CLASSES, "Predicted", "Precision", "Wrong (2)", "Coverage", "Validation"):
        assert words in text
    assert page.count("not for diagnosis") == 1


def test_users_text_stays_text_on_the_page(out):
    page = (out / "report.html").read_text("utf-8")
    for markup in ("<script", "<i>", "<u>", "<a>", "<img src=x", "<site", "<b>sure"):
        assert markup not in page
    assert "&lt;script&gt;alert(1)" in page


def test_mistakes_are_pictured_with_the_most_confident_first(out):
    page = (out / "report.html").read_text("utf-8")
    assert re.findall(r'src="data:image/jpeg[^"]*" alt="([^"]*)"', page) == [
        "&lt;b&gt;sure",
        "unsure",
    ]


def test_one_class_from_one_patient_is_reported_with_its_limits(tmp_path):
    predictions = predictions_of([1] * 6, [0.9, 0.2] * 3, units=[0] * 6)
    metrics = write_report(tmp_path, predictions, title="one").metrics
    page = (tmp_path / "report.html").read_text("utf-8")
    assert json.loads((tmp_path / "metrics.json").read_text("utf-8")) == metrics
    assert (metrics["auroc"], metrics["unit"]) == (None, "image")
    assert "AUROC<b>undefined" in page
    assert "of one patient, so the intervals resample images" in page


def test_a_report_whose_findings_have_no_codes_still_prints_its_warnings(tmp_path, no_charts):
    predictions = predictions_of([0, 1, 0, 1, 0, 1], [0.1, 0.8, 0.99, 0.45, 0.3, 0.7])
    written = write_report(tmp_path, predictions, title="Few", colour=predictions)
    assert "does not beat the colour baseline" in repr(written)
    assert "rest on only 6 patients" in repr(written)
    stored = json.loads((tmp_path / "metrics.json").read_bytes())
    for finding in stored["findings"]:
        del finding["code"]
    (tmp_path / "metrics.json").write_text(json.dumps(stored))
    assert repr(Evaluation.read(tmp_path)) == repr(written)
