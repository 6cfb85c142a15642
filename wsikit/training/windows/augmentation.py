"""Random changes to windows: drawn for a whole epoch at once, and applied a batch at a time."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from wsikit.models.card import Preprocessing
from wsikit.stain.batches import restain
from wsikit.stain.macenko import REFERENCE
from wsikit.training.settings import Augmentation

_STAIN_LOG_GAIN = 0.35
_STAIN_HUE = 0.12
_BORDER_REACH = 0.85
_GLASS_SHADES = 225, 252
_BORDER_WIDTH = 0.05
_WARPS = {"flip", "mirror", "turn", "rotate", "shift", "zoom", "shear"}
_LUMA = np.array([0.299, 0.587, 0.114])


class Changes(NamedTuple):
    """A row per window. A step that would change nothing is `None`."""

    stains: torch.Tensor
    """(N, 3, 3), in optical density: the normalisation, and then the change of stain."""
    warps: torch.Tensor | None = None
    """(N, 2, 3), as `affine_grid` takes them."""
    colours: torch.Tensor | None = None
    """(N, 3, 6), on a pixel's colour and the window's mean colour."""
    borders: torch.Tensor | None = None
    """(N, 6): where glass replaces the tissue. See `_borders`."""
    blurs: torch.Tensor | None = None
    """(N, K): a kernel that runs along each axis in turn."""

    @property
    def mostly_glass(self) -> np.ndarray:
        """bool (N,): where the border has passed the window's middle."""
        if self.borders is None:
            return np.zeros(len(self.stains), bool)
        return self.borders[:, 0].numpy() < 0

    def to(self, device: torch.device) -> "Changes":
        return Changes._make(each if each is None else each.to(device) for each in self)

    def part(self, rows: slice) -> "Changes":
        return Changes._make(each if each is None else each[rows] for each in self)

    def apply(self, windows: torch.Tensor) -> torch.Tensor:
        """uint8 (N, H, W, 3) to float32 (N, 3, H, W) in 0 to 1, as `Preprocessor.to_colours`."""
        if self.borders is not None:
            windows = _with_glass(windows, self.borders)
        images = restain(windows, self.stains)
        if self.colours is not None:
            pixels, mixing = images.flatten(1, 2), self.colours.mT
            offset = pixels.mean(1, keepdim=True) @ mixing[:, 3:]
            images = torch.baddbmm(offset, pixels, mixing[:, :3]).clamp_(0, 1).view_as(images)
        images = images.permute(0, 3, 1, 2)
        if self.blurs is not None:
            images = _filtered(images, self.blurs)
        if self.warps is None:
            return images
        grid = functional.affine_grid(self.warps, list(images.shape), align_corners=False)
        # Reflected, because a blank corner would look like glass.
        return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def draw_changes(
    amounts: Augmentation,
    stains: np.ndarray,
    preprocessing: Preprocessing,
    rng: np.random.Generator,
    relabels: bool = False,
) -> Changes:
    """Changes for windows whose normalising matrices are `stains` (N, 3, 3).

    Glass takes over half of a window only if the caller `relabels` those that are `mostly_glass`.
    """
    count = len(stains)
    if amounts.stain:
        basis = (preprocessing.stain_target or REFERENCE).basis
        stains = stains @ _stains(amounts.stain, basis, count, rng)
    if amounts.fade:
        stains = stains * (1 - amounts.fade) ** rng.random((count, 1, 1))
    warped = any(amounts.model_dump(include=_WARPS).values())
    warps = _warps(amounts, preprocessing.read_px, count, rng) if warped else None
    colours = _colours(amounts.colour, count, rng) if amounts.colour else None
    borders = _borders(amounts.glass, relabels, count, rng) if amounts.glass else None
    blurs = _blurs(amounts.blur, count, rng) if amounts.blur else None
    if amounts.sharpen:
        blurs = _sharpened(np.ones((count, 1)) if blurs is None else blurs, amounts.sharpen, rng)
    return Changes._make(
        each if each is None else torch.tensor(each, dtype=torch.float32)
        for each in (stains, warps, colours, borders, blurs)
    )


def _stains(strength: float, basis: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Vary each stain's amount (Tellez et al., IEEE TMI 2018), both together, and their hues."""
    gains = rng.uniform(-1, 1, (count, 3, 1)) + rng.uniform(-1, 1, (count, 1, 1))
    hues = basis + rng.uniform(-1, 1, (count, 3, 3)) * _STAIN_HUE * strength
    hues /= np.linalg.norm(hues, axis=2, keepdims=True)
    return np.linalg.inv(basis) @ (np.exp(gains * _STAIN_LOG_GAIN * strength) * hues)


def _warps(
    amounts: Augmentation, size_px: tuple[int, int], count: int, rng: np.random.Generator
) -> np.ndarray:
    angles = np.radians(rng.uniform(-1, 1, count) * amounts.rotate)
    if amounts.turn:
        turns = 4 if size_px[0] == size_px[1] else 2
        angles += rng.integers(turns, size=count) * 2 * np.pi / turns
    cos, sin = np.cos(angles), np.sin(angles)
    linear = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    shears = np.tan(np.radians(rng.uniform(-1, 1, (count, 1)) * amounts.shear))
    linear[:, 0] += shears * linear[:, 1]
    linear *= 1 + rng.uniform(-1, 1, (count, 1, 1)) * amounts.zoom
    flipped = (rng.random((count, 2)) < 0.5) & [amounts.flip or amounts.mirror, amounts.flip]
    linear[flipped] *= -1
    # The grid runs from -1 to 1 along both sides, which would skew an oblong window.
    linear *= np.outer(np.reciprocal(size_px, dtype=float), size_px)
    shifts = rng.uniform(-2, 2, (count, 2, 1)) * amounts.shift
    return np.concatenate([linear, shifts], axis=2)


def _colours(amount: float, count: int, rng: np.random.Generator) -> np.ndarray:
    brightness, contrast, saturation = 1 + rng.uniform(-1, 1, (3, count, 1, 1)) * amount
    hue = rng.uniform(-1, 1, (count, 1, 1)) * amount * np.pi / 2
    about_grey = np.cross(np.eye(3), np.ones(3) / np.sqrt(3))
    turned = np.cos(hue) * np.eye(3) + np.sin(hue) * about_grey + (1 - np.cos(hue)) / 3
    grey = np.tile(_LUMA, (3, 1))
    mixed = turned @ (saturation * np.eye(3) + (1 - saturation) * grey)
    lamp = brightness * (1 + rng.uniform(-0.5, 0.5, (count, 3, 1)) * amount)
    return lamp * np.concatenate([contrast * mixed, (1 - contrast) * grey], axis=2)


def _blurs(deviation_px: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussians, of which a third are turned into the unsharp mask that undoes them."""
    reach = math.ceil(2 * deviation_px)
    offsets = np.arange(-reach, reach + 1)
    kernels = np.exp(-0.5 * (offsets / rng.uniform(0.1, 1, (count, 1)) / deviation_px) ** 2)
    kernels /= kernels.sum(1, keepdims=True)
    return np.where(rng.random((count, 1)) < 1 / 3, 1.5 * (offsets == 0) - kernels / 2, kernels)


def _sharpened(kernels: np.ndarray, most: float, rng: np.random.Generator) -> np.ndarray:
    padded = np.pad(kernels, [(0, 0), (2, 2)])
    return padded[:, 1:-1] - rng.uniform(0, most, (len(kernels), 1)) * np.diff(padded, 2)


def _filtered(images: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
    planes = functional.pad(images, [kernels.shape[1] // 2] * 4, "replicate").transpose(0, 1)
    for kernel in (kernels[:, None, None], kernels[:, None, :, None]):
        planes = functional.conv2d(planes, kernel, groups=len(kernels))
    return planes.transpose(0, 1).clamp(0, 1)


def _borders(share: float, past_middle: bool, count: int, rng: np.random.Generator) -> np.ndarray:
    """A wavy line across `share` of the windows, as `_with_glass` takes it. Sides run from -1 to 1.

    Labelled tiles come from inside the tissue. A model that never saw its edge takes that for fat.
    """
    nearest = -_BORDER_REACH if past_middle else 0
    distance = np.where(rng.random(count) < share, rng.uniform(nearest, 0.8, count), 9)
    direction, phase = rng.uniform(0, 2 * np.pi, (2, count))
    height, frequency = rng.uniform(0, 0.2, count), rng.uniform(1, 6, count)
    shade = rng.uniform(*_GLASS_SHADES, count)
    return np.column_stack([distance, direction, phase, height, frequency, shade])


def _with_glass(windows: torch.Tensor, borders: torch.Tensor) -> torch.Tensor:
    distance, direction, phase, height, frequency, shade = borders.T[..., None, None]
    y, x = (torch.linspace(-1, 1, side, device=windows.device) for side in windows.shape[1:3])
    across = x * direction.cos() + y[:, None] * direction.sin()
    along = x * direction.sin() - y[:, None] * direction.cos()
    beyond = across - distance - height * (frequency * along + phase).sin()
    glass = (beyond / _BORDER_WIDTH).clamp_(0, 1)
    return torch.lerp(windows.float(), shade[..., None], glass[..., None]).round_().byte()
