"""Mark an encoder's convolutions and linear layers as 8-bit, for OpenVINO to compile so.

The ranges come from generated tissue, so they are the same in every run and on every machine.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from wsikit.inference.simplifying import sharing_copy
from wsikit.models.card import Preprocessing
from wsikit.models.preprocess import Preprocessor
from wsikit.slides.synthetic import KINDS, tissue_pixels

_STRENGTHS = 0.7, 1.2, 1.7, 2.2
_LARGEST_SAMPLE_PX = 256
_SAFE_ZERO = 64


def sample_images(
    preprocessing: Preprocessing, kinds: Iterable[str] = KINDS, seed: int = 0
) -> Tensor:
    """Return generated tissue of each kind, from pale to dark, as the network's input."""
    side = min(max(preprocessing.read_px), _LARGEST_SAMPLE_PX)
    windows = [
        tissue_pixels((side, side), kind, seed=seed, strength=strength)
        for kind in kinds
        for strength in _STRENGTHS
    ]
    unchanged = torch.eye(3).repeat(len(windows), 1, 1)
    return Preprocessor(preprocessing)(torch.from_numpy(np.stack(windows)), unchanged)


class _Seen(NamedTuple):
    """The range and the mean of each channel of a layer's input."""

    low: Tensor
    high: Tensor
    mean: Tensor


@torch.no_grad()
def quantised(encoder: nn.Module, preprocessing: Preprocessing) -> nn.Module:
    """Return a copy whose layers round their weights, and their input to what `images` reach."""
    images = sample_images(preprocessing)
    rounded = sharing_copy(encoder)
    seen: dict[nn.Module, _Seen] = {}

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        channels = inputs[0].movedim(-1 if isinstance(layer, nn.Linear) else 1, 0).flatten(1)
        low, high = channels.aminmax(dim=1)
        seen[layer] = _Seen(low.clamp(max=0), high.clamp(min=0), channels.mean(1))

    for layer in filter(_suits, rounded.modules()):
        layer.register_forward_pre_hook(observe)
    rounded(images)
    for name, layer in list(rounded.named_modules()):
        if layer in seen and isinstance(layer, nn.Linear):
            rounded.set_submodule(name, _Linear(layer, seen[layer]))
        elif layer in seen and isinstance(layer, nn.Conv2d):
            steps = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
            convolve = partial(functional.conv2d, **steps)
            rounded.set_submodule(name, _Rounding(convolve, layer.weight, layer.bias, seen[layer]))
    return rounded


def _suits(layer: nn.Module) -> bool:
    """Return whether to round a layer. In the one that takes colours it would triple the error."""
    if type(layer) is nn.Conv2d:
        return layer.in_channels > 3 and layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


class _Rounding(nn.Module):
    """A convolution with a step for each output channel's weights, and one for all its input."""

    codes: Tensor

    def __init__(self, convolve: partial, weight: Tensor, bias: Tensor | None, seen: _Seen) -> None:
        super().__init__()
        self.convolve = convolve
        self.step = max(float(seen.high.max() - seen.low.min()), 1e-12) / 255
        self.zero = round(-float(seen.low.min()) / self.step)
        # AVX2 adds two products in 16 bits, which overflow if most inputs have a large code.
        largest_code = 63 if self.zero > _SAFE_ZERO else 127
        others = tuple(range(1, weight.ndim))
        self.steps = weight.abs().amax(others, keepdim=True).clamp(min=1e-12) / largest_code
        self.register_buffer("codes", (weight / self.steps).round().char())
        # On average, the bias makes good what rounding took from the weights.
        lost = (weight - self.codes * self.steps).flatten(2).sum(2) @ seen.mean
        self.bias = lost if bias is None else bias + lost

    def forward(self, values: Tensor) -> Tensor:
        values = torch.fake_quantize_per_tensor_affine(values, self.step, self.zero, 0, 255)
        return self.convolve(values, self.codes.float() * self.steps, self.bias)


class _Linear(nn.Module):
    """A linear layer as a convolution, which on AVX2 is twice as fast as an 8-bit product."""

    def __init__(self, layer: nn.Linear, seen: _Seen) -> None:
        super().__init__()
        # A few input channels are huge. Xiao et al., "SmoothQuant", ICML 2023, share that out.
        reach = torch.maximum(seen.high, -seen.low).clamp(min=1e-5)
        self.smoothing = (layer.weight.abs().amax(0).clamp(min=1e-5) / reach).sqrt()
        weight = (layer.weight / self.smoothing)[..., None]
        smoothed = _Seen._make(statistic * self.smoothing for statistic in seen)
        self.rounding = _Rounding(partial(functional.conv1d), weight, layer.bias, smoothed)

    def forward(self, values: Tensor) -> Tensor:
        tokens = (values * self.smoothing).reshape(len(values), -1, values.shape[-1])
        output = self.rounding(tokens.transpose(1, 2)).transpose(1, 2)
        return output.reshape(*values.shape[:-1], -1)
