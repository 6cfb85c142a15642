"""A finished result is kept only while its slide is read as it was then."""

import re

import pytest

import wsikit
from tests import builders
from tests.pipeline.running import Heard
from tests.slides.making import edit_json
from wsikit.pipeline.folder.earlier import READING_KEY
from wsikit.slides.reader import Reader


def classify(folder, model, **options):
    heard = Heard()
    rows = wsikit.classify(
        folder / "in", model, folder / "out", workers=0, progress=heard, **options
    )
    return rows, " ".join(heard.notes)


def as_if_released_earlier(store):
    edit_json(
        store / "zarr.json",
        lambda root: root["attributes"]["wsikit"]["provenance"]["recorded"].pop(READING_KEY),
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path


def test_an_earlier_result_that_still_holds_is_checked_once_and_left_alone(folder, tiny_model):
    builders.write_svs(folder / "in/a.svs")
    [row], _ = classify(folder, tiny_model)
    as_if_released_earlier(row.result)
    before = (row.result / "zarr.json").read_bytes()
    _, said = classify(folder, tiny_model)
    assert "An earlier wsikit finished 1" in said
    assert (row.result / "zarr.json").read_bytes() == before
    assert "earlier" not in classify(folder, tiny_model)[1]


def without_the_right_half(chunk, col):
    return None if col > 1 else chunk


def with_less_red(chunk, col):
    return (chunk * (0.9, 1, 1)).astype("u1")


@pytest.mark.parametrize(
    ("misread", "change"), [(without_the_right_half, "tiles"), (with_less_red, "(tiles|colours)")]
)
def test_an_earlier_result_that_was_misread_is_run_again(
    folder, tiny_model, monkeypatch, misread, change
):
    slide = builders.write_svs(folder / "in/a.svs")
    read_chunk = Reader.read_chunk
    with monkeypatch.context() as patch:
        patch.setattr(
            Reader,
            "read_chunk",
            lambda reader, level, col, row: misread(read_chunk(reader, level, col, row), col),
        )
        [row], _ = classify(folder, tiny_model)
    as_if_released_earlier(row.result)
    [row], said = classify(folder, tiny_model)
    assert re.search(f"a.svs is run again, for a change in its {change}", said)
    assert row.open().values == pytest.approx(wsikit.predict(slide, tiny_model).values, abs=1e-4)


def test_a_result_at_a_writers_default_is_not_kept_once_mpp_is_given(folder, tiny_model):
    builders.write_ome_tiff(folder / "in/a.ome.tif", builders.tissue_on_glass(), mpp=1.0)
    classify(folder, tiny_model)
    [row], _ = classify(folder, tiny_model, mpp=0.5)
    assert "its resolution has changed" in row.error
    classify(folder, tiny_model, mpp=0.5, overwrite=True)
    [row], _ = classify(folder, tiny_model, mpp=0.5)
    assert row.header.source.mpp == (0.5, 0.5)
