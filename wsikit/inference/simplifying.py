"""Rewrite an encoder for inference on a CPU: the same sums, in layers that run faster."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional


def sharing_copy(encoder: nn.Module) -> nn.Module:
    """Return a copy of the layers, which shares the weights."""
    shared_weights = {id(weights): weights for weights in encoder.parameters()}
    return copy.deepcopy(encoder, shared_weights)


@torch.no_grad()
def simplified(encoder: nn.Module, images: Tensor) -> nn.Module:
    """Return an encoder that gives the same features for inputs of the size of `images`.

    A convolution of a single pixel, as in squeeze-and-excitation, is run window by window. As a
    linear layer it takes the whole batch at once, and MobileNet then takes two fifths less time.
    """
    pointwise = {name: layer for name, layer in encoder.named_modules() if _is_pointwise(layer)}
    if not pointwise:
        return encoder
    sees_maps = set()

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].shape[2:] != (1, 1):
            sees_maps.add(layer)

    hooks = [layer.register_forward_pre_hook(observe) for layer in pointwise.values()]
    encoder(images)
    for hook in hooks:
        hook.remove()
    simpler = sharing_copy(encoder)
    for name, layer in pointwise.items():
        if layer not in sees_maps:
            simpler.set_submodule(name, _PixelLinear(layer))
    return simpler


def _is_pointwise(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    return layer.kernel_size == (1, 1) and layer.padding == (0, 0) and layer.groups == 1


class _PixelLinear(nn.Module):
    """A pointwise convolution of (N, C, 1, 1)."""

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.weight = convolution.get_parameter("weight")
        self.bias = convolution.bias

    def forward(self, pixel: Tensor) -> Tensor:
        output = functional.linear(pixel.flatten(1), self.weight.flatten(1), self.bias)
        return output.reshape(-1, len(self.weight), 1, 1)
