"""A TorchScript classifier as a `Network`. TorchScript is code, and it is run."""

import warnings
from pathlib import Path

import torch
from torch import nn

from wsikit.errors import WsikitError
from wsikit.models.network import Network, feature_width


class _Script(nn.Module):
    """Images to logits (N, outputs), whether the script is frozen or not."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._load(torch.device("cpu"))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # A frozen script's weights are constants, which move only by being loaded again.
        if images.device != self._device:
            self._load(images.device)
        # A script may flatten with `view`, which needs the usual layout.
        return self.script(images.contiguous()).reshape(images.shape[0], -1)

    def _load(self, device: torch.device) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.script = torch.jit.load(self._path, map_location=device).eval()
        self._device = device


class _AgainstZero(nn.Module):
    """The softmax of (0, x) is (1 - sigmoid(x), sigmoid(x))."""

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(logits, (1, 0))


def scripted_network(path: Path, input_px: int, outputs: int) -> Network:
    """One output gives two probabilities, of which the second is its sigmoid."""
    try:
        script = _Script(path)
        found = feature_width(script, input_px)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise WsikitError(
            f"{path} is not a TorchScript classifier of {input_px} px images. Copy it again, or "
            "save the network with torch.jit.save."
        ) from error
    if found != outputs:
        raise WsikitError(f"{path} has {found} outputs, and its config names {outputs} classes.")
    return Network(script, _AgainstZero() if outputs == 1 else nn.Identity(), 1.0).eval()
