import argparse

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

import wsikit
from wsikit.errors import WsikitError
from wsikit.models.preprocess import Preprocessor

OPTIONS = {"architecture": "test_resnet", "classes": ["a", "b"], "tile_px": 64, "mpp": 0.5}


def trained(net, side=64):
    """Untrained networks answer every image alike, which would hide a missing layer."""
    torch.manual_seed(0)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += torch.randn_like(parameter) * 0.02
        net.train()(torch.randn(8, 3, side, side))
    return net.eval()


@pytest.fixture(scope="module")
def net():
    return trained(timm.create_model("test_resnet", num_classes=2))


def imported(tmp_path, content, **changes):
    torch.save(content, tmp_path / "net.pt")
    return wsikit.import_model(tmp_path / "net.pt", tmp_path / "model", **OPTIONS | changes)


@torch.no_grad()
def assert_same(model, net):
    images = torch.randn(2, 3, *Preprocessor(model.preprocessing).size)
    found = wsikit.load_model(model.folder).network()(images)
    expected = net(images)
    assert not torch.equal(*expected)
    torch.testing.assert_close(found[:, -expected.shape[1] :], expected, atol=1e-4, rtol=1e-4)


def prefixed(net, prefix):
    return net.state_dict(prefix=prefix)


@pytest.mark.parametrize(
    "wrap",
    [
        nn.Module.state_dict,
        lambda net: {"model": prefixed(net, "module."), "epoch": 3},
        lambda net: {"model_state_dict": prefixed(net, "_orig_mod.module."), "auc": np.float64(1)},
        lambda net: {"state_dict": net.state_dict(), "model": "x", "args": argparse.Namespace(a=1)},
        lambda net: {
            "state_dict": prefixed(net, "model._orig_mod.") | {"loss_fn.weight": torch.ones(2)},
            "hyper_parameters": {"rate": 0.1, "weights": np.ones(2)},
        },
        lambda net: {
            key.replace("fc.", "fc.1."): tensor for key, tensor in net.state_dict().items()
        },
        lambda net: {
            key.replace("backbone.fc", "head"): tensor
            for key, tensor in prefixed(net, "backbone.").items()
        },
    ],
)
def test_the_weights_are_found_in_a_checkpoint(net, tmp_path, wrap):
    assert_same(imported(tmp_path, wrap(net)), net)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "efficientnet_b0", "resnet18"])
def test_torchvision(name, tmp_path):
    net = trained(torchvision.models.get_model(name, num_classes=2))
    assert_same(model := imported(tmp_path, net.state_dict(), architecture=name), net)
    assert model.card.backbone.family == ("timm" if name == "resnet18" else "torchvision")


@pytest.mark.parametrize(
    ("name", "arguments", "side"),
    [
        ("mobilenetv3_small_050", {}, 64),
        ("test_convnext", {}, 64),
        ("test_vit", {}, 160),
        ("test_vit", {"img_size": 64}, 64),
        ("vit_tiny_patch16_224", {"img_size": 64, "global_pool": "avg"}, 64),
    ],
)
def test_timm(name, arguments, side, tmp_path):
    net = trained(timm.create_model(name, num_classes=2, **arguments), side)
    assert_same(model := imported(tmp_path, net.state_dict(), architecture=name), net)
    assert model.preprocessing.input_px == side


def test_the_command_takes_one_sigmoid_output_and_says_what_it_assumed(cli, tmp_path):
    net = trained(timm.create_model("test_resnet", num_classes=1))
    save_file(net.state_dict(), file := tmp_path / "net.safetensors")
    flags = "--architecture test_resnet --classes normal,tumor --tile-size 128 --mpp 1"
    flags += " --input-size 64 --mean 0.7,0.5,0.6 --positive-class tumor --organ lung"
    call = cli("models", "import", file, *flags.split(), "--out", tmp_path / "m")
    assert call.status == 0, call.err
    said = " ".join((call.out + call.err).split())
    for fact in ("logit of tumor", "mean (0.7, 0.5, 0.6)", "std (0.", "stain none", "input 64 px"):
        assert fact in said
    assert_same(model := wsikit.load_model(tmp_path / "m"), net)
    assert not model.network()(torch.rand(1, 3, 64, 64))[0, 0]
    assert cli("models", "import", file, *flags.split(), "--out", tmp_path / "m").status == 2


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (lambda net: net, {}, r"state_dict\(\)"),
        (lambda net: {"model": net}, {}, "whole pickled network"),
        (nn.Module.state_dict, {"classes": ["a", "b", "c"]}, "2 outputs, and classes= names 3"),
        (nn.Module.state_dict, {"architecture": "test_vit"}, "is missing"),
        (nn.Module.state_dict, {"architecture": "resnet_18"}, "Did you mean 'resnet18'"),
        (nn.Module.state_dict, {"architecture": "googlenet"}, "transform_input"),
        (lambda net: net.state_dict() | {"temperature": torch.ones(1)}, {}, "temperature"),
        (lambda net: prefixed(net, "a.") | prefixed(net, "ema."), {}, "not one linear layer"),
        (lambda net: dict(list(net.state_dict().items())[:-2]), {}, "no classifier"),
        (lambda net: net.state_dict() | {"fc.bias": torch.ones(2) / 0}, {}, "NaN"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(
    net, tmp_path, content, changes, message
):
    with pytest.raises(WsikitError, match=message):
        imported(tmp_path, content(net), **changes)
    assert not (tmp_path / "model").exists()
