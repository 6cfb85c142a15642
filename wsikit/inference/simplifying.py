"""Rewrite an encoder for inference on a CPU: the same sums, in fewer and faster layers."""

import copy

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

_TOLERANCE = 1e-4


def sharing_copy(encoder: nn.Module) -> nn.Module:
    """Return a copy of the layers, which shares the weights."""
    shared_weights = {id(weights): weights for weights in encoder.parameters()}
    return copy.deepcopy(encoder, shared_weights)


@torch.no_grad()
def simplified(encoder: nn.Module, input_px: int) -> nn.Module:
    """Return an encoder that gives the same features for images of this size, and is faster.

    Each batch norm is folded into the convolution before it. A convolution of a single pixel, as
    in squeeze-and-excitation, becomes a linear layer, which takes the whole batch at once.
    """
    if not any(_is_batch_norm(layer) for layer in encoder.modules()):
        return encoder
    images = torch.randn(1, 3, input_px, input_px, generator=torch.Generator().manual_seed(0))
    survey = _Survey(encoder, images)
    names = {layer: name for name, layer in encoder.named_modules()}
    simpler = sharing_copy(encoder)
    for convolution, norm in survey.norms.items():
        simpler.set_submodule(names[convolution], fuse_conv_bn_eval(convolution, norm))
        activation = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        simpler.set_submodule(names[norm], activation)
    for convolution in survey.of_one_pixel:
        folded = simpler.get_submodule(names[convolution])
        simpler.set_submodule(names[convolution], _PixelLinear(folded))
    # The survey cannot see whether a convolution's output also goes round its norm.
    error = (simpler.eval()(images) - survey.features).norm()
    return simpler if error <= _TOLERANCE * survey.features.norm() else encoder


class _Survey:
    """What one run of an encoder shows of its convolutions."""

    def __init__(self, encoder: nn.Module, images: Tensor) -> None:
        self.norms: dict[nn.Conv2d, nn.BatchNorm2d] = {}
        """The batch norm that takes a convolution's output."""
        self.of_one_pixel: set[nn.Conv2d] = set()
        self._of_maps: set[nn.Conv2d] = set()
        self._last: tuple[nn.Conv2d, Tensor] | None = None
        hooks = []
        for layer in encoder.modules():
            if type(layer) is nn.Conv2d:
                hooks.append(layer.register_forward_hook(self._see_convolution))
            elif _is_batch_norm(layer):
                hooks.append(layer.register_forward_hook(self._see_norm))
        try:
            self.features = encoder(images)
        finally:
            for hook in hooks:
                hook.remove()
        self.of_one_pixel -= self._of_maps  # A layer may be used twice.

    def _see_convolution(self, layer: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        self._last = layer, output
        is_pointwise = layer.kernel_size == (1, 1) and layer.groups == 1
        if is_pointwise and inputs[0].shape[2:] == output.shape[2:] == (1, 1):
            self.of_one_pixel.add(layer)
        else:
            self._of_maps.add(layer)

    def _see_norm(self, layer: nn.BatchNorm2d, inputs: tuple[Tensor], _output: Tensor) -> None:
        if self._last is not None and self._last[1] is inputs[0]:
            self.norms[self._last[0]] = layer


def _is_batch_norm(layer: nn.Module) -> bool:
    return type(layer) in (nn.BatchNorm2d, BatchNormAct2d) and layer.running_mean is not None


class _PixelLinear(nn.Module):
    """A pointwise convolution of (N, C, 1, 1)."""

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.weight = convolution.get_parameter("weight")
        self.bias = convolution.get_parameter("bias") if convolution.bias is not None else None

    def forward(self, pixel: Tensor) -> Tensor:
        output = functional.linear(pixel.flatten(1), self.weight.flatten(1), self.bias)
        return output.reshape(-1, len(self.weight), 1, 1)
