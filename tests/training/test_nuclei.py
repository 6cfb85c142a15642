import json

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image

import wsikit
from tests.drawn_nuclei import draw_nuclei
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.progress import SILENT
from wsikit.training.nuclei import learner
from wsikit.training.nuclei.fields import read_fields
from wsikit.training.nuclei.layers import UNKNOWN

SIZE = 160, 128
PATIENTS = 3
QUICK = {"mode": "nuclei", "mpp": 0.5, "device": "cpu", "epochs": 1, "batch_size": 2}


@pytest.fixture(autouse=True)
def _short_epochs(monkeypatch):
    monkeypatch.setattr(learner, "STEPS_PER_EPOCH", 3)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outlined")
    for patient in range(PATIENTS):
        drawn = draw_nuclei(SIZE, pitch=24 + 3 * patient)
        Image.fromarray(drawn.pixels).save(folder / f"{patient}.png")
        Image.fromarray(drawn.labels.astype(np.uint16) * 300).save(folder / f"{patient}.labels.png")
    return pd.DataFrame(
        {"path": str(folder / f"{patient}.png"), "patient": f"P{patient}"}
        | {"annotation": str(folder / f"{patient}.labels.png")}
        for patient in range(PATIENTS)
    )


def fields_of(rows, annotation, mpp=0.5, may_guess_scale=False):
    with wsikit.open_slide(rows["path"][0], mpp=mpp) as slide:
        sample = Sample(slide.path, "field", annotation=annotation)
        return read_fields(slide, sample, may_guess_scale)


def feature(shape, kind, name=None, **others):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {
        "type": "Feature",
        "geometry": shape.__geo_interface__,
        "properties": properties,
    } | others


def test_the_command_tunes_the_bundled_model_and_scores_held_out_patients(rows, tmp_path, cli):
    rows.to_csv(tmp_path / "fields.csv", index=False)
    out = tmp_path / "mine"
    flags = ["--mode", "nuclei", "--mpp", "0.5", "--epochs", "1", "--batch-size", "2"]
    cli("train", tmp_path / "fields.csv", "--out", out, *flags, "--device", "cpu")

    trained = wsikit.train(tmp_path / "fields.csv", out=out, **QUICK)
    table = pd.read_csv(out / "predictions.csv")
    assert sorted(table["fold"]) == [1, 2, 3]
    assert table["outlined"].sum() == trained.metrics["outlined"] == 56
    pooled = 2 * table["by_centre"].sum() / (table["outlined"] + table["found"]).sum()
    assert trained.metrics["f1_centre"] == pytest.approx(pooled)
    assert min(pooled, trained.metrics.baselines["start"]["f1_overlap"]) > 0.9
    assert "before training" in repr(trained)
    assert "before training" in (out / "report.html").read_text("utf-8")
    wsikit.export(out, tmp_path / "sent", "web")
    sent = (tmp_path / "sent/index.html").read_text("utf-8")
    assert ("before training" in sent, ".png" in sent) == (True, False)
    assert "No row for" not in str(trained.metrics.findings)
    assert trained.model.card.finds_nuclei
    assert trained.model.digest != wsikit.load_model("nuclei_unet").digest
    with pytest.raises(WsikitError, match="was trained on 3 files that this run would test on"):
        wsikit.train(rows, out, tmp_path / "again", **QUICK)


def test_a_killed_run_ends_with_the_weights_of_one_that_was_not(rows, tmp_path):
    class Killer(type(SILENT)):
        def advance(self, task, done, total):
            if (task, done) == ("Model", 3):
                raise KeyboardInterrupt

    settings = QUICK | {"epochs": 4, "unscored": True, "unlabelled": rows["path"][2]}
    whole = wsikit.train(rows[:2], "none", tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        wsikit.train(rows[:2], "none", tmp_path / "killed", progress=Killer(), **settings)
    assert list((tmp_path / "killed").rglob("round-0.pt"))
    resumed = wsikit.train(rows[:2], "none", tmp_path / "killed", **settings)
    torch.testing.assert_close(
        resumed.model.network().state_dict(), whole.model.network().state_dict()
    )
    assert not resumed.model.card.figures.validated


def test_qupath_gives_its_nuclei_inside_a_box_and_less_what_is_ignored(rows, tmp_path):
    nucleus = shapely.box(60, 40, 70, 52).__geo_interface__
    features = [
        feature(shapely.box(20, 10, 140, 110), "annotation"),
        feature(shapely.box(30, 20, 40, 30), "detection", "Tumor"),
        feature(shapely.box(55, 35, 80, 60), "cell", nucleusGeometry=nucleus),
        feature(shapely.box(100, 80, 140, 110), "annotation", "Ignore*"),
        feature(shapely.box(0, 0, 8, 8), "detection"),
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    [field] = fields_of(rows, tmp_path / "a.geojson")
    expected = np.zeros((100, 120), np.int32)
    expected[10:20, 10:20], expected[30:42, 40:50], expected[70:, 80:] = 1, 2, UNKNOWN
    assert np.array_equal(field.labels, expected)
    assert np.array_equal(field.pixels, np.array(Image.open(rows["path"][0]))[10:110, 20:140])


def test_a_label_image_is_read_at_the_networks_scale_or_at_that_of_its_nuclei(rows, tmp_path):
    labels = np.zeros(SIZE[::-1], np.uint8)
    labels[20:70, 20:70], labels[20:70, 70:120] = 5, 9
    Image.fromarray(labels).save(tmp_path / "a.tif")
    [known] = fields_of(rows, tmp_path / "a.tif", mpp=0.25)
    assert np.array_equal(known.labels, np.searchsorted([0, 5, 9], labels[::2, ::2]))
    [guessed] = fields_of(rows, tmp_path / "a.tif", mpp=None, may_guess_scale=True)
    assert (guessed.labels == 1).sum() == pytest.approx(np.pi * 7**2, rel=0.15)


def test_what_marks_no_nuclei_is_refused(rows, tmp_path):
    tumour = np.zeros(SIZE[::-1], np.uint8)
    tumour[:, :80] = 255
    Image.fromarray(tumour).save(tmp_path / "tumour.png")
    with pytest.raises(WsikitError, match=r"covers 2,560\.0 µm², which no nucleus does"):
        fields_of(rows, tmp_path / "tumour.png")
    (tmp_path / "a.geojson").write_text(json.dumps([feature(shapely.box(0, 0, 99, 99), "x")]))
    with pytest.raises(WsikitError, match="no outline as small as a nucleus"):
        fields_of(rows, tmp_path / "a.geojson")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mpp": None}, "states no resolution"),
        ({"stain": "macenko"}, "takes no stain"),
        ({"model": "colorectal_fast"}, "does not find nuclei"),
        ({"mode": "probe", "unlabelled": "."}, "goes with mode"),
    ],
)
def test_settings_that_do_not_suit_are_refused_before_any_work(rows, tmp_path, changes, message):
    with pytest.raises((UsageError, WsikitError), match=message):
        wsikit.train(rows, out=tmp_path / "out", **QUICK | changes)
    assert not (tmp_path / "out").exists()
