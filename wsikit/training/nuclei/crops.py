"""Draw training crops, each stained and photographed as if at another lab."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wsikit.training.nuclei.layers import UNKNOWN, Layers

CROP_PX = 96
_WARPED_SHARE = 0.6
_LARGEST_ZOOM = 1.4
_AS_PHOTOGRAPHED_SHARE = 0.35
_IMMUNOSTAINED_SHARE = 0.33
_CLUTTERED_SHARE = 0.2
_HAEMATOXYLIN_IN_H_AND_E = (0.56, 0.74, 0.37), (0.66, 0.68, 0.33), (0.58, 0.68, 0.45)
_HAEMATOXYLIN_AS_COUNTERSTAIN = (0.85, 0.5, 0.12), (0.72, 0.62, 0.3), (0.62, 0.64, 0.42)
_EOSIN = (0.1, 0.92, 0.35), (0.2, 0.8, 0.56), (0.3, 0.85, 0.35)
_DAB = (0.27, 0.57, 0.78), (0.42, 0.56, 0.71), (0.48, 0.52, 0.7)


@dataclass(frozen=True)
class Stock:
    """All that crops are made of."""

    fields: Sequence[Layers]
    weights: np.ndarray
    """How often each field is drawn."""
    grounds: Sequence[Layers]
    """Tissue with no nuclei, to lay under bare fields."""
    clutter: Sequence[np.ndarray]


def draw_crops(stock: Stock, count: int, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
    """Return colours (N, 3, side, side) from 0 to 1, and their labels (N, side, side)."""
    densities = []
    labels = []
    for index in rng.choice(len(stock.fields), count, p=stock.weights / stock.weights.sum()):
        density, crop_labels = _stained_crop(stock.fields[index], stock, rng)
        if rng.random() < _CLUTTERED_SHARE:
            clutter = _plain_crop(stock.clutter[int(rng.integers(len(stock.clutter)))], rng)
            density = _cluttered(density, crop_labels, clutter)
        densities.append(density)
        labels.append(crop_labels)
    return _photographed(torch.from_numpy(np.stack(densities)), rng), np.stack(labels)


def _stained_crop(
    layers: Layers, stock: Stock, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the optical density (3, side, side) and the labels of a random part of a field."""
    if layers.density is not None and rng.random() < _AS_PHOTOGRAPHED_SHARE:
        density, labels = _crop(layers.density, layers.labels, rng)
        return _recoloured(density, rng), labels
    stains, labels = _crop(layers.stains, layers.labels, rng)
    if layers.is_bare and stock.grounds:
        ground = stock.grounds[int(rng.integers(len(stock.grounds)))]
        stains = _on_ground(stains, labels, _plain_crop(ground.stains, rng), rng)
    if rng.random() < _IMMUNOSTAINED_SHARE:
        return _as_immunostain(stains, labels, rng), labels
    return _as_h_and_e(stains, rng), labels


def _plain_crop(planes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random crop of (C, H, W) as float32, in any of the eight orientations."""
    row, col = rng.integers(np.subtract(planes.shape[1:], CROP_PX - 1))
    crop = planes[:, row : row + CROP_PX, col : col + CROP_PX]
    return _turned(torch.from_numpy(crop).float().numpy(), rng.integers(8))


def _turned(planes: np.ndarray, orientation: int | np.integer) -> np.ndarray:
    mirrored = planes[..., ::-1] if orientation >= 4 else planes
    return np.ascontiguousarray(np.rot90(mirrored, int(orientation), axes=(-2, -1)))


def _crop(
    planes: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same random crop of planes and labels. Some stay as sharp as they were."""
    height, width = labels.shape
    if min(height, width) >= CROP_PX and rng.random() > _WARPED_SHARE:
        row, col = rng.integers([height - CROP_PX + 1, width - CROP_PX + 1])
        place = np.s_[..., row : row + CROP_PX, col : col + CROP_PX]
        orientation = rng.integers(8)
        crop = torch.from_numpy(planes[place]).float().numpy()
        return _turned(crop, orientation), _turned(labels[place], orientation)
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    zooms = _LARGEST_ZOOM ** (rng.uniform(-0.8, 0.8) + rng.uniform(-0.3, 0.3, 2))
    zooms[0] *= rng.choice([-1, 1])
    half_sizes = CROP_PX / np.array([width, height])
    centre = rng.uniform(-1, 1, 2) * (1 - half_sizes).clip(0)
    span = np.linspace(-1, 1, CROP_PX, dtype=np.float32)
    steps = (half_sizes[:, None] * rotation * zooms).astype(np.float32)
    places = [span * across + span[:, None] * down for across, down in steps]
    grid = torch.from_numpy(np.stack(places, axis=-1) + centre.astype(np.float32))[None]
    source = torch.from_numpy(planes).float()[None]
    warped = functional.grid_sample(source, grid, align_corners=False)
    numbers = torch.from_numpy(labels).float()[None, None]
    numbers = functional.grid_sample(numbers, grid, "nearest", align_corners=False)
    return warped[0].numpy(), numbers[0, 0].int().numpy()


def _blurred(plane: np.ndarray, step_px: int = 1) -> np.ndarray:
    """Return a plane with each pixel mixed with those `step_px` away, along both axes."""
    down = 2 * plane
    down[step_px:] += plane[:-step_px]
    down[:-step_px] += plane[step_px:]
    across = 2 * down
    across[:, step_px:] += down[:, :-step_px]
    across[:, :-step_px] += down[:, step_px:]
    return across / 16


def _grain(rng: np.random.Generator) -> np.ndarray:
    """Return noise of about the size of chromatin's clumps, with a deviation near 1."""
    noise = rng.random((CROP_PX, CROP_PX), np.float32) - 0.5
    return 12 * _blurred(_blurred(noise))


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _colour(typical: Sequence[Sequence[float]], rng: np.random.Generator) -> np.ndarray:
    """Return a stain's unit vector: a mixture of typical ones, and a little off."""
    colour = rng.dirichlet([0.6] * len(typical)) @ np.array(typical) + rng.normal(0, 0.035, 3)
    return (colour / np.linalg.norm(colour)).astype(np.float32)


def _mixed(colours: Sequence[np.ndarray], amounts: Sequence[np.ndarray]) -> np.ndarray:
    """Return the density (3, side, side) of so much of each colour."""
    density = np.array(colours, np.float32).T @ np.reshape(amounts, (len(colours), -1))
    return density.reshape(3, CROP_PX, CROP_PX)


def _recoloured(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a photographed crop paler or darker, with other hues and more or less contrast."""
    mean = density.mean(axis=(1, 2)) + 0.02
    main_colour = mean / np.linalg.norm(mean)
    onto_main = np.outer(main_colour, main_colour)
    matrix = onto_main + _log_uniform(0.5, 1.6, rng) * (np.eye(3) - onto_main)
    matrix = np.diag(rng.lognormal(0, 0.1, 3)) @ (matrix + rng.normal(0, 0.04, (3, 3)))
    darkest = np.percentile(density[1, ::4, ::4], 98) + 0.3
    gain = _log_uniform(0.6, max(3.2 / darkest, 1.1), rng)
    return _mixed(list(gain * matrix.T), list(density))


def _on_ground(
    stains: np.ndarray, labels: np.ndarray, ground: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return bare nuclei in real tissue, and with cytoplasm or a clear space around them."""
    inside = _blurred((labels > 0).astype(np.float32))
    around = np.minimum(rng.uniform(1.5, 5) * _blurred(_blurred(_blurred(inside, 2), 3), 4), 1)
    ground = ground.copy()
    ground[0] *= rng.uniform(0.2, 1.2)
    style = rng.random()
    if style < 0.5:
        cytoplasm = around * (1 + rng.uniform(0.03, 0.3) * _grain(rng))
        ground *= 1 - rng.uniform(0, 0.8) * around
        ground += rng.uniform(0, (0.5, 0.7)).astype(np.float32)[:, None, None] * cytoplasm
    elif style < 0.62:
        ground *= 1 - rng.uniform(0.5, 1) * around
    displaced = rng.uniform((0.3, 0), (1, 0.8)).astype(np.float32)
    ground *= 1 - displaced[:, None, None] * inside
    return stains + ground


def _as_h_and_e(stains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    nuclear, counterstain = stains
    haematoxylin = _colour(_HAEMATOXYLIN_IN_H_AND_E, rng)
    eosin = _colour(_EOSIN, rng)
    # Cytoplasm takes up some haematoxylin, and nuclei some eosin.
    cytoplasm = eosin + rng.uniform(0, 1) ** 3 * (haematoxylin - eosin)
    chromatin = haematoxylin + 0.5 * rng.uniform(0, 1) ** 2 * (eosin - haematoxylin)
    strength = _log_uniform(0.55, 2.8, rng)
    colours = [strength * chromatin, strength * _log_uniform(0.2, 1.1, rng) * cytoplasm]
    haze = rng.uniform(0, 0.7) ** 2 * strength * cytoplasm
    return _mixed(colours, [nuclear, counterstain]) + haze[:, None, None]


def _as_immunostain(stains: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the tissue in haematoxylin alone, with DAB in some nuclei or around them."""
    nuclear, counterstain = stains.clip(0)
    count = labels.max() + 2  # The last entry is that of UNKNOWN.
    is_positive = rng.random(count) < rng.choice([0.1, 0.3, 0.6, 0.95])
    is_positive[[0, UNKNOWN]] = False
    dab_levels = _log_uniform(0.6, 3.5, rng) * rng.lognormal(-0.2, 0.65, count) * is_positive
    dab = _blurred(dab_levels.astype(np.float32)[labels])
    follows_chromatin = rng.uniform(0.3, 1)
    texture = 1 + follows_chromatin * (np.minimum(nuclear, 2) - 1)
    grain = _grain(rng)
    clumps = 2 * _blurred(_blurred(grain), 2)
    dab *= texture * np.exp(rng.uniform(0, 0.55) * grain + rng.uniform(0, 0.7) * clumps)
    inside = _blurred((labels != 0).astype(np.float32))
    blue = nuclear * (1 - rng.uniform(0, 0.8) * (1 - inside))
    blue *= 1 - rng.uniform(0, 0.9) * np.minimum(dab, 1)
    haematoxylin = _colour(_HAEMATOXYLIN_AS_COUNTERSTAIN, rng)
    brown = _colour(_DAB, rng)
    strength = _log_uniform(0.16, 1.9, rng)
    tint = rng.dirichlet([1, 0.5, 1]) @ np.array([haematoxylin, brown, [0.58] * 3])
    tissue = strength * _log_uniform(0.05, 0.45, rng) * tint
    if rng.random() < 0.12:  # A marker of the cytoplasm or the membrane.
        tissue = _log_uniform(0.2, 1.3, rng) * brown
        counterstain = counterstain * (1 - inside)
    return _mixed([strength * haematoxylin, tissue, brown], [blue, counterstain, dab])


def _cluttered(density: np.ndarray, labels: np.ndarray, clutter: np.ndarray) -> np.ndarray:
    """Return the crop with clutter between its nuclei, where it takes the tissue's place."""
    clutter = clutter * (1 - _blurred((labels != 0).astype(np.float32)))
    return density * (1 - 0.7 * np.minimum(clutter.max(axis=0), 1)) + clutter


def _photographed(density: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the colours of densities (N, 3, side, side), as various scanners would give them."""
    count = len(density)

    def drawn(low: float, high: float, channels: int = 1) -> Tensor:
        return torch.tensor(rng.uniform(low, high, (count, channels, 1, 1)), dtype=torch.float32)

    lamp = drawn(0, 1) ** 2 * (0.2 + drawn(-0.1, 0.1, channels=3))
    colours = (-density.clamp(min=0) - lamp).exp()
    flare = drawn(0, 0.4) ** 2
    colours += flare * (1 - colours) * 0.8
    soft = _soft(colours)
    # Below 0 this sharpens.
    colours = torch.lerp(colours, torch.lerp(soft, _soft(soft), drawn(0, 1)), drawn(-0.9, 1))
    # JPEG keeps the hue at half the resolution.
    hue = colours - colours.mean(1, keepdim=True)
    colours += drawn(-0.5, 1).clamp(min=0) * (_soft(hue) - hue)
    noise = torch.from_numpy(rng.random((count, 1, CROP_PX, CROP_PX), np.float32)) - 0.5
    return (colours + drawn(0, 0.28) ** 2 * noise).clamp(0, 1)


def _soft(planes: Tensor) -> Tensor:
    padded = functional.pad(planes, (1, 1, 1, 1), mode="replicate")
    down = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (down[..., :-2] + down[..., 2:]).add_(down[..., 1:-1], alpha=2).div_(16)
