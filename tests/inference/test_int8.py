from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import wsikit
from tests.builders import write_svs
from tests.pipeline.running import small_slide
from tests.tiny_models import write_tiny_model
from wsikit.cohorts.inputs import collect_inputs
from wsikit.errors import UsageError
from wsikit.inference import backends, openvino_encoder
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine, close_calls
from wsikit.inference.quantising import quantised, sample_images
from wsikit.models.loading import Featurizer
from wsikit.pipeline.aggregate import aggregate
from wsikit.pipeline.cutting import Cutting
from wsikit.pipeline.planning import plan_samples
from wsikit.pipeline.predicting import predict_plans
from wsikit.slides.synthetic import KINDS, tissue_pixels

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")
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
    encoder, images = model.network().encoder, sample_images(model.preprocessing, seed=1)
    with torch.no_grad():
        before = encoder(images)
        rough = quantised(encoder, sample_images(model.preprocessing))(images)
        assert torch.equal(encoder(images), before)
    assert 1e-4 < (rough - before).norm() / before.norm() < 0.05


@needs_openvino
def test_close_calls_are_run_again_exactly_and_batches_never_show(tiny_model, windows):
    exact = Engine(tiny_model, FP32).run(windows, UNCHANGED)
    engine = Engine(tiny_model, int8(batch_size=7))
    found = engine.run(windows, UNCHANGED)
    assert (engine.backend, engine.precision) == ("openvino", "int8")
    assert (found.argmax(1) == exact.argmax(1)).all()
    errors, ranked = np.abs(found - exact).max(1), np.sort(exact)
    assert errors[ranked[:, -1] - ranked[:, -2] < 0.1].max() < 1e-4 < errors.max() < 0.1
    from_cache = Engine(tiny_model, int8(batch_size=16))
    np.testing.assert_allclose(from_cache.run(windows, UNCHANGED), found, atol=1e-4)


@needs_openvino
def test_a_model_that_was_never_measured_in_int8_does_not_get_it_unasked(tiny_model):
    assert Engine(tiny_model, Compute("cpu", backend="auto", top_class_only=True)).rough is None


def test_features_are_never_int8(tiny_model):
    featurizer = Featurizer(tiny_model.card.backbone, tiny_model.preprocessing)
    with pytest.raises(UsageError, match="Leave it out"):
        Engine(featurizer, int8())


@needs_openvino
@pytest.mark.hub
def test_the_bundled_resnet_keeps_its_top_classes_on_another_labs_tiles(real_data):
    model = wsikit.load_model("resnet18")
    samples = collect_inputs([real_data / "colorectal-second-lab/labels.csv"])[::2]
    plans = plan_samples(samples, model, Cutting(mpp=0.5))
    exact, rough = (np.vstack(list(predict_plans(plans, model, it))) for it in (FP32, int8()))
    assert np.mean(exact.argmax(1) == rough.argmax(1)) >= 0.99


@needs_openvino
@pytest.mark.parametrize("damage", [lambda it: it[:1000], lambda it: it[:-9000] + bytes(9000)])
def test_a_damaged_compiled_model_is_made_again(tiny_model, windows, cache, damage):
    before = Engine(tiny_model, int8()).run(windows, UNCHANGED)
    [blob] = cache.glob("openvino/*.blob")
    blob.write_bytes(damaged := damage(blob.read_bytes()))
    np.testing.assert_allclose(
        Engine(tiny_model, int8()).run(windows, UNCHANGED), before, atol=1e-4
    )
    assert blob.read_bytes() != damaged


@needs_openvino
def test_a_damaged_backbone_leaves_no_compiled_model_for_a_sound_one(
    tiny_model, windows, cache, tmp_path
):
    other = write_tiny_model(tmp_path / "other", seed=1)
    Engine(replace(other, digest=tiny_model.digest), int8())
    exact, found = (Engine(tiny_model, it).run(windows, UNCHANGED) for it in (FP32, int8()))
    np.testing.assert_allclose(found, exact, atol=0.1)


@needs_openvino
def test_a_cache_that_cannot_be_written_is_told_and_stops_nothing(tiny_model, cache, caplog):
    cache.touch()
    assert Engine(tiny_model, Compute("cpu", backend="auto")).backend == "torch"
    assert "WSIKIT_CACHE" in caplog.text


@needs_openvino
def test_a_tile_whose_windows_average_to_a_close_call_is_run_again_exactly(tiny_model, tmp_path):
    pixels = np.hstack([tissue_pixels((128, 512), kind) for kind in KINDS[2:4]] * 2)
    samples = collect_inputs([write_svs(tmp_path / "a.svs", pixels)])
    plans = plan_samples(samples, tiny_model, Cutting(tile_px=256, stain="none"))
    [exact], [found] = (predict_plans(plans, tiny_model, it) for it in (FP32, int8()))
    assert close_calls(exact).all()
    np.testing.assert_allclose(found, exact, atol=1e-5)


@needs_openvino
def test_int8_comes_unasked_only_where_the_label_rests_on_top_classes(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("WSIKIT_BACKEND", "openvino")
    monkeypatch.setattr(backends, "_agrees_in_int8", lambda _: True)
    monkeypatch.setattr(openvino_encoder, "_INT8_LEAD", 0)
    slide = small_slide(tmp_path / "a.svs")

    def precision(model, out, **options):
        [row] = wsikit.classify(slide, model, tmp_path / out, device="cpu", **options)
        return row.header.provenance.recorded["precision"]

    both = tiny_model, write_tiny_model(tmp_path / "other", seed=2, name="other")
    assert precision(tiny_model, "vote", rule="vote") == "int8"
    assert "int8" not in precision(tiny_model, "max", rule="max:tumor:0.9")
    assert "int8" not in precision(both, "both", rule="vote", ensemble=True)

    told = Mock()
    aggregate(tmp_path / "vote", "largest-area", told)
    told.note.assert_not_called()
    aggregate(tmp_path / "vote", "mean", told)
    assert "1 result are rounded to int8" in told.note.call_args.args[0]
