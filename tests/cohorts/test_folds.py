import numpy as np
import pandas as pd
import pytest

import wsikit
from tests.cohorts.making import finding
from tests.feature_files import bag, write_features
from wsikit.errors import WsikitError

FOLDS = [10, 10, 2, 2, 0, 0] * 4


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    rng = np.random.default_rng(0)
    paths = [write_features(folder, f"s{number}", bag(rng)) for number in range(len(FOLDS))]
    patients = [f"P{number}" for number in range(len(FOLDS))]
    return pd.DataFrame({"path": paths, "label": ["x", "y"] * 12, "patient": patients})


def train(data, out, **keywords):
    return wsikit.train(data, out=out, mode="mil", slide_pooling="mean", device="cpu", **keywords)


def test_training_tests_each_patient_in_the_fold_of_the_table(frame, tmp_path):
    patients = frame[["patient"]].assign(Part=FOLDS)
    train(frame, tmp_path / "out", patients=patients, fold_column="part")
    tested = pd.read_csv(tmp_path / "out" / "predictions.csv").set_index("patient")["fold"]
    assert tested[frame["patient"]].tolist() == [3, 3, 2, 2, 1, 1] * 4


@pytest.mark.parametrize("heading", ["fold", "Fold ID", "kfold", "cv_fold"])
def test_a_column_of_folds_is_named_until_it_is_used(frame, heading):
    table = frame.assign(**{heading: FOLDS})
    assert finding(wsikit.check(table).findings, f"fold_column='{heading}'").level == "warning"
    assert "fold_column" not in repr(wsikit.check(table, fold_column=heading))


def test_folds_that_split_a_patient_are_refused(frame):
    table = frame.assign(fold=FOLDS)
    table.loc[2, "patient"] = "P0"
    found = finding(wsikit.check(table, fold_column="fold").findings, "folds leak")
    assert (found.level, found.items[0].endswith("(2) are of one patient")) == ("error", True)


@pytest.mark.parametrize("cell", ["", "NA", -1, "test"])
def test_a_row_in_no_fold_is_refused(frame, cell):
    audit = wsikit.check(frame.assign(fold=[cell, *FOLDS[1:]]), fold_column="fold")
    assert finding(audit.findings, "names no fold in 1 row").level == "error"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [({"folds": 5}, "3 folds of its own"), ({"test_share": 0.2}, "goes with neither")],
)
def test_given_folds_are_never_overruled(frame, tmp_path, keywords, words):
    with pytest.raises(WsikitError, match=words):
        train(frame.assign(fold=FOLDS), tmp_path / "out", fold_column="fold", **keywords)
