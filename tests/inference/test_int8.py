from dataclasses import replace

import numpy as np
import pytest
import torch

import wsikit
from tests.pipeline.running import small_slide
from tests.tiny_models import write_tiny_model
from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.inference.quantising import quantised, sample_images
from wsikit.models.model import headless
from wsikit.slides.synthetic import KINDS, tissue_pixels

UNCHANGED = np.eye(3, dtype=np.float32)
FP32 = Compute("cpu", "fp32", backend="torch")


def int8(**options):
    return Compute("cpu", "int8", backend="auto", **options)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def windows():
    """Each is one kind of tissue above another, so that some calls are close."""
    stroma, tumor = (tissue_pixels((128, 128), kind, seed=9) for kind in KINDS[2:4])
    return np.stack([np.vstack([stroma[:rows], tumor[rows:]]) for rows in range(0, 128, 2)])


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_a_quantised_encoder_is_close_and_leaves_the_original_alone(architecture, tmp_path):
    model = write_tiny_model(tmp_path, architecture=architecture)
    encoder = model.network().encoder
    images = sample_images(model.preprocessing).flip(2)
    with torch.no_grad():
        before = encoder(images)
        rough = quantised(encoder, model.preprocessing)(images)
        assert torch.equal(encoder(images), before)
    assert 1e-4 < (rough - before).norm() / before.norm() < 0.05


def test_int8_is_near_fp32_and_batches_never_show(tiny_model, windows):
    exact = Engine(tiny_model, FP32).run(windows, UNCHANGED)
    engine = Engine(tiny_model, int8(batch_size=7))
    found = engine.run(windows, UNCHANGED)
    assert (engine.backend, engine.precision) == ("openvino", "int8")
    assert 1e-4 < np.abs(found - exact).max() < 0.1
    from_cache = Engine(tiny_model, int8(batch_size=16))
    np.testing.assert_array_equal(from_cache.run(windows[::-3], UNCHANGED), found[::-3])


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_a_window_is_rounded_alike_whatever_shares_its_batch(architecture, windows, tmp_path):
    model = write_tiny_model(tmp_path, architecture=architecture)
    stains = np.stack([UNCHANGED] + [3 * UNCHANGED] * 7)
    with Engine(model, int8(threads=1)) as one, Engine(model, int8(threads=2)) as other:
        alone = one.run(windows[:1], UNCHANGED)
        np.testing.assert_allclose(other.run(windows[:8], stains)[:1], alone, atol=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_openvino_tells_the_precision_that_the_processor_gave_it(tiny_model, windows, precision):
    engine = Engine(tiny_model, Compute("cpu", precision, backend="openvino"))
    error = np.abs(
        engine.run(windows, UNCHANGED) - Engine(tiny_model, FP32).run(windows, UNCHANGED)
    )
    assert engine.precision in (precision, "fp32")
    assert (engine.precision == "fp32") == (error.max() < 1e-4)


def test_features_are_never_int8(tiny_model):
    featurizer = headless(tiny_model.card.backbone, tiny_model.preprocessing)
    with pytest.raises(UsageError, match="Leave it out"):
        Engine(featurizer, int8())


@pytest.mark.parametrize(
    "damage", [lambda blob: blob[:1000], lambda blob: blob[:-9000] + bytes(9000)]
)
def test_a_damaged_compiled_model_is_made_again(tiny_model, windows, cache, damage):
    before = Engine(tiny_model, int8()).run(windows, UNCHANGED)
    blob = max(cache.glob("openvino/*.blob"), key=lambda blob: blob.stat().st_size)
    blob.write_bytes(damaged := damage(blob.read_bytes()))
    np.testing.assert_allclose(
        Engine(tiny_model, int8()).run(windows, UNCHANGED), before, atol=1e-4
    )
    assert blob.read_bytes() != damaged


def test_a_damaged_backbone_leaves_no_compiled_model_for_a_sound_one(
    tiny_model, windows, cache, tmp_path
):
    other = write_tiny_model(tmp_path / "other", seed=1)
    Engine(replace(other, digest=tiny_model.digest), int8())
    exact, found = (
        Engine(tiny_model, compute).run(windows, UNCHANGED) for compute in (FP32, int8())
    )
    np.testing.assert_allclose(found, exact, atol=0.1)


def test_a_cache_that_cannot_be_written_is_told_and_stops_nothing(tiny_model, cache, caplog):
    cache.touch()
    assert Engine(tiny_model, Compute("cpu", backend="auto")).backend == "openvino"
    assert "WSIKIT_CACHE" in caplog.text


def test_int8_never_comes_unasked(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_BACKEND", "openvino")
    slide = small_slide(tmp_path / "a.svs")
    [row] = wsikit.classify(slide, tiny_model, tmp_path / "out", device="cpu", rule="vote")
    assert row.header.provenance.recorded["precision"] == "fp32"
