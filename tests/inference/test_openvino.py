import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import wsikit
from tests.pipeline.running import small_slide
from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.models.network import Network
from wsikit.slides.synthetic import KINDS, tissue_pixels

UNCHANGED = np.eye(3, dtype=np.float32)
DARKER = np.float32([[1.2, 0.1, 0], [0, 1.1, -0.1], [0.1, 0, 0.9]])
TORCH = Compute("cpu", backend="torch")
AUTO = Compute("cpu", backend="auto")
CLASSIFY = """
import sys
import wsikit

[row] = wsikit.classify(*sys.argv[1:], rule="vote")
assert row.header.provenance.recorded["backend"] == "openvino"
assert sys.modules["openvino_telemetry"] is None
print(sorted({"torch", "timm", "distributed"} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def windows():
    return np.stack([tissue_pixels((128, 128), kind, seed=n) for kind in KINDS for n in range(2)])


def with_encoder(model, encoder):
    return replace(model, network=lambda: Network(encoder, nn.Identity(), 1.0))


@pytest.mark.parametrize("side", [128, 100])
def test_it_agrees_with_torch_on_raw_and_restained_windows(tiny_model, windows, side):
    pixels = np.ascontiguousarray(windows[:, :side, :side])
    stains = np.stack([UNCHANGED, DARKER] * len(KINDS))
    with Engine(tiny_model, AUTO) as engine, Engine(tiny_model, TORCH) as exact:
        assert (engine.backend, engine.precision) == ("openvino", "fp32")
        np.testing.assert_allclose(engine.run(pixels, stains), exact.run(pixels, stains), atol=1e-4)


def test_the_bundled_fast_model_keeps_its_answers(windows):
    model = wsikit.load_model("colorectal_fast")
    pixels = np.ascontiguousarray(windows[:, ::2, ::2])
    with Engine(model, AUTO) as engine, torch.no_grad():
        found = engine.run(pixels, UNCHANGED)
        mean, std = map(torch.tensor, (model.preprocessing.mean, model.preprocessing.std))
        images = ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
        network = model.network()
        expected = network.answer(network.encoder(images))
    assert engine.backend == "openvino"
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch is asked for a GPU")
def test_a_compiled_model_classifies_without_torch_or_telemetry(tiny_model, tmp_path):
    Engine(tiny_model, AUTO).close()
    arguments = small_slide(tmp_path / "a.svs"), tiny_model.folder, tmp_path / "out"
    environment = os.environ | {"WSIKIT_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", CLASSIFY, *arguments]
    assert subprocess.check_output(command, env=environment, text=True) == "[]\n"


def test_another_network_under_the_same_card_is_not_taken_from_the_cache(tiny_model, windows):
    Engine(tiny_model, AUTO).close()
    for bias in ([9.0, 0.0], [0.0, 9.0]):
        layer = nn.Linear(3, 2)
        layer.bias.data = torch.tensor(bias)
        encoder = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer)
        with Engine(with_encoder(tiny_model, encoder), AUTO) as engine:
            assert engine.backend == "openvino"
            assert engine.run(windows[:1], UNCHANGED).argmax() == np.argmax(bias)


class Branching(nn.Module):
    def forward(self, images):
        colours = images.mean((2, 3))
        return colours if colours.mean() > 0 else 3 * colours


def test_a_network_that_converts_wrongly_is_left_to_torch(tiny_model):
    model = with_encoder(tiny_model, Branching())
    with Engine(model, AUTO) as engine:
        assert engine.backend == "torch"
    with pytest.raises(WsikitError, match="differs from torch's"):
        Engine(model, Compute("cpu", backend="openvino"))
