"""Mark an encoder's convolutions and linear layers as 8-bit, for OpenVINO to compile so.

A linear layer takes its range from each token as it comes. A convolution has a fixed range, from
the same sample in every run. So a tile's answer never depends on other tiles.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import skimage.color
import skimage.data
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from wsikit.inference.compute import cpu_has_bf16
from wsikit.inference.simplifying import sharing_copy
from wsikit.models.card import Preprocessing
from wsikit.models.preprocess import Preprocessor
from wsikit.slides.synthetic import KINDS, tissue_pixels

_REAL_WINDOWS = 16
_LARGEST_SAMPLE_PX = 256
# About that of scikit-image's section, judged by its nuclei.
_SECTION_MPP = 0.5
# The optical densities of haematoxylin and eosin, in red, green and blue.
_STAIN_COLOURS = np.array([[0.65, 0.70, 0.29], [0.15, 0.85, 0.35]])
_PALEST = 0.8, 0.3
_DARKEST = 3.0, 1.6
_GLASS = 250
_SAFE_ZERO = 64


def sample_images(preprocessing: Preprocessing) -> Tensor:
    """Return real tissue from pale to dark, and generated fat, glass and so on, as an input."""
    side = min(max(preprocessing.read_px), _LARGEST_SAMPLE_PX)
    windows = _real_windows(preprocessing, side)
    windows += [tissue_pixels((side, side), kind) for kind in KINDS]
    unchanged = torch.eye(3).repeat(len(windows), 1, 1)
    return Preprocessor(preprocessing)(torch.from_numpy(np.stack(windows)), unchanged)


def _real_windows(preprocessing: Preprocessing, side: int) -> list[np.ndarray]:
    """Return windows of the section of colon in scikit-image, with its DAB redrawn as eosin."""
    section = skimage.data.immunohistochemistry()
    densities = -np.log(section.clip(min=1) / 255)
    amounts = (densities @ skimage.color.hdx_from_rgb)[..., :2].clip(min=0)
    crop_px = len(section)
    if preprocessing.window_px and preprocessing.mpp:
        window_um = preprocessing.window_px[0] * preprocessing.mpp
        crop_px = int(np.clip(window_um / _SECTION_MPP, 1, crop_px))
    rng = np.random.default_rng(0)
    windows = []
    for turns in range(_REAL_WINDOWS):
        top, left = rng.integers(len(section) - crop_px + 1, size=2)
        crop = np.rot90(amounts[top : top + crop_px, left : left + crop_px], turns)
        stained = crop * rng.uniform(_PALEST, _DARKEST) @ _STAIN_COLOURS
        picture = Image.fromarray((_GLASS * np.exp(-stained)).astype(np.uint8))
        windows.append(np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC)))
    return windows


class _Seen(NamedTuple):
    """The range and the mean of each channel of a layer's input."""

    low: Tensor
    high: Tensor
    mean: Tensor


@torch.no_grad()
def quantised(encoder: nn.Module, preprocessing: Preprocessing) -> nn.Module:
    """Return a copy whose layers round their weights and their input to 8 bits."""
    rounded = sharing_copy(encoder)
    seen: dict[nn.Module, _Seen] = {}

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        channels = inputs[0].movedim(-1 if isinstance(layer, nn.Linear) else 1, 0).flatten(1)
        low, high = channels.aminmax(dim=1)
        seen[layer] = _Seen(low.clamp(max=0), high.clamp(min=0), channels.mean(1))

    for layer in filter(_suits, rounded.modules()):
        layer.register_forward_pre_hook(observe)
    rounded(sample_images(preprocessing))
    for name, layer in list(rounded.named_modules()):
        if layer in seen and isinstance(layer, nn.Linear):
            rounded.set_submodule(name, _Linear(layer, seen[layer]))
        elif layer in seen and isinstance(layer, nn.Conv2d):
            rounded.set_submodule(name, _Convolution(layer, seen[layer]))
    return rounded


def _suits(layer: nn.Module) -> bool:
    """Return whether to round a layer. In the one that takes colours it would triple the error."""
    if type(layer) is nn.Conv2d:
        return layer.in_channels > 3 and layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


class _Rounded(nn.Module):
    """A layer's weights in 8 bits, with a step for each output channel."""

    codes: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, mean: Tensor, zero: int) -> None:
        """Round the weights, for an input with this `mean` and this code for zero."""
        super().__init__()
        # AVX2 adds two products in 16 bits, which overflow if most inputs have a large code.
        # Every processor that has bf16 adds them in 32.
        largest_code = 127 if zero <= _SAFE_ZERO or cpu_has_bf16() else 63
        others = tuple(range(1, weight.ndim))
        self.steps = weight.abs().amax(others, keepdim=True).clamp(min=1e-12) / largest_code
        self.register_buffer("codes", (weight / self.steps).round().char())
        self.zero = zero
        # On average, the bias makes good what rounding took from the weights.
        lost = (weight - self.weight).flatten(2).sum(2) @ mean
        self.bias = lost if bias is None else bias + lost

    @property
    def weight(self) -> Tensor:
        return self.codes.float() * self.steps

    def rounded(self, values: Tensor, step: float) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(values, step, self.zero, 0, 255)


class _Convolution(_Rounded):
    """A convolution with one fixed step for all its input."""

    def __init__(self, layer: nn.Conv2d, seen: _Seen) -> None:
        low = float(seen.low.min())
        step = max(float(seen.high.max()) - low, 1e-12) / 255
        super().__init__(layer.weight, layer.bias, seen.mean, zero=round(-low / step))
        self.step = step
        options = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
        self.convolve = partial(functional.conv2d, **options)

    def forward(self, values: Tensor) -> Tensor:
        return self.convolve(self.rounded(values, self.step), self.weight, self.bias)


class _Linear(_Rounded):
    """A linear layer with a step for each token, so that no tissue can fall outside its range.

    It runs as a convolution, which on AVX2 is twice as fast as an 8-bit product.
    """

    def __init__(self, layer: nn.Linear, seen: _Seen) -> None:
        # A few input channels are huge. Xiao et al., "SmoothQuant", ICML 2023, share that out.
        reach = torch.maximum(seen.high, -seen.low)
        # A channel that the sample hardly stirs may be stirred by other tissue.
        reach = reach.clamp(min=max(float(reach.median()), 1e-5))
        smoothing = (layer.weight.abs().amax(0).clamp(min=1e-5) / reach).sqrt()
        weight = (layer.weight / smoothing)[..., None]
        super().__init__(weight, layer.bias, seen.mean * smoothing, zero=128)
        self.smoothing = smoothing

    def forward(self, values: Tensor) -> Tensor:
        tokens = (values * self.smoothing).reshape(len(values), -1, values.shape[-1])
        reach = tokens.abs().amax(-1, keepdim=True) + 1e-9
        rounded = self.rounded(tokens * (1 / reach), step=1 / 127)
        product = functional.conv1d(rounded.transpose(1, 2), self.weight).transpose(1, 2)
        return (product * reach + self.bias).reshape(*values.shape[:-1], -1)
