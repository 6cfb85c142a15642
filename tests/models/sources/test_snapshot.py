import pickle
import subprocess
import sys
import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import wsikit
from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.slides.synthetic import write_slide

WINDOWS = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)
WINDOWS //= np.arange(1, 6, dtype=np.uint8)[:, None, None, None]
IMAGES = torch.from_numpy(WINDOWS).permute(0, 3, 1, 2) / 255
GAIN = 1.0

SCRIPT = """
import sys, torch, wsikit
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.tags = nn.Linear(3, 2), {"a", "b", "c"}

    @torch.no_grad()
    def forward(self, images):
        return self.fc(images.mean((2, 3))) * 5

torch.manual_seed(0)
model = wsikit.Model.from_module(Net(), classes=["a", "b"], window_px=128, mpp=0.5, mean=0, std=1)
[row] = wsikit.classify("a.svs", model, "out", workers=1, dry_run="resume" in sys.argv)
assert row.status == "ok", row
assert abs(row.open().values - wsikit.predict("a.svs", model).values).max() < 1e-5
"""


class Net(nn.Module):
    def __init__(self, outputs=2, end=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 64, 5), nn.BatchNorm2d(64), nn.Dropout(), nn.ReLU())
        self.fc = nn.Linear(64, outputs)
        self.end = end

    def forward(self, images):
        logits = self.fc(self.body(images).view(len(images), 64, -1).mean(2)) * GAIN
        return self.end(logits) if self.end else logits


class Decorated(Net):
    Pair = NamedTuple("Pair", [("scale", int)])  # noqa: UP014

    @cached_property
    def pair(self):
        return self.Pair(self.one)

    @property
    def one(self):
        return 1

    @staticmethod
    def times(logits, scale):
        return logits * scale

    def forward(self, images):
        return self.times(super().forward(images), self.pair.scale)


def model_of(net, **changes):
    options = {"classes": ["a", "b"], "window_px": 16, "mpp": 0.5, "mean": 0, "std": 1}
    return wsikit.Model.from_module(net, **options | changes)


def run(model, **compute):
    with Engine(model, Compute("cpu", batch_size=2, **compute)) as engine:
        assert engine.backend == "torch"
        return engine.run(WINDOWS, np.eye(3, dtype=np.float32))


@torch.no_grad()
def test_the_module_and_its_class_are_left_alone_and_later_training_is_not_seen():
    net = Net().double()
    forward = Net.forward
    model = model_of(net)
    expected = Net().eval()(IMAGES).softmax(1)
    net.fc.weight += torch.tensor([[1], [-1]])
    np.testing.assert_allclose(run(model), expected, atol=1e-5)
    assert Net.forward is forward
    assert all(layer.training for layer in net.modules())
    assert all(
        parameter.requires_grad and parameter.dtype == torch.double
        for parameter in net.parameters()
    )
    assert net.body[0].weight.is_contiguous()
    assert net.body[1].num_batches_tracked == 0


def test_a_class_may_have_properties_and_static_methods():
    np.testing.assert_array_equal(run(model_of(Decorated())), run(model_of(Net())))


def test_the_digest_follows_weights_code_and_card_and_nothing_else(monkeypatch):
    first = model_of(Net()).digest
    for same in (Net().eval(), Net().requires_grad_(False), nn.DataParallel(Net())):
        assert model_of(same, name="other").digest == first
    trained = Net()
    padded = Net()
    trained.body[1].running_mean += 0.01
    padded.body[0].padding = 1, 1
    others = trained, padded, Net(end=lambda x: x * 2), Net(end=lambda x: x * 3)
    digests = [
        first,
        model_of(Net(), std=0.5).digest,
        *(model_of(other).digest for other in others),
    ]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    digests.append(model_of(Net()).digest)
    monkeypatch.setattr(Net, "forward", lambda self, images: images.mean((2, 3))[:, :2])
    digests.append(model_of(Net()).digest)
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("outputs", "end"),
    [
        (2, nn.Softmax(1)),
        (2, nn.LogSoftmax(1)),
        (2, lambda x: x.exp() / x.exp().sum(1, keepdim=True)),
        (2, lambda x: x.softmax(1)[:, 1]),
        (2, lambda x: {"logits": x}),
        (2, lambda x: x[..., None, None]),
        (2, torch.squeeze),
        (1, None),
        (1, lambda x: x.sigmoid().squeeze(1)),
    ],
)
@torch.no_grad()
def test_other_forms_of_the_answer_give_the_same_probabilities(outputs, end):
    logits = Net(outputs).eval()(IMAGES)
    expected = logits.softmax(1)[:, 1] if outputs == 2 else logits.sigmoid()[:, 0]
    np.testing.assert_allclose(run(model_of(Net(outputs, end)))[:, 1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("net", "changes", "message"),
    [
        (lambda: Net(3), {}, r"shape \(3, 3\)"),
        (lambda: Net(end=torch.t), {}, r"shape \(2, 3\)"),
        (lambda: nn.Conv2d(3, 2, 3), {}, "shape"),
        (lambda: Net(end=lambda x: (x, x)), {}, "returns tuple"),
        (lambda: Net(end=lambda x: x.argmax(1)), {}, "int64"),
        (lambda: Net(end=nn.Sigmoid()), {}, "do not sum to 1"),
        (lambda: Net(end=nn.Softmax(0)), {}, "do not sum to 1"),
        (lambda: Net(end=threading.Lock()), {}, "cannot be copied"),
        (lambda: Net().state_dict(), {}, "torch.nn.Module"),
        (Net, {"window_px": 2}, "input_px"),
        (Net, {"mean": (124, 116, 104)}, "mean= takes"),
        (Net, {"std": 0}, "std"),
        (Net, {"classes": "ab"}, "classes"),
        (Net, {"positive_class": "c"}, "not a class"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(net, changes, message):
    with pytest.raises(UsageError, match=message):
        model_of(net(), **changes)


@torch.no_grad()
def test_a_module_that_branches_is_not_traced():
    net = Net(end=lambda logits: torch.stack([row if row[0] > 0 else -row for row in logits]))
    found = run(model_of(net), backend="openvino")
    np.testing.assert_allclose(found, net.eval()(IMAGES).softmax(1), atol=1e-5)


def test_it_pickles_as_a_file_in_the_cache_which_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path))
    expected = run(model := model_of(Net()))
    assert not list(tmp_path.iterdir())
    sent = pickle.dumps(model)
    assert len(sent) < 4000
    np.testing.assert_array_equal(run(pickle.loads(sent)), expected)
    next(tmp_path.glob("modules/*")).write_bytes(b"other")
    with pytest.raises(WsikitError, match="missing or damaged"):
        run(pickle.loads(sent))


def test_a_class_of_a_script_runs_on_workers_and_resumes_in_another_process(tmp_path):
    write_slide(tmp_path / "a.svs", (1024, 768))
    for name, text in (("first", SCRIPT), ("resume", "\n# A line more.\n" + SCRIPT)):
        (tmp_path / f"{name}.py").write_text(text)
        subprocess.run([sys.executable, f"{name}.py", name], cwd=tmp_path, check=True)
