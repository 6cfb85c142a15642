import json

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from scipy.special import logit, softmax

import wsikit
from tests.feature_files import bag, write_cohort, write_features
from tests.results.making import MEAN_POOLED, write_result
from wsikit.results.pictures.blending import blended_thumbnail


def train_and_classify(folder, table, features, bags, **settings):
    trained = wsikit.train(
        table, out=folder / "model", features=features, mode="mil", folds=2, **settings
    )
    files = [write_features(folder / "new", name, values) for name, values in bags.items()]
    rows = wsikit.classify(files, trained.model, folder / "results")
    return [row.open() for row in rows]


def orange_and_blue_pixels(result):
    red, _, blue = np.asarray(blended_thumbnail(result, 600), int).T
    return np.sum(red - blue > 30), np.sum(blue - red > 30)


def test_a_field_that_is_all_cancer_is_evidence_all_over(tmp_path):
    random = np.random.default_rng(1)
    bags = {"cancer": bag(random, diffuse=3), "clear": bag(random, diffuse=-1)}
    cohort = write_cohort(tmp_path, diffuse=2)
    cancer, clear = train_and_classify(tmp_path, *cohort, bags, slide_pooling="mean")
    assert (cancer.evidence.min() > 0, clear.evidence.max() < 0) == (True, True)
    assert (orange_and_blue_pixels(cancer)[1], orange_and_blue_pixels(clear)[0]) == (0, 0)
    assert orange_and_blue_pixels(cancer)[0] == pytest.approx(orange_and_blue_pixels(clear)[1], 0.2)
    normal, tumor = cancer.header.verdict.scores
    assert cancer.evidence.mean() == pytest.approx(np.log(tumor / normal), rel=1e-3)

    assert clear.kind.caption(clear).title == "evidence for tumor"
    assert clear.plot().axes[1].get_ylabel() == "evidence for tumor"
    page = (tmp_path / "results" / "report.html").read_text("utf-8")
    assert ("evidence for tumor in orange" in page, "Attention" in page) == (True, False)
    clear.export(tmp_path / "clear.csv")
    exported = pd.read_csv(tmp_path / "clear.csv")["evidence_tumor"]
    assert list(exported) == pytest.approx(clear.evidence, rel=1e-5)
    clear.export(tmp_path / "clear.ome.tif")
    assert 'Name="evidence_tumor"' in tifffile.tiffcomment(tmp_path / "clear.ome.tif")


def test_top_k_marks_a_focus_and_nothing_on_a_clear_slide(tmp_path):
    random = np.random.default_rng(1)
    bags = {"focus": bag(random, focus=4), "clear": bag(random)}
    cohort = write_cohort(tmp_path, patients=40)
    focus, clear = train_and_classify(tmp_path, *cohort, bags, slide_pooling="top-k")
    assert np.flatnonzero(focus.evidence > 0).tolist() == [0, 1, 2]
    assert clear.evidence.max() < 0
    assert focus.evidence[:3].mean() == pytest.approx(logit(focus.header.verdict.scores[1]), 1e-3)


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_the_tiles_evidence_averages_to_the_slides_score_or_risk(tmp_path, task):
    table, features = write_cohort(tmp_path, diffuse=2)
    frame = pd.read_csv(table)
    is_high = frame.pop("label") == "tumor"
    if task == "regression":
        frame["label"] = 50 + 10 * is_high + frame.index / 50
    else:
        frame["time"], frame["event"] = 40 - 30 * is_high + frame.index / 50, 1
    random = np.random.default_rng(1)
    bags = {"high": bag(random, diffuse=3), "low": bag(random, diffuse=-1)}
    high, low = train_and_classify(tmp_path, frame, features, bags, slide_pooling="mean", task=task)
    usual = 55.2 if task == "regression" else 0
    assert low.evidence.mean() < 0 < high.evidence.mean()
    assert high.evidence.mean() == pytest.approx(high.value - usual, abs=0.1)
    assert high.kind.caption(high).title.startswith("evidence for a higher")


def test_a_released_result_of_mean_pooling_is_not_shown_as_attention(tmp_path):
    result = write_result(tmp_path / "a.zarr", card=MEAN_POOLED, kind="attention")
    assert result.attention.sum() == pytest.approx(1)
    assert "looked" not in result.kind.caption(result).note
    assert result.plot().axes[1].get_ylabel() == "relative evidence"
    shown = result.kind.shown_map(result, "attention").values
    assert (np.nanmin(shown), np.nanmax(shown)) == (0, 1)


def test_a_run_redraws_the_pictures_of_released_results_and_keeps_their_values(tmp_path):
    bags = {"a": bag(np.random.default_rng(1))}
    [result] = train_and_classify(tmp_path, *write_cohort(tmp_path), bags, slide_pooling="mean")
    weights = softmax(result.values)
    store = result.path
    (store / "tiles" / "evidence").rename(store / "tiles" / "attention")
    zarr.open_array(store / "tiles" / "attention")[:] = weights
    root = json.loads((store / "zarr.json").read_bytes())
    header = root["attributes"]["wsikit"]
    header.update(kind="attention", format_version=2)
    header["provenance"]["recorded"] = {}
    (store / "zarr.json").write_text(json.dumps(root))
    picture = store.with_suffix(".png").read_bytes()

    [row] = wsikit.classify(result.header.source.path, tmp_path / "model", store.parent)
    np.testing.assert_array_equal(row.open().values, weights)
    assert store.with_suffix(".png").read_bytes() != picture
    assert "Maps show relative evidence" in (store.parent / "report.html").read_text("utf-8")
