"""The one path from windows to a network's input, for training and inference alike."""

import torch
from torch import nn
from torch.nn import functional

from wsikit.models.card import Preprocessing
from wsikit.stain.batches import restain


class Preprocessor(nn.Module):
    """Normalises the stain of windows, resizes them and standardises their colours."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.size = (preprocessing.input_px, preprocessing.input_px)
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            # A whole row of pixels, since torch would not vectorise a loop over three colours.
            row = torch.tensor(values).repeat(1, self.size[1], 1).permute(2, 0, 1)
            self.register_buffer(name, row)

    def forward(self, windows: torch.Tensor, stains: torch.Tensor) -> torch.Tensor:
        """Return float32 (N, 3, input, input) for uint8 (N, H, W, 3) and stains (N, 3, 3)."""
        return self.to_input(self.to_colours(windows, stains))

    def to_colours(self, windows: torch.Tensor, stains: torch.Tensor) -> torch.Tensor:
        """Return the restained windows as float32 (N, 3, H, W) in 0 to 1, ready to augment."""
        # A GPU would have to stop to answer, and has time to spare for the product.
        if stains.is_cpu and bool((stains == torch.eye(3)).all()):
            return windows.float().div_(255).permute(0, 3, 1, 2)
        return restain(windows, stains).permute(0, 3, 1, 2)

    def to_input(self, colours: torch.Tensor) -> torch.Tensor:
        """Return the network's input for what `to_colours` gave. Nothing is cropped."""
        if colours.shape[2:] != self.size:
            shrinks = max(colours.shape[2:]) > self.size[0]
            colours = functional.interpolate(colours, self.size, mode="bilinear", antialias=shrinks)
        return (colours - self.mean).div_(self.std)
