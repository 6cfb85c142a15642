"""What the network should give for known nuclei, and how far its maps are from that."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wsikit.models.nuclei.maps import CELL_PX, CENTRE, INSIDE, OFFSET
from wsikit.training.nuclei.layers import UNKNOWN

# The map of centres falls to exp(-4 times this) at the edge of an elliptical nucleus.
_CENTRE_SHARPNESS = 0.7
# In cells², so that the peak of even the thinnest nucleus has a width.
_LEAST_VARIANCE = 0.6
_USUAL_AREA_PX = 150
_CENTRE_WEIGHT = 3.0
_OFFSET_WEIGHT = 0.5


class Targets(NamedTuple):
    """The right maps for some crops. Each begins (N, rows, cols), in cells."""

    inside: np.ndarray
    centre: np.ndarray
    offset: np.ndarray
    is_nuclear: np.ndarray
    weight: np.ndarray
    """0 where nothing is known. A small nucleus's cells count more, as it has fewer."""


def targets_of(labels: np.ndarray) -> Targets:
    """Return the targets for label images (N, H, W)."""
    corners = np.ndindex(CELL_PX, CELL_PX)
    by_pixel = np.stack([labels[:, row::CELL_PX, col::CELL_PX] for row, col in corners])
    by_cell = by_pixel.max(axis=0)
    is_nuclear = by_cell > 0
    filled_px = (by_pixel == by_cell).sum(axis=0, dtype=np.uint8)[is_nuclear]
    crops, rows, cols = np.nonzero(is_nuclear)
    nuclei = crops * (labels.max() + 1) + by_cell[is_nuclear]
    areas_px = np.bincount(nuclei, filled_px)[nuclei]

    def mean_over_nucleus(values: np.ndarray) -> np.ndarray:
        return np.bincount(nuclei, values * filled_px)[nuclei] / areas_px

    down = mean_over_nucleus(rows) - rows
    across = mean_over_nucleus(cols) - cols
    down_variance = mean_over_nucleus(down**2) + _LEAST_VARIANCE
    across_variance = mean_over_nucleus(across**2) + _LEAST_VARIANCE
    covariance = mean_over_nucleus(down * across)
    spread = across_variance * down**2 - 2 * covariance * down * across + down_variance * across**2
    squared_deviations = spread / (down_variance * across_variance - covariance**2)

    centre = np.zeros(by_cell.shape, np.float32)
    centre[is_nuclear] = np.exp(-_CENTRE_SHARPNESS * squared_deviations)
    offset = np.zeros((*by_cell.shape, 2), np.float32)
    offset[is_nuclear] = np.column_stack([down, across])
    weight = (by_cell != UNKNOWN).astype(np.float32)
    weight[is_nuclear] = np.sqrt(_USUAL_AREA_PX / areas_px).clip(0.8, 2)
    inside = np.moveaxis(by_pixel > 0, 0, -1).astype(np.float32, order="C")
    return Targets(inside, centre, offset, is_nuclear, weight)


def loss_of(maps: Tensor, targets: Targets) -> Tensor:
    """Return the loss of each crop's maps (N, rows, cols, channels)."""
    inside, centre, offset, is_nuclear, weight = (
        torch.from_numpy(target).to(maps.device) for target in targets
    )
    cross_entropy = functional.binary_cross_entropy_with_logits
    of_inside = cross_entropy(maps[..., INSIDE].contiguous(), inside, reduction="none").mean(-1)
    of_centre = cross_entropy(maps[..., CENTRE].contiguous(), centre, reduction="none")
    of_offset = functional.smooth_l1_loss(maps[..., OFFSET].contiguous(), offset, reduction="none")
    of_cell = of_inside + _CENTRE_WEIGHT * of_centre
    of_cell = of_cell + _OFFSET_WEIGHT * is_nuclear * of_offset.mean(-1)
    return (weight * of_cell).mean(dim=(1, 2))
