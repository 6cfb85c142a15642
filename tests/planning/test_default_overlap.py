"""A model may bring its own overlap, for a finer map."""

import pytest
from PIL import Image

import wsikit
from tests.training.cohorts import write_cohort
from wsikit.slides.synthetic import tissue_pixels


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlapping")
    table = write_cohort(folder / "data", per_patient=2, size_px=(64, 64))
    settings = {"mpp": 0.5, "stain": "none", "unscored": True, "map_overlap": 32}
    return wsikit.train(table, tiny_model, folder / "out", **settings).model


def image_of(side_px, folder):
    path = folder / "a.png"
    Image.fromarray(tissue_pixels((side_px, side_px))).save(path)
    return path


@pytest.mark.parametrize(
    ("options", "tiles_across"),
    [({}, 7), ({"overlap_px": 0}, 4), ({"overlap_px": 16}, 5), ({"tile_px": 32}, 8)],
)
def test_the_models_overlap_serves_unless_tiles_are_chosen(model, tmp_path, options, tiles_across):
    slide = wsikit.open_slide(image_of(256, tmp_path), mpp=0.5)
    assert len(wsikit.plan_tiles(slide, model, **options).grid) == tiles_across**2
    assert len(wsikit.predict(slide, model, **options).grid) == tiles_across**2


def test_a_result_records_the_overlap_and_resumes_only_with_it(cli, model, tmp_path):
    out = tmp_path / "out"
    command = "classify", image_of(256, tmp_path), "--model", model.folder, "--mpp", 0.5
    assert cli(*command, "--out", out).status == 0
    assert cli(*command, "--out", out, "--overlap", 32).status == 0
    with pytest.raises(wsikit.WsikitError, match="was 32, and is now 0"):
        wsikit.classify(tmp_path / "a.png", model, out, mpp=0.5, overlap_px=0)


def test_a_loose_tile_stays_one_tile(model, tmp_path):
    assert len(wsikit.predict(image_of(90, tmp_path), model, mpp=0.5).grid) == 1
