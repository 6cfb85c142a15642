import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import wsikit
from wsikit.errors import UsageError
from wsikit.results.kinds.dense import CELL_PROBABILITIES
from wsikit.slides.synthetic import write_slide


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("segmentation") / "a.svs", (640, 512))


def model_of(net, **changes):
    options = {"classes": list("ab"), "window_px": 128, "mpp": 0.5, "mean": 0.5, "std": 0.1}
    return wsikit.Model.from_module(net, **options | changes)


def small_net(outputs, *ending, stride=1):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, stride, padding=1), nn.ReLU(), nn.Conv2d(8, outputs, 1)
    return nn.Sequential(*layers, *ending).eval()


def with_complement(second):
    return torch.cat([1 - second, second], 1)


def torchvision_net():
    torch.manual_seed(0)
    build = torchvision.models.segmentation.lraspp_mobilenet_v3_large
    net = build(weights_backbone=None, num_classes=2)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1  # Untrained, it would give one answer everywhere.
    net(torch.randn(2, 3, 128, 128))
    return net.eval()


NETS = {
    "logits": (lambda: small_net(2), lambda output: output.softmax(1)),
    "at a quarter of the size": (lambda: small_net(2, stride=4), lambda output: output.softmax(1)),
    "a softmax": (lambda: small_net(2, nn.Softmax(1)), lambda output: output),
    "one logit": (lambda: small_net(1), lambda output: with_complement(output.sigmoid())),
    "a sigmoid that is enlarged": (
        lambda: small_net(1, nn.Sigmoid(), nn.UpsamplingBilinear2d(128), stride=2),
        with_complement,
    ),
    "torchvision": (torchvision_net, lambda output: output["out"].softmax(1)),
}


@pytest.mark.parametrize("name", NETS)
def test_each_cell_has_the_mean_of_the_networks_own_probabilities(slide, name):
    build, as_probabilities = NETS[name]
    net = build()
    scores = wsikit.predict(slide, model_of(net))
    windows = torch.stack([pixels for pixels, _ in wsikit.TileDataset(scores.plan)])
    with torch.no_grad():
        probabilities = as_probabilities(net((windows / 255 - 0.5) / 0.1))
    expected = functional.adaptive_avg_pool2d(probabilities, 4).permute(0, 2, 3, 1).numpy()
    assert np.ptp(expected[..., 0]) > 0.03
    np.testing.assert_allclose(scores.arrays[CELL_PROBABILITIES] / 255, expected, atol=0.003)


def test_cells_are_about_16_um_unless_the_map_is_coarser_or_a_size_is_given():
    assert model_of(small_net(2), window_px=257).card.cells_per_side == 8
    assert model_of(small_net(2), window_px=256, input_px=64).card.cells_per_side == 8
    assert model_of(small_net(2, stride=64)).card.cells_per_side == 2
    assert model_of(small_net(2), cell_px=8).card.cells_per_side == 16


def test_a_result_is_stored_with_cells_that_do_not_divide_the_window(slide, tmp_path):
    scores = wsikit.predict(slide, model_of(small_net(2), window_px=127))
    result = scores.save(tmp_path / "a.zarr")
    assert result.card.is_dense
    np.testing.assert_array_equal(result.map.labels, scores.map.labels)


@pytest.mark.parametrize(
    ("net", "changes", "message"),
    [
        (nn.Conv2d(3, 2, 21), {}, "leave out their edges"),
        (small_net(3), {}, "a logit for each class"),
        (small_net(2, nn.Sigmoid()), {}, "do not sum to 1"),
        (small_net(2), {"cell_px": 0}, "from 1 to 128"),
        (small_net(2, nn.AdaptiveAvgPool2d(1)), {"cell_px": 8}, "returns no map"),
    ],
)
def test_a_map_that_cannot_be_placed_or_read_is_refused(net, changes, message):
    with pytest.raises(UsageError, match=message):
        model_of(net, **changes)
