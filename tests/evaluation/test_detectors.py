"""`evaluate` scores the labels that `classify` gives a detector's slides and patients."""

import csv

import pytest

import wsikit
from tests.builders import write_svs
from tests.cohorts.making import write_table
from wsikit.cohorts.options import DataOptions
from wsikit.evaluation.report.wording import describe_metrics
from wsikit.models.folder import copy_model
from wsikit.models.loading import load_model
from wsikit.slides.synthetic import tissue_pixels

pytestmark = pytest.mark.usefixtures("no_charts")

PLAIN = {"stain": "none", "precision": "fp32", "workers": 0}
HEALTHY = DataOptions(map={"healthy": "not tumor"})
# Each slide's patient, and how many of its 6 × 3 tiles are tumour.
SLIDES = [("P1", 6), ("p1", 0), ("P1", 0), ("P2", 2), ("P3", 0), ("P4", 0)]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    lines = ["path,label,patient"]
    for number, (patient, tumour) in enumerate(SLIDES):
        pixels = tissue_pixels((768, 384), "stroma", seed=number).copy()
        pixels[:128, : 128 * tumour] = tissue_pixels((768, 128), "tumor")[:, : 128 * tumour]
        write_svs(folder / f"{number}.svs", pixels, downsamples=(1,))
        label = "tumor" if patient.upper() in ("P1", "P2") else "healthy"
        lines.append(f"{number}.svs,{label},{patient}")
    table = write_table(folder / "slides.csv", *lines)
    card = tiny_model.card.model_copy(update={"positive_class": "tumor"})
    model = copy_model(tiny_model, folder / "detector", card=card)
    return (
        table,
        model,
        folder / "results",
        wsikit.classify(table, model, folder / "results", **PLAIN),
    )


def read(path):
    with path.open(encoding="utf-8-sig") as file:
        return {row["patient"]: row for row in csv.DictReader(file)}


def test_slides_and_patients_are_scored_as_they_are_labelled(run, tmp_path):
    table, model, results, rows = run
    none = "not tumor"
    assert [row.label for row in rows] == ["tumor", none, none, "uncertain", none, none]
    shipped = {name: row["label"] for name, row in read(results / "patient-labels.csv").items()}
    assert shipped == {"P1": "tumor", "P2": "uncertain", "P3": none, "P4": none}

    found = wsikit.evaluate(table, model, tmp_path, data_options=HEALTHY, results=results, **PLAIN)
    assert found.predictions.uncertain.tolist() == [row.label == "uncertain" for row in rows]
    assert shipped == {
        name: "uncertain" if row["uncertain"] == "1" else row["predicted"]
        for name, row in read(tmp_path / "predictions-by-patient.csv").items()
    }
    by_patient = found.metrics["by_patient"]
    assert (by_patient["sensitivity"], by_patient["auroc"]) == (1, 1)
    assert "25.0% are uncertain" in describe_metrics(by_patient)


def test_a_fitted_threshold_takes_the_place_of_the_default_rule(run, tmp_path):
    table, model, results, _ = run
    settings = {"data_options": HEALTHY, "results": results, **PLAIN}
    wsikit.evaluate(table, model, tmp_path / "out", fit_threshold=tmp_path / "fit", **settings)
    assert load_model(tmp_path / "fit").card.rule.startswith("top-10:tumor:")
