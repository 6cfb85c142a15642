"""The survival tutorial, as it is written, on a smaller cohort than its example makes."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest

from tests.docs.pages import DOCS, run_page


def test_the_tutorial_goes_from_features_to_a_report_at_a_second_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(DOCS.parent / "examples" / "practice_cohort.py"))["main"](60)
    run_page("tutorials/cohort.md")

    metrics = json.loads(Path("south-report/metrics.json").read_bytes())
    assert (metrics["held_out"], metrics["units"]) == (True, 60)
    assert metrics["c_index"] > 0.6
    assert metrics["clinical"]["columns"] == ["AGE", "STAGE"]
    assert "Kaplan-Meier" in Path("south-report/report.html").read_text("utf-8")
    classified, scored = (
        pd.read_csv(path, index_col="patient").sort_index()
        for path in ("south-risks/patient-labels.csv", "south-report/predictions-by-patient.csv")
    )
    assert classified.value.to_dict() == pytest.approx(scored.value.to_dict(), abs=1e-4)
