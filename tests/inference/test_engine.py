import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

import wsikit
from wsikit.errors import UsageError, WsikitError
from wsikit.inference import compute
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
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
    def card(self):
        return self.model.card

    @property
    def preprocessing(self):
        return self.model.preprocessing

    def refuse_dense(self, reason):
        self.model.refuse_dense(reason)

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


def test_a_cpu_with_bf16_takes_it_unasked_only_for_gradients(monkeypatch):
    monkeypatch.setattr(compute, "cpu_has_bf16", lambda: True)
    assert Compute("cpu").resolved().precision == "fp32"
    assert Compute("cpu").for_gradients().precision == "bf16"


@pytest.fixture
def tensor_cores(monkeypatch):
    """`auto` then tries fp16 on the CPU, as it does on a GPU."""
    monkeypatch.setattr(compute, "_has_tensor_cores", lambda _: True)


def wrong_in_half(model, spoil, when=lambda: True):
    def hook(_, inputs, features):
        return spoil(features) if torch.is_autocast_enabled("cpu") and when() else features

    return Altered(model, lambda network: network.encoder.register_forward_hook(hook))


def test_half_precision_autocasts_and_leaves_the_weights_in_fp32(
    tiny_model, windows, expected, tensor_cores
):
    seen = set()

    def watch(network):
        layer = next(module for module in network.modules() if isinstance(module, torch.nn.Conv2d))
        layer.register_forward_hook(lambda conv, _, out: seen.add((conv.weight.dtype, out.dtype)))

    with Engine(Altered(tiny_model, watch), Compute("cpu")) as engine:
        np.testing.assert_allclose(engine.run(windows[::5], UNCHANGED), expected[::5], atol=0.01)
    assert engine.precision == "fp16"
    assert seen == {(torch.float32, torch.float16), (torch.float32, torch.float32)}


@pytest.mark.parametrize("spoil", [lambda features: features * 1.3, lambda features: features / 0])
def test_half_precision_that_is_wrong_on_tissue_is_dropped_or_refused(
    tiny_model, windows, expected, tensor_cores, spoil
):
    started = []
    model = wrong_in_half(tiny_model, spoil, lambda: started)
    with Engine(model, Compute("cpu")) as chosen, Engine(model, Compute("cpu", "bf16")) as asked:
        for engine in (chosen, asked):
            engine.run(np.full((40, 128, 128, 3), 128, np.uint8), UNCHANGED)
        started.append(True)
        np.testing.assert_allclose(
            chosen.run(windows[10:20], UNCHANGED), expected[10:20], atol=1e-4
        )
        assert chosen.precision == "fp32"
        with pytest.raises(WsikitError, match="other answers in bf16 than in fp32"):
            asked.run(windows, UNCHANGED)


def test_a_late_overflow_is_run_again_in_fp32(tiny_model, windows, expected, tensor_cores):
    late = []
    with Engine(
        wrong_in_half(tiny_model, lambda features: features / 0, lambda: late), Compute("cpu")
    ) as engine:
        engine.run(np.tile(windows[-4:], (8, 1, 1, 1)), UNCHANGED)
        late.append(True)
        np.testing.assert_allclose(engine.run(windows[:4], UNCHANGED), expected[:4], atol=1e-4)
    assert engine.precision == "fp16+fp32"


def test_a_closed_engine_keeps_neither_threads_nor_networks(tiny_model, windows):
    networks = []
    before = set(threading.enumerate())
    model = Altered(tiny_model, lambda network: networks.append(weakref.ref(network)))
    with Engine(model, Compute("cpu", threads=2)) as engine:
        engine.run(windows, UNCHANGED)
        engine.explain(windows[:1], UNCHANGED)
    gc.collect()
    assert [network() for network in networks] == [None, None]
    assert set(threading.enumerate()) <= before


@pytest.mark.hub
def test_the_default_keeps_the_bundled_resnets_probabilities(real_data):
    model = wsikit.load_model("resnet18")
    paths = sorted((real_data / "colorectal-second-lab").rglob("*.jpg"))[::6]
    tiles = np.stack([np.asarray(Image.open(path))[:150, :150] for path in paths])
    with Engine(model, Compute()) as usual, Engine(model, Compute("cpu", "fp32")) as exact:
        np.testing.assert_allclose(
            usual.run(tiles, UNCHANGED), exact.run(tiles, UNCHANGED), atol=0.02
        )


def test_an_unknown_device_is_a_wrong_call():
    with pytest.raises(UsageError, match="Did you mean 'cuda'"):
        Compute("cudda")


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


def test_a_halved_batch_grows_back_and_is_seldom_tried_in_vain(tiny_model, windows, expected):
    room, refused = [5], []

    def refuse_large(_, inputs):
        if len(inputs[0]) > room[0]:
            refused.append(len(inputs[0]))
            raise torch.OutOfMemoryError

    small = Altered(tiny_model, lambda net: net.encoder.register_forward_pre_hook(refuse_large))
    engine = Engine(small, Compute("cpu", "fp32", 16, threads=1))
    for _ in range(7):
        np.testing.assert_allclose(engine.run(windows, UNCHANGED), expected, atol=1e-4)
    assert 2 < len(refused) < 6
    room[0] = 16
    for _ in range(14):
        engine.run(windows, UNCHANGED)
    assert engine.batch_size == 16


@pytest.mark.gpu
def test_a_gpus_own_choice_of_precision_keeps_the_probabilities(tiny_model, windows, expected):
    with Engine(tiny_model, Compute("cuda")) as engine:
        np.testing.assert_allclose(engine.run(windows, UNCHANGED), expected, atol=0.02)
    assert engine.precision == ("fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32")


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
