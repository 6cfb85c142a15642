import pytest
import timm
import torch
from torch import nn

from wsikit.inference.simplifying import simplified


def with_learnt_norms(network):
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.5, 2)
            layer.weight.data.uniform_(0.5, 2)
    return network.eval()


@pytest.mark.parametrize("architecture", ["test_resnet", "mobilenetv3_small_050"])
@torch.no_grad()
def test_norms_are_folded_and_the_features_stay(architecture):
    encoder = with_learnt_norms(timm.create_model(architecture, num_classes=0))
    images = torch.randn(3, 3, 64, 64)
    expected = encoder(images)
    simpler = simplified(encoder, 64)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in simpler.modules())
    torch.testing.assert_close(simpler(images), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(encoder(images), expected)


class Bypassed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, images):
        maps = self.convolution(images)
        return maps + self.norm(maps)


def test_a_convolution_that_also_goes_round_its_norm_is_left_alone():
    encoder = with_learnt_norms(Bypassed())
    assert simplified(encoder, 8) is encoder
