"""Gross blur is taken out of a result, and a slide that is mostly blurred gets no label."""

import numpy as np
import pytest
from scipy import ndimage

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.tiny_models import write_dense_model, write_tiny_model
from wsikit.results.maps.tissue_map import Gap
from wsikit.results.wording import headline

MPP = 1
PATCH = np.s_[300:900, 300:900]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), mpp=MPP, non_tissue_classes=["glass"])


@pytest.fixture(scope="module")
def sharp():
    return tissue_on_glass((1500, 1500), (100, 100, 1300, 1300))


def blurred(pixels, sigma_um):
    return ndimage.gaussian_filter(pixels, (sigma_um / MPP, sigma_um / MPP, 0))


@pytest.fixture(scope="module")
def partly_blurred(sharp, tmp_path_factory):
    pixels = sharp.copy()
    pixels[PATCH] = blurred(sharp[PATCH], 5)
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", pixels, mpp=MPP)


@pytest.mark.parametrize("options", [{}, {"tile_px": 200}, {"overlap_px": 64}], ids=str)
def test_a_blurred_region_is_taken_out_and_stored(partly_blurred, model, tmp_path, options):
    [row] = wsikit.classify(partly_blurred, model, tmp_path, stain="none", **options)
    header = row.header
    assert header.unexamined["blur"] == pytest.approx(0.36, rel=0.2)
    assert row.open().map.unexamined[Gap.BLUR] == header.unexamined["blur"]
    assert "blur" in header.flags
    assert "is out of focus" in " ".join(header.notes)
    assert row.label in header.classes


def test_the_clusters_of_features_leave_it_out_too(partly_blurred, model, tmp_path):
    wsikit.embed(partly_blurred, model, tmp_path / "features", target_mpp=MPP, stain="none")
    [row] = wsikit.cluster(tmp_path / "features", 2, tmp_path / "clusters")
    assert row.header.unexamined["blur"] == pytest.approx(0.36, rel=0.2)


def test_a_slide_that_is_only_soft_is_examined(sharp, model, tmp_path):
    slide = write_svs(tmp_path / "a.svs", blurred(sharp, 1.5), mpp=MPP)
    assert Gap.BLUR not in wsikit.predict(slide, model, stain="none").map.unexamined


@pytest.mark.parametrize("rule", ["largest-area", "vote", "area:tumor:1%"])
def test_a_slide_that_is_blurred_all_over_is_uncertain(sharp, model, tmp_path, rule):
    slide = write_svs(tmp_path / "a.svs", blurred(sharp, 5), mpp=MPP)
    header = wsikit.predict(slide, model, stain="none", rule=rule).header
    assert (header.status, header.label, header.confidence) == ("ok", "uncertain", None)
    assert header.unexamined["blur"] == pytest.approx(1.69, rel=0.1)
    assert headline(header).startswith("Mostly out of focus: uncertain")


def test_a_dense_model_leaves_it_out_too(partly_blurred, tmp_path):
    scores = wsikit.predict(partly_blurred, write_dense_model(tmp_path), stain="none")
    assert scores.map.unexamined[Gap.BLUR] == pytest.approx(0.36, rel=0.2)
