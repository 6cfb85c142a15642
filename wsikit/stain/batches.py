"""Apply stain matrices to batches, on whichever device holds them."""

import numpy as np
import torch


def restain(windows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """uint8 (N, H, W, 3) and (N, 3, 3) from `stain_matrix` give float32 (N, H, W, 3) in 0 to 1."""
    # The sign of the optical density cancels between the logarithm and the exponential.
    log_light = windows.flatten(1, 2).float().add_(1).div_(256).log_()
    # Autocast would round the product to half precision.
    with torch.autocast(windows.device.type, enabled=False):
        light = torch.bmm(log_light, matrices).exp_()
    return light.mul_(256 / 255).sub_(1 / 255).clamp_(0, 1).view(windows.shape)


def restain_bytes(windows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """uint8 (N, H, W, 3) through one matrix, rounded to uint8 again."""
    if np.array_equal(matrix, np.eye(3)):
        return windows
    matrices = torch.tensor(matrix).expand(len(windows), 3, 3)
    return restain(torch.tensor(windows), matrices).mul_(255).round_().byte().numpy()
