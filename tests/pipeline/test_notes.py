"""What was left out or overruled is said wherever a result is."""

import wsikit
from tests import builders
from tests.pipeline.running import Heard

NOTE = "The given 0.25 µm/px is not used, because the file states 0.5 µm/px."


def test_a_note_reaches_every_output_of_classify(cli, tmp_path, tiny_model):
    slide = builders.write_svs(tmp_path / "a.svs")
    out = tmp_path / "out"
    command = "classify", slide, "--model", tiny_model.folder, "--out", out, "--mpp", 0.25
    assert f"Note: {NOTE}" in cli(*command).out
    summary = wsikit.read_summary(out)
    assert NOTE in summary["notes"][0]
    assert NOTE in (out / "report.html").read_text("utf-8")
    assert NOTE in wsikit.info(out / "a.zarr")[out / "a.zarr"]["Notes"]
    assert NOTE in wsikit.info(slide, mpp=0.25)[slide]["Notes"]
    assert "--mpp is not used for 1" in cli(*command).err


def test_predict_and_tile_say_it(cli, tmp_path, tiny_model):
    slide = builders.write_svs(tmp_path / "a.svs")
    heard = Heard()
    scores = wsikit.predict(slide, tiny_model, mpp=0.25, progress=heard)
    assert NOTE in scores.header.notes[0]
    assert NOTE in " ".join(heard.notes)
    assert NOTE in cli("tile", slide, "--out", tmp_path / "tiles", "--mpp", 0.25).out


def test_train_and_evaluate_say_it(cli, tmp_path, tiny_model):
    for kind in "tumor", "stroma":
        (tmp_path / "data" / kind).mkdir(parents=True)
        for seed in range(4):
            pixels = builders.tissue_on_glass((128, 128), (0, 0, 128, 128), kind, seed)
            builders.write_tiff(tmp_path / "data" / kind / f"{seed}.tif", pixels)
    common = tmp_path / "data", "--mpp", 0.25
    evaluated = cli("evaluate", *common, "--model", tiny_model.folder, "--out", tmp_path / "scored")
    options = "--model", tiny_model.folder, "--input-size", 32, "--folds", 2
    trained = cli("train", *common, *options, "--out", tmp_path / "trained")
    for call, out in (evaluated, "scored"), (trained, "trained"):
        assert "left out or overruled in 8 files" in call.err
        assert NOTE in (tmp_path / out / "report.html").read_text("utf-8")
