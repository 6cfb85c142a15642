"""The small CNNs that studies train from scratch as a baseline.

The papers leave the widths out. These give the stated 16M and 67M parameters at 256 px.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

_FEATURES = 128


class Layer(NamedTuple):
    channels: int
    stride: int = 1
    pooled: bool = True


LAYOUTS = {
    "cnn_small": (Layer(32, stride=2, pooled=False), Layer(32)),
    "cnn_large": (Layer(64), Layer(128)),
    "cnn_plain": (Layer(32), Layer(64), Layer(128), Layer(128)),
}


def plain_cnn(layout: Sequence[Layer], input_px: int, drop_rate: float = 0.4) -> nn.Sequential:
    """Build the convolutions of a layout, and a dense layer that gives the features."""
    layers: list[nn.Module] = []
    channels = 3
    side = input_px
    for layer in layout:
        layers += [nn.Conv2d(channels, layer.channels, 3, layer.stride, padding=1), nn.ReLU()]
        channels = layer.channels
        side = math.ceil(side / layer.stride)
        if layer.pooled:
            layers.append(nn.MaxPool2d(2))
            side //= 2
    dense = nn.Linear(channels * side**2, _FEATURES)
    return nn.Sequential(*layers, nn.Dropout(drop_rate), nn.Flatten(), dense, nn.ReLU())
