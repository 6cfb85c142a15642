import numpy as np
import pandas as pd
import pytest

from tests.cohorts.making import finding, write_images
from wsikit import check
from wsikit.cohorts.audit import audit
from wsikit.cohorts.findings import shareable_warnings
from wsikit.models.folder import WITHHELD_WARNING

SIZE = 24


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    hospitals = ["A1"] * (SIZE // 2) + ["NA"] * (SIZE // 2)
    names = [f"TCGA-{code}-{number:04}-01Z-00-DX1.png" for number, code in enumerate(hospitals)]
    paths = write_images(tmp_path_factory.mktemp("images"), *names, size=(32, 32))
    return pd.DataFrame({"path": paths, "label": np.repeat(["x", "y"], SIZE // 2)})


@pytest.fixture
def mixed(frame):
    return frame.assign(label=["x", "y"] * (SIZE // 2))


def test_the_site_is_read_from_tcga_barcodes(frame, mixed):
    found = finding(check(frame).findings, "The site predicts the label")
    assert found.items == ("A1: 100% x", "NA: 100% y")
    assert "predicts" not in repr(check(mixed))
    assert check(mixed, group_by="site").ok


@pytest.mark.parametrize("heading", ["Institution", "scanner", "tissue_source_site"])
def test_another_column_of_origins_that_predicts_the_label_is_named(mixed, heading):
    origins = {heading: ["Leeds", "Bern"] * (SIZE // 2)}
    found = finding(check(mixed.assign(**origins)).findings, f"column '{heading}' predicts")
    assert found.items == ("bern: 100% y", "leeds: 100% x")
    assert shareable_warnings([found.as_json()]) == [WITHHELD_WARNING]


def test_a_site_column_that_holds_the_organ_does_not_hide_the_hospital(frame):
    result = check(frame.assign(site="Kidney"))
    assert {sample.site for sample in result.samples} == {"Kidney"}
    assert finding(result.findings, "hospital in the TCGA barcode predicts").level == "warning"


@pytest.mark.parametrize(
    "mpp", [[0.25, 0.5] * 12, [0.25, None] * 12, np.array([0.25, 0.5] * 12) + np.arange(24) / 1e3]
)
def test_a_resolution_that_predicts_the_label_is_named(mixed, mpp):
    assert finding(check(mixed.assign(mpp=mpp)).findings, "(mpp) predicts the label").items
    unrelated = mixed.assign(mpp=mpp, label=["x", "x", "y", "y"] * 6)
    assert "predicts" not in repr(check(unrelated))


def test_a_resolution_that_predicts_a_score_is_named(mixed):
    scores = mixed.assign(mpp=[0.25, 0.5] * 12, label=[1, 7, 2, 8] * 6)
    assert "(mpp) predicts the outcome" in repr(check(scores, task="regression"))


@pytest.mark.parametrize("patients", [None, ["first sample", "second sample"]])
def test_the_slides_of_one_barcode_stay_together(tmp_path, patients):
    paths = write_images(tmp_path, "TCGA-A1-0001-01Z-00-DX1.png", "TCGA-A1-0001-06Z-00-DX2.png")
    cohort = audit(pd.DataFrame({"path": paths, "label": "x", "patient": patients}))
    assert cohort.groups.tolist() == [0, 0]
