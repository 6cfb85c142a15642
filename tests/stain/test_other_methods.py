from importlib.util import find_spec

import numpy as np
import pytest

import wsikit
from tests.builders import write_svs, write_tiff
from tests.planning.making import plan_sample
from tests.stain.test_macenko import ONE_LAB, degrees_between, stained
from wsikit.cohorts.samples import Sample
from wsikit.planning.options import TileOptions
from wsikit.slides.synthetic import tissue_pixels
from wsikit.stain.reinhard import apply_reinhard, fit_reinhard
from wsikit.stain.vahadane import fit_vahadane


@pytest.mark.skipif(find_spec("tiatoolbox") is not None, reason="TIAToolbox is installed")
def test_without_the_extra_the_message_has_the_install_command(cli, tiny_model, tmp_path):
    slide = write_svs(tmp_path / "a.svs")
    call = cli(
        "classify",
        slide,
        "--model",
        tiny_model.folder,
        "--stain",
        "reinhard",
        "--out",
        tmp_path / "out",
    )
    assert (call.status, "pip install '.[tiatoolbox]'" in call.err) == (2, True)


@pytest.mark.tiatoolbox
def test_reinhard_on_tiles_is_tiatoolboxs_on_the_whole_image():
    stainnorm = pytest.importorskip("tiatoolbox.tools.stainnorm")
    pixels = np.vstack([tissue_pixels((128, 128), kind) for kind in ("tumor", "stroma")])
    theirs = stainnorm.ReinhardNormalizer()
    theirs.fit(pytest.importorskip("tiatoolbox.data").stain_norm_target())
    moments = fit_reinhard(pixels.reshape(-1, 3))
    ours = np.vstack([apply_reinhard(tile[None], moments)[0] for tile in np.split(pixels, 2)])
    np.testing.assert_allclose(ours, theirs.transform(pixels), atol=1)


def test_vahadane_recovers_known_stain_vectors():
    fit = fit_vahadane(stained(ONE_LAB, (1.5, 1.5)).reshape(-1, 3))
    assert degrees_between(fit.basis[:2], ONE_LAB).max() < 5


@pytest.mark.parametrize(
    "method", ["vahadane", pytest.param("reinhard", marks=pytest.mark.tiatoolbox)]
)
def test_a_pale_and_a_dark_slide_get_closer_answers(tiny_model, tmp_path, method):
    if method == "reinhard":
        pytest.importorskip("tiatoolbox")
    slides = [
        write_tiff(tmp_path / f"{strength}.tif", tissue_pixels((512, 512), strength=strength))
        for strength in (0.6, 1.4)
    ]

    def difference(stain):
        rows = wsikit.classify(slides, tiny_model, tmp_path / stain, stain=stain, workers=0)
        pale, dark = (row.open().probabilities for row in rows)
        return np.abs(pale - dark).mean()

    assert difference(method) < difference("none") / 2
    first, again = (
        plan_sample(Sample(slides[0], "a"), tiny_model, TileOptions(stain=method)).stain
        for _ in "12"
    )
    assert first.unfitted_because is None
    np.testing.assert_allclose(
        *[group.lab or group.fit.basis for group in (first, again)], atol=1e-5
    )
