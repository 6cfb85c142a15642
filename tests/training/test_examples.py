import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import wsikit
from tests.training.cohorts import probabilities, read_rows, rewrite
from wsikit.errors import WsikitError
from wsikit.interface.progress import SILENT
from wsikit.pipeline import feature_cache
from wsikit.pipeline.embed import embed
from wsikit.pipeline.run_options import RunOptions
from wsikit.slides.synthetic import array_painter, write_slide
from wsikit.training.mil.embeddings import slide_features

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, out, model):
    runpy.run_path(EXAMPLES / name)["main"](out, str(model.folder))
    (store,) = (out / "results").glob("*.zarr")
    return json.loads((out / "model" / "metrics.json").read_text("utf-8")), wsikit.open_result(
        store
    )


def test_outlines_lead_to_a_heatmap_of_the_new_slides_tumour(tiny_model, tmp_path):
    metrics, result = run_example("outlines_to_heatmap.py", tmp_path, tiny_model)
    assert (metrics["samples"], metrics["units"]) == (96, 4)
    assert metrics["per_class"]["tumor"]["samples"] == 24
    found = result.grid.cells[result.probabilities[:, result.classes.index("tumor")] > 0.5]
    assert found.tolist() == [[row, column] for row in (1, 2) for column in (1, 2, 3)]


@pytest.fixture(scope="module")
def from_labels(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("mil")
    return out, *run_example("slide_labels_to_report.py", out, tiny_model)


def test_slide_labels_lead_to_a_label_with_evidence_on_the_focus(from_labels):
    _, metrics, result = from_labels
    assert metrics["auroc"] > 0.9
    assert "the model adds" in metrics["about"]["Mean-pooling baseline"]
    assert (result.label, result.channels) == ("tumor", ["evidence"])
    assert result.grid.cells[result.evidence.argmax()].tolist() == [1, 2]


def test_classify_gives_a_slide_the_probability_that_training_reported(from_labels, tiny_model):
    out = from_labels[0]
    split = rewrite(
        out / "slides.csv",
        "split.csv",
        lambda row: row | {"split": "test" if int(row["patient"]) < 2 else "train"},
    )
    sizes = {"tile_px": 128, "input_px": 128}
    stores = [row.result for row in embed(split, str(tiny_model.folder), out / "features", **sizes)]
    written = [store.stat().st_mtime_ns for store in stores]
    settings = {"mode": "mil", "tile_size": 128, "input_size": 128, "epochs": 2}
    model = wsikit.train(
        split, tiny_model.folder, out / "split", features=out / "features", workers=0, **settings
    ).model
    assert [store.stat().st_mtime_ns for store in stores] == written

    slides = [out / row["path"] for row in read_rows(out / "split" / "predictions.csv")]
    rows = wsikit.classify(slides, model, out / "again", workers=0)
    scores = [row.header.verdict.scores[1] for row in rows]
    assert scores == pytest.approx(probabilities(out / "split"), abs=1e-3)


@pytest.mark.parametrize("mode", ["probe", "mil"])
def test_a_labelled_slide_with_no_tissue_is_named_and_not_dropped(
    from_labels, tiny_model, tmp_path, mode
):
    out = from_labels[0]
    write_slide(out / "blank.svs", (384, 384), array_painter(np.full((8, 8, 3), 244, np.uint8)))
    table = out / "blank.csv"
    table.write_text("path,label\n0.svs,a\n1.svs,b\n2.svs,a\nblank.svs,b")
    with pytest.raises(WsikitError, match=r"blank\.svs"):
        wsikit.train(table, tiny_model.folder, tmp_path, mode=mode, workers=0)


def test_a_slide_that_changed_is_embedded_again_in_the_cache(from_labels, job_for, tmp_path):
    for number in range(4):
        shutil.copy(from_labels[0] / f"{number}.svs", tmp_path)
    (tmp_path / "slides.csv").write_text("path,label\n0.svs,a\n1.svs,b\n2.svs,a\n3.svs,b")

    def features():
        job = job_for(tmp_path / "slides.csv", mode="mil", tile_size=128)
        with slide_features(job, RunOptions(workers=0), SILENT) as slides:
            return np.concatenate([block for slide in slides for block in slide.blocks()])

    before = features()
    shutil.copy(from_labels[0] / "5.svs", tmp_path / "3.svs")
    after = features()
    assert np.array_equal(before[:27], after[:27])
    assert not np.allclose(before[27:], after[27:])


@pytest.mark.parametrize(
    "damaged",
    ["wsikit-run.json", "0.zarr/zarr.json", "0.zarr/*/features/zarr.json", "0.zarr/*/features/c.*"],
)
def test_a_damaged_file_in_the_cache_is_made_again(
    from_labels, job_for, tmp_path, monkeypatch, damaged
):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path))
    table = from_labels[0] / "two.csv"
    table.write_text("path,label\n0.svs,a\n1.svs,b")
    job = job_for(table, mode="mil", tile_size=128, unscored=True)

    def features():
        with slide_features(job, RunOptions(workers=0), SILENT) as slides:
            return np.concatenate([block for slide in slides for block in slide.blocks()])

    before = features()
    [file] = tmp_path.glob(f"embeddings/*/{damaged}")
    file.write_bytes(file.read_bytes()[:-20])
    np.testing.assert_allclose(features(), before, atol=1e-5)


def test_the_cache_drops_the_slides_that_were_used_longest_ago(
    from_labels, job_for, tmp_path, monkeypatch
):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(feature_cache, "KEPT_BYTES", 1)
    for names in ("01", "12", "01"):
        table = from_labels[0] / "some.csv"
        table.write_text("path,label\n{}.svs,a\n{}.svs,b".format(*names))
        job = job_for(table, mode="mil", tile_size=128, unscored=True)
        with slide_features(job, RunOptions(workers=0), SILENT) as slides:
            assert [slide.tiles for slide in slides] == [9, 9]
        assert sorted(store.stem for store in tmp_path.glob("embeddings/*/*.zarr")) == list(names)
