"""A small U-Net (Ronneberger et al., MICCAI 2015) that does most of its work at a coarse scale."""

import torch
from torch import nn
from torch.nn import functional

from wsikit.models.network import Network
from wsikit.models.nuclei.maps import CHANNELS
from wsikit.models.outputs import NUCLEUS_MAPS


def _convolution(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> nn.Sequential:
    padding = (side - 1) // 2
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    """Images (N, 3, H, W) to the maps (N, H / 2, W / 2, CHANNELS) that `maps.py` describes."""

    def __init__(self) -> None:
        super().__init__()
        self.to_half = nn.Sequential(_convolution(3, 16, side=4, stride=2), _convolution(16, 16))
        self.to_quarter = nn.Sequential(_convolution(16, 32, stride=2), _convolution(32, 32))
        self.to_eighth = _convolution(32, 64, stride=2)
        self.at_eighth = nn.Sequential(_convolution(64, 64), _convolution(64, 64))
        self.from_eighth = nn.Conv2d(64, 32, 1)
        self.at_quarter = _convolution(32, 32)
        self.from_quarter = nn.Conv2d(32, 16, 1)
        self.at_half = _convolution(16, 16)
        self.to_maps = nn.Conv2d(16, CHANNELS, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        half = self.to_half(images)
        quarter = self.to_quarter(half)
        eighth = self.to_eighth(quarter)
        eighth = eighth + self.at_eighth(eighth)
        quarter = self.at_quarter(quarter + _doubled(self.from_eighth(eighth)))
        half = self.at_half(half + _doubled(self.from_quarter(quarter)))
        return self.to_maps(half).permute(0, 2, 3, 1)


def _doubled(features: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(features, scale_factor=2.0)


class NucleiNetwork(Network):
    """The U-Net as an encoder with no head, so that every backend runs the whole of it."""

    def __init__(self) -> None:
        super().__init__(UNet(), nn.Identity(), temperature=None)

    def outputs(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {NUCLEUS_MAPS: features.float()}
