import json

import numpy as np
import pytest
from PIL import Image

import wsikit
from tests import builders
from tests.slides.remote.test_runs import assert_nowhere
from tests.slides.test_icc import SWAPPED
from wsikit.errors import StorageError
from wsikit.training.output import kept_options
from wsikit.training.tissue_check.head import given_labs

SIGNED = "?sig=SECRET"


@pytest.fixture
def signed(web):
    """Gives the URL of a served file. Nothing is served without its signature."""
    web.fault = lambda handler: None if SIGNED in handler.path else 403
    return lambda name: f"{web.url}/{name}{SIGNED}"


def write_tiles(folder, name, seeds):
    rows = ["path,label,patient"]
    for seed in seeds:
        kind = ("tumor", "stroma")[seed % 2]
        builders.write_image(folder / f"{seed}.png", kind=kind, seed=seed, size=(128, 128))
        rows.append(f"{seed}.png,{kind},P{seed}")
    (folder / name).write_text("\n".join(rows))
    return folder / name


def test_a_model_is_trained_and_scored_on_signed_tables(web, signed, tmp_path, tiny_model, cli):
    write_tiles(web.folder, "tiles.csv", range(8))
    write_tiles(web.folder, "extra.csv", range(8, 10))
    write_tiles(web.folder, "test.csv", range(10, 14))
    out, scored = tmp_path / "out", tmp_path / "scored"
    call = "--model", tiny_model.folder, "--out", out, "--folds", 2, "--mpp", 0.5
    trained = cli("train", signed("tiles.csv"), "--extra", signed("extra.csv"), *call)
    assert trained.status == 0, trained.err
    assert len((out / "predictions.csv").read_text().splitlines()) == 1 + 8
    tested = cli("evaluate", signed("test.csv"), "--model", out, "--out", scored, "--mpp", 0.5)
    assert tested.status == 0, tested.err
    assert_nowhere(["SECRET"], [out, scored], trained.out, trained.err, tested.out, tested.err)


def test_a_lab_is_named_without_its_signature(web, signed):
    builders.write_image(web.folder / "a.png")
    assert [lab.name for lab in given_labs(signed("a.png"), is_own=False)] == [f"{web.url}/a.png"]


def test_an_outage_is_no_unreadable_file_to_skip(web, tmp_path):
    write_tiles(web.folder, "tiles.csv", range(4))
    web.fault = lambda handler: (
        503 if "3.png" in handler.path and handler.headers["Range"] != "bytes=0-0" else None
    )
    with pytest.raises(StorageError, match=r"3\.png"):
        wsikit.check(f"{web.url}/tiles.csv", skip_unreadable=True)


def test_a_login_page_is_no_damaged_chunk(web):
    store = builders.write_ome_zarr(web.folder / "a.zarr", builders.tissue_on_glass())
    slide = wsikit.open_slide(f"{web.url}/a.zarr")
    (store / "0/c/0/1/1").write_text("<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(StorageError, match="web page"):
        slide.read_box((256, 256, 256, 256), (256, 256))


def test_remote_outlines_choose_the_same_tiles(web, signed, tmp_path, tiny_model, cli):
    slide = builders.write_svs(web.folder / "a.svs")
    ring = [[300, 200], [700, 200], [700, 600], [300, 600], [300, 200]]
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    (web.folder / "a.geojson").write_text(json.dumps(outline))
    call = "--model", tiny_model.folder, "--out", tmp_path / "out", "--region", signed("a.geojson")
    done = cli("classify", signed("a.svs"), *call)
    assert done.status == 0, done.err
    local = wsikit.predict(slide, tiny_model, region=web.folder / "a.geojson")
    assert np.allclose(wsikit.open_result(tmp_path / "out/a.zarr").values, local.values, atol=1e-3)
    assert_nowhere(["SECRET"], [tmp_path / "out"], done.out, done.err)


def test_a_patient_table_leaves_no_signature_with_the_model(web, signed, tmp_path, tiny_model, cli):
    table = write_tiles(web.folder, "tiles.csv", range(4))
    out = tmp_path / "out"
    (web.folder / "patients.csv").write_text("patient,age\nP0,1\nP1,2\nP2,3\nP3,4\n")
    call = "--model", tiny_model.folder, "--out", out, "--unscored", "--mpp", 0.5
    done = cli("train", table, "--patients", signed("patients.csv"), *call)
    assert_nowhere(["SECRET"], [out], done.out, done.err)
    kept = kept_options(wsikit.load_model(out))
    assert kept.patients == f"{web.url}/patients.csv"


def test_training_with_icc_learns_the_true_colours(tmp_path, tiny_model):
    models = {}
    for name in ("true", "profiled"):
        (folder := tmp_path / name).mkdir()
        table = write_tiles(folder, "tiles.csv", range(4))
        for file in folder.glob("*.png") if name == "profiled" else ():
            stored = np.asarray(Image.open(file))[..., ::-1].copy()
            builders.write_image(file, stored, icc_profile=SWAPPED)
        options = {"icc": name == "profiled", "mpp": 0.5, "unscored": True, "precision": "fp32"}
        models[name] = wsikit.train(table, tiny_model, tmp_path / f"{name}-out", **options).model
    assert models["profiled"].preprocessing.icc
    true, profiled = (
        wsikit.predict(tmp_path / name / "0.png", model, mpp=0.5, precision="fp32").values
        for name, model in models.items()
    )
    assert np.allclose(true, profiled, atol=0.02)
