import json

import pandas as pd
import pytest

import wsikit
from tests.training.cohorts import write_cohort
from wsikit.errors import UsageError, WsikitError

QUICK = {"mpp": 0.5, "stain": "none", "device": "cpu", "precision": "fp32"}


def test_a_dataframe_and_a_model_give_typed_metrics_and_a_dataframe(table, tiny_model, tmp_path):
    frame = pd.read_csv(table).rename(columns={"label": "grade"})
    frame["path"] = [table.parent / path for path in frame["path"]]
    keywords = {"label_column": "grade", "map": {"stroma": "=benign"}, "folds": 2, **QUICK}
    trained = wsikit.train(frame, tiny_model, tmp_path, **keywords)
    answers = trained.predictions.to_frame()
    assert set(answers["label"]) == {"=benign", "tumor"}
    assert (answers["label"] == answers["predicted"]).mean() == trained.metrics.accuracy
    assert dict(trained.metrics) == json.loads((tmp_path / "metrics.json").read_bytes())
    assert sum(fold.samples for fold in trained.metrics.folds) == 48
    assert "by_patient" not in trained.metrics
    again = wsikit.train(frame, tiny_model, tmp_path, **keywords)
    assert again.predictions.to_frame().equals(answers)
    (tmp_path / "predictions.csv").write_text("a;b\n1;2")
    with pytest.raises(WsikitError, match=r"has been changed.*overwrite=True"):
        wsikit.train(frame, tiny_model, tmp_path, **keywords)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"overlap": 8}, "overlap_px"),
        ({"label_col": "x"}, "label_column"),
        ({"tile_pix": 64}, "tile_px"),
        ({"workers": "2"}, "workers= takes"),
        ({"device": "gpu"}, "device="),
        ({"workers": 0, "scheduler": "tcp://127.0.0.1:8786"}, "Give one"),
        ({"unscored": True, "folds": 2}, "unscored=True holds nothing out"),
    ],
)
def test_a_wrong_keyword_is_named(table, tiny_model, tmp_path, keywords, words):
    with pytest.raises(UsageError, match=words):
        wsikit.train(table, tiny_model, tmp_path, **keywords)


@pytest.mark.parametrize("mode", ["probe", "finetune", "mil"])
def test_one_patient_trains_only_unscored_and_the_card_says_so(cli, tiny_model, tmp_path, mode):
    table = write_cohort(tmp_path / "data", patients=1, per_patient=3)
    out = tmp_path / "out"
    options = f"--mode {mode} --mpp 0.5 --tile-size 64 --stain none --epochs 1 --workers 0".split()
    command = "train", table, "--model", tiny_model.folder, "--out", out, *options
    assert "--unscored" in cli(*command).err
    call = cli(*command, "--unscored")
    assert (call.status, "not validated" in call.out) == (0, True), call.err
    figures = wsikit.load_model(out).card.figures
    assert (figures["validated"], "accuracy" in figures) == (False, False)
    assert not (out / "metrics.json").exists()
    assert "already holds" in cli(*command, "--unscored").err
    if mode == "probe":
        assert wsikit.evaluate(table, out, tmp_path / "report", **QUICK).metrics.held_out is False
