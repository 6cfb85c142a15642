import numpy as np
import pytest
from PIL import Image

import wsikit
from wsikit.slides.synthetic import tissue_pixels

CPU = {"device": "cpu", "precision": "fp32"}


def write_sites(folder, sick_shares, patients=10):
    """The label is nowhere in the pixels. Each site has its own tissue and share of sick."""
    lines = ["path,label,patient,site"]
    for site, share in enumerate(sick_shares):
        for number in range(patients):
            kind, name = ("stroma", "tumor", "lymphocytes")[site % 3], f"{site}-{number}"
            pixels = tissue_pixels((64, 64), kind, seed=100 * site + number)
            Image.fromarray(pixels).save(folder / f"{name}.png")
            label = "sick" if number < share * patients else "well"
            lines.append(f"{name}.png,{label},{name},hospital {site}")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


def messages(findings):
    return " ".join(finding["message"] for finding in findings)


@pytest.mark.parametrize(
    ("shares", "patients", "is_told"),
    [([0.9, 0.1], 10, True), ([0.5, 0.4], 10, False), ([1, 0] * 6, 1, False), ([0.5], 10, False)],
)
def test_check_says_when_the_site_predicts_the_label(tmp_path, shares, patients, is_told):
    findings = wsikit.check(write_sites(tmp_path, shares, patients)).findings
    assert any("site predicts the label" in finding.message for finding in findings) == is_told


@pytest.mark.parametrize("mode", [{}, {"mode": "finetune", "unfreeze": 0, "epochs": 2}])
def test_train_scores_by_site_as_well(tmp_path, tiny_model, mode):
    table = write_sites(tmp_path, [0.9, 0.1])
    trained = wsikit.train(table, tiny_model, tmp_path / "out", folds=2, **mode, **CPU)
    metrics = trained.metrics
    assert "site predicts the label" in messages(metrics.findings)
    assert list(metrics.by_site.subgroups["site"]) == ["hospital 0", "hospital 1"]
    assert "With whole sites held out" in repr(trained)
    assert "hospital 0" not in (tmp_path / "out/model/model.json").read_text(encoding="utf-8")
    if not mode:
        assert metrics.accuracy > 0.6 > 0.4 > metrics.by_site.accuracy
        assert "Expect the lower figures" in messages(metrics.findings)
        assert "Held-out site" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_class_from_one_site_cannot_be_scored_by_site(tmp_path, tiny_model):
    table = write_sites(tmp_path, [1, 0], patients=4)
    metrics = wsikit.train(table, tiny_model, tmp_path / "out", folds=2, **CPU).metrics
    assert metrics.by_site is None
    assert "a class comes from one site only" in messages(metrics.findings)
    assert metrics.baselines["colour"]["auroc"] == 1
    assert "does not beat the colour baseline" in messages(metrics.findings)


def test_the_colour_baseline_has_the_models_folds(tmp_path, tiny_model):
    table = write_sites(tmp_path, [0.9, 0.1])
    by_patient, by_site = (
        wsikit.train(table, tiny_model, tmp_path / by, folds=2, group_by=by, **CPU).metrics
        for by in ("patient", "site")
    )
    assert by_site.by_site is None
    accuracies = [metrics.baselines["colour"]["accuracy"] for metrics in (by_patient, by_site)]
    assert np.greater(accuracies, [0.75, 0.6]).tolist() == [True, False]
