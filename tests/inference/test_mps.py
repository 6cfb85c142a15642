"""Training on a simulated Apple GPU, which computes on the CPU and refuses what MPS refuses."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import wsikit
from tests import feature_files
from tests.training.cohorts import write_cohort
from wsikit.inference.gpus import GPU_THREAD


def names_mps(value):
    return isinstance(value, str | torch.device) and str(value) == "mps"


def is_on_mps(value):
    return isinstance(value, torch.Tensor) and getattr(value, "simulates_mps", False)


def moves_to_cpu(function, arguments):
    if function is torch.Tensor.to and len(arguments) == 2:
        return isinstance(arguments[1], str | torch.device) and str(arguments[1]) == "cpu"
    return function is torch.Tensor.cpu


class SimulatedMps(TorchFunctionMode):
    """Marks each tensor that would be on MPS. Those cannot be float64, or become arrays."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        given = (arguments, keywords or {})
        if function is torch._C._nn._parse_to or function is torch.device:
            return function(*given[0], **given[1])
        if function == torch.Tensor.device.__get__ and is_on_mps(arguments[0]):
            return torch.device("mps")
        if moves_to_cpu(function, arguments) and is_on_mps(arguments[0]):
            return arguments[0].clone()
        if function is torch.Tensor.numpy and is_on_mps(arguments[0]):
            raise TypeError("can't convert mps:0 device type tensor to numpy")
        if not any(names_mps(leaf) or is_on_mps(leaf) for leaf in tree_leaves(given)):
            return function(*given[0], **given[1])

        self.calls += 1
        arguments, keywords = tree_map(lambda leaf: "cpu" if names_mps(leaf) else leaf, given)
        output = function(*arguments, **keywords)
        if function is torch.Tensor.to and output is arguments[0]:
            output = output.clone()
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor):
                if tensor.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
                tensor.simulates_mps = True
        return output


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with SimulatedMps() as mode:
        # A mode belongs to one thread, and networks run on another.
        GPU_THREAD.submit(mode.__enter__).result()
        yield mode
        GPU_THREAD.submit(mode.__exit__, None, None, None).result()


def test_the_simulation_refuses_float64_only_on_the_device(mps):
    tensor = torch.ones(2).to("mps") * 2
    assert tensor.cpu().double().numpy().tolist() == [2, 2]
    assert tensor.to("cpu").double().numpy().tolist() == [2, 2]
    with pytest.raises(TypeError, match="float64"):
        tensor.double()


@pytest.mark.parametrize("pooling", ["mean", "top-k", "attention"])
def test_a_slide_level_model_trains(mps, tmp_path, pooling):
    table, features = feature_files.write_cohort(tmp_path, patients=12, focus=4, diffuse=2)
    options = {"mode": "mil", "slide_pooling": pooling, "folds": 2, "epochs": 2, "device": "mps"}
    trained = wsikit.train(table, out=tmp_path / "out", features=features, **options)
    assert mps.calls
    assert len(trained.predictions.to_frame()) == 12


@pytest.mark.parametrize(
    ("mode", "task"),
    [("probe", "classification"), ("probe", "regression"), ("finetune", "classification")],
)
def test_a_tile_model_trains(mps, tiny_model, tmp_path, mode, task):
    table = write_cohort(tmp_path, classes={"0": "stroma", "1": "tumor", "2": "lymphocytes"})
    options = {"mode": mode, "task": task, "folds": 2, "epochs": 1, "device": "mps"}
    trained = wsikit.train(table, tiny_model, tmp_path / "out", input_size=32, **options)
    assert mps.calls
    assert len(trained.predictions.to_frame()) == 36


def test_a_student_is_distilled(mps, tiny_model, tmp_path):
    table = write_cohort(tmp_path, size_px=(128, 128))
    options = {"model": tiny_model.folder, "mpp": 0.5, "epochs": 1, "device": "mps"}
    student = wsikit.distill(table, tiny_model, tmp_path / "out", **options).model
    assert mps.calls
    assert student.card.classes == tiny_model.card.classes
