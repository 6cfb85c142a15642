import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute, cpu_has_bf16
from wsikit.inference.engine import Engine, engine_for
from wsikit.models.preprocess import Preprocessor
from wsikit.slides.synthetic import KINDS, tissue_pixels

UNCHANGED = np.eye(3, dtype=np.float32)


@pytest.fixture(scope="module")
def windows():
    return np.stack([tissue_pixels((128, 128), kind, seed=n) for kind in KINDS for n in range(5)])


@pytest.fixture(scope="module")
def expected(tiny_model, windows):
    stains = torch.eye(3).repeat(len(windows), 1, 1)
    with torch.no_grad():
        images = Preprocessor(tiny_model.preprocessing)(torch.from_numpy(windows), stains)
        return tiny_model.network()(images).softmax(1).numpy()


@dataclass
class Altered:
    """A model whose network `alter` has changed."""

    model: object
    alter: object
    name = digest = "altered"

    @property
    def preprocessing(self):
        return self.model.preprocessing

    def network(self):
        network = self.model.network()
        self.alter(network)
        return network


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("batch_size", "threads"), [(1, 1), (7, 2), (64, 3)])
def test_probabilities_depend_on_neither_device_nor_batch(
    tiny_model, windows, expected, device, batch_size, threads
):
    engine = Engine(tiny_model, Compute(device, "fp32", batch_size, threads))
    np.testing.assert_allclose(engine.run(windows, UNCHANGED), expected, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_float32_probabilities(
    tiny_model, windows, expected, device, precision
):
    found = Engine(tiny_model, Compute(device, precision)).run(windows[::5], UNCHANGED)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-6)
    assert (found.argmax(1) == expected[::5].argmax(1)).all()


def test_a_cpu_gets_bf16_only_where_it_has_the_instructions():
    assert Compute("cpu").resolved().precision == ("bf16" if cpu_has_bf16() else "fp32")


def test_an_unknown_device_is_a_wrong_call():
    with pytest.raises(UsageError, match="Did you mean 'cuda'"):
        Compute("cudda")


def test_a_process_builds_a_model_once(tiny_model):
    assert engine_for(tiny_model, Compute()) is engine_for(tiny_model, Compute())


def test_an_engine_leaves_the_callers_threads_alone(tiny_model):
    before = torch.get_num_threads()
    Engine(tiny_model, Compute("cpu", threads=4))
    assert torch.get_num_threads() == before


def test_nan_is_an_error_and_never_an_answer(tiny_model, windows):
    broken = Altered(tiny_model, lambda network: network.head.bias.data.fill_(float("nan")))
    with pytest.raises(WsikitError, match="NaN"):
        Engine(broken, Compute()).run(windows, UNCHANGED)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
)
def test_running_out_of_memory_halves_the_batch(tiny_model, windows, expected, error):
    def refuse_large(_, inputs):
        if len(inputs[0]) > 5:
            raise error

    small = Altered(tiny_model, lambda net: net.encoder.register_forward_pre_hook(refuse_large))
    engine = Engine(small, Compute("cpu", "fp32", 16, threads=1))
    np.testing.assert_allclose(engine.run(windows, UNCHANGED), expected, atol=1e-4)
    assert engine.batch_size == 4


@pytest.mark.gpu
def test_a_full_gpu_halves_the_batch_and_goes_on(tiny_model, windows, expected):
    engine = Engine(tiny_model, Compute("cuda", "fp32", 4000))
    engine.run(windows, UNCHANGED)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 600 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        found = engine.run(np.tile(windows, (160, 1, 1, 1)), UNCHANGED)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.batch_size < 4000
    np.testing.assert_allclose(found, np.tile(expected, (160, 1)), atol=1e-4)


@pytest.mark.gpu
def test_batches_from_many_threads_never_mix_on_the_gpu(tiny_model, windows, expected):
    engine = Engine(tiny_model, Compute("cuda", "fp32", 32))
    orders = np.random.default_rng(0).integers(len(windows), size=(200, 100))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda order: engine.run(windows[order], UNCHANGED), orders))
    np.testing.assert_allclose(found, expected[orders], atol=1e-4)


OPENVINO_SCRIPT = """
import sys
import numpy as np
from wsikit import load_model
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine

model, folder = load_model(sys.argv[1]), sys.argv[2]
for run in ("first", "cached"):
    engine = Engine(model, Compute("cpu", "fp32", 7, backend="openvino"))
    assert engine.backend == "openvino"
    np.save(f"{folder}/{run}", engine.run(np.load(f"{folder}/in.npy"), np.eye(3, dtype="f")))
    sys.modules["openvino"].convert_model = None
assert sys.modules["openvino_telemetry"] is None
"""


def test_openvino_agrees_with_torch_caches_its_model_and_has_no_telemetry(
    tiny_model, windows, expected, tmp_path
):
    if not find_spec("openvino"):
        pytest.skip("needs the openvino extra")
    np.save(tmp_path / "in.npy", windows)
    subprocess.run([sys.executable, "-c", OPENVINO_SCRIPT, tiny_model.folder, tmp_path], check=True)
    for run in ("first", "cached"):
        np.testing.assert_allclose(np.load(tmp_path / f"{run}.npy"), expected, atol=1e-4)
