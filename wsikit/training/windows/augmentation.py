"""Random changes to windows: drawn for a whole epoch at once, and applied a batch at a time."""

import io
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.special import ndtri
from torch.nn import functional

from wsikit.models.card import Preprocessing
from wsikit.stain.batches import restain
from wsikit.stain.macenko import REFERENCE
from wsikit.training.settings import Augmentation

# At a strength of 1, each stain's amount is multiplied by up to e to twice this power, either way,
# and each part of its unit colour vector moves by up to the second.
_STAIN_LOG_GAIN = 0.35
_STAIN_HUE_SHIFT = 0.12

# A border is a wavy line with glass beyond it. Its lengths are in half sides of the window, and its
# distance is from the middle. It stops short of the edges, so some tissue and some glass are left.
_BORDER_DISTANCE_RANGE = -0.85, 0.8
_NO_BORDER_DISTANCE = 9
_BORDER_WIDTH = 0.05
_WAVE_HEIGHT_RANGE = 0, 0.2
_WAVE_FREQUENCY_RANGE = 1, 6
_GLASS_SHADE_RANGE = 225, 252

# Gaps open where a sum of waves is highest. A window has one typical frequency, in radians for half
# of its side, so it gets one wide tear or many small holes. Waves that run alike make slits.
_GAP_WAVES = 8
_GAP_FREQUENCY_RANGE = 3, 30
_GAP_STRETCH_RANGE = 1, 5
_GAP_SHARE_RANGE = 0.03, 0.4
_GAP_EDGE = 0.3

# Scanners store their levels at a quality of about 70, and some as low as 30.
_JPEG_QUALITY_RANGE = 30, 90

# The narrowest blur that is drawn, as a share of the widest.
_MIN_BLUR_SHARE = 0.1
# Scanners sharpen as well as blur, so this share of the blurs are turned round.
_UNSHARP_SHARE = 1 / 3
_WARP_SETTINGS = {"flip", "mirror", "turn", "rotate", "shift", "zoom", "shear"}
# How much red, green and blue add to brightness (ITU-R BT.601).
_LUMA = np.array([0.299, 0.587, 0.114])


class Changes(NamedTuple):
    """What to do to each of some windows, with a row per window. An idle step is `None`."""

    stains: torch.Tensor
    """(N, 3, 3), in optical density: the normalisation, and then the change of stain."""
    warps: torch.Tensor | None = None
    """(N, 2, 3), as `affine_grid` takes them."""
    colours: torch.Tensor | None = None
    """(N, 3, 6), on a pixel's colour and the window's mean colour."""
    borders: torch.Tensor | None = None
    """(N, 6): where glass replaces the tissue. See `_draw_borders`."""
    blurs: torch.Tensor | None = None
    """(N, K): a kernel that runs along each axis in turn."""
    gaps: torch.Tensor | None = None
    """(N, waves, 5): where glass shows through the tissue. See `_draw_gaps`."""
    qualities: torch.Tensor | None = None
    """(N,): the quality of JPEG, or 0 for a window that is not compressed."""

    @property
    def mostly_glass(self) -> np.ndarray:
        """bool (N,): where the border has passed the window's middle."""
        if self.borders is None:
            return np.zeros(len(self.stains), bool)
        distances = self.borders[:, 0]
        return distances.numpy() < 0

    def to(self, device: torch.device) -> "Changes":
        return self._map(lambda step: step.to(device))

    def part(self, rows: slice) -> "Changes":
        return self._map(lambda step: step[rows])

    def apply(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the changed windows, as `Preprocessor.to_colours` returns unchanged ones.

        They go in as uint8 (N, H, W, 3), and come out as float32 (N, 3, H, W) from 0 to 1.
        """
        if self.gaps is not None:
            windows = _with_gaps(windows, self.gaps)
        if self.borders is not None:
            windows = _with_glass(windows, self.borders)
        images = restain(windows, self.stains)
        if self.colours is not None:
            images = _recoloured(images, self.colours)
        images = images.permute(0, 3, 1, 2)
        if self.blurs is not None:
            images = _filtered(images, self.blurs)
        if self.qualities is not None:
            images = _compressed(images, self.qualities)
        if self.warps is not None:
            images = _warped(images, self.warps)
        return images

    def _map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Changes":
        return Changes._make(None if step is None else convert(step) for step in self)


def draw_changes(
    amounts: Augmentation,
    stains: np.ndarray,
    preprocessing: Preprocessing,
    rng: np.random.Generator,
    relabels: bool = False,
) -> Changes:
    """Return random changes for windows whose normalising matrices are `stains` (N, 3, 3).

    Glass takes over half of a window only if the caller `relabels` those that are `mostly_glass`.
    """
    count = len(stains)
    warps = colours = borders = blurs = gaps = qualities = None
    if amounts.stain:
        basis = (preprocessing.stain_target or REFERENCE).basis
        stains = stains @ _draw_stains(amounts.stain, basis, count, rng)
    if amounts.fade:
        stains = stains * (1 - amounts.fade) ** rng.random((count, 1, 1))
    if any(amounts.model_dump(include=_WARP_SETTINGS).values()):
        warps = _draw_warps(amounts, preprocessing.read_px, count, rng)
    if amounts.colour:
        colours = _draw_colours(amounts.colour, count, rng)
    if amounts.glass:
        borders = _draw_borders(amounts.glass, relabels, count, rng)
    if amounts.blur:
        blurs = _draw_blurs(amounts.blur, count, rng)
    if amounts.sharpen:
        kernels = np.ones((count, 1)) if blurs is None else blurs
        blurs = _sharpened(kernels, amounts.sharpen, rng)
    if amounts.tears:
        gaps = _draw_gaps(amounts.tears, count, rng)
    if amounts.jpeg:
        qualities = rng.integers(*_JPEG_QUALITY_RANGE, count, endpoint=True)
        qualities[rng.random(count) >= amounts.jpeg] = 0
    steps = stains, warps, colours, borders, blurs, gaps, qualities
    return Changes._make(
        None if step is None else torch.tensor(step, dtype=torch.float32) for step in steps
    )


def _draw_stains(
    strength: float, basis: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return matrices (N, 3, 3) on optical density that vary the stains' amounts and hues.

    Amounts vary for each stain (Tellez et al., IEEE TMI 2018), and for all together.
    """
    stain_gains = rng.uniform(-1, 1, (count, 3, 1))
    shared_gains = rng.uniform(-1, 1, (count, 1, 1))
    gains = np.exp((stain_gains + shared_gains) * _STAIN_LOG_GAIN * strength)
    hues = basis + rng.uniform(-1, 1, (count, 3, 3)) * _STAIN_HUE_SHIFT * strength
    hues /= np.linalg.norm(hues, axis=2, keepdims=True)
    return np.linalg.inv(basis) @ (gains * hues)


def _draw_warps(
    amounts: Augmentation, size_px: tuple[int, int], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return affine maps (N, 2, 3) that turn, shear, zoom, flip and shift."""
    angles = np.radians(rng.uniform(-1, 1, count) * amounts.rotate)
    if amounts.turn:
        turns = 4 if size_px[0] == size_px[1] else 2
        angles += rng.integers(turns, size=count) * 2 * np.pi / turns
    cos = np.cos(angles)
    sin = np.sin(angles)
    linear = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)

    shears = np.tan(np.radians(rng.uniform(-1, 1, (count, 1)) * amounts.shear))
    linear[:, 0] += shears * linear[:, 1]
    linear *= 1 + rng.uniform(-1, 1, (count, 1, 1)) * amounts.zoom
    may_flip = [amounts.flip or amounts.mirror, amounts.flip]  # Along x, and along y.
    is_flipped = (rng.random((count, 2)) < 0.5) & may_flip
    linear[is_flipped] *= -1

    # The grid runs from -1 to 1 along both sides. That would skew an oblong window, and it makes
    # a shift by a whole side 2.
    linear *= np.outer(np.reciprocal(size_px, dtype=float), size_px)
    shifts = rng.uniform(-2, 2, (count, 2, 1)) * amounts.shift
    return np.concatenate([linear, shifts], axis=2)


def _draw_colours(amount: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return matrices (N, 3, 6) that vary brightness, contrast, saturation, hue and tint."""
    brightness, contrast, saturation = 1 + rng.uniform(-1, 1, (3, count, 1, 1)) * amount
    angle = rng.uniform(-1, 1, (count, 1, 1)) * amount * np.pi / 2
    # The hue turns about the axis of the greys, by Rodrigues' formula.
    about_grey = np.cross(np.eye(3), np.ones(3) / np.sqrt(3))
    turn_hue = np.cos(angle) * np.eye(3) + np.sin(angle) * about_grey + (1 - np.cos(angle)) / 3
    to_grey = np.tile(_LUMA, (3, 1))
    saturate = saturation * np.eye(3) + (1 - saturation) * to_grey

    from_pixel = contrast * (turn_hue @ saturate)
    from_window_mean = (1 - contrast) * to_grey
    tint = 1 + rng.uniform(-0.5, 0.5, (count, 3, 1)) * amount
    return brightness * tint * np.concatenate([from_pixel, from_window_mean], axis=2)


def _draw_blurs(deviation_px: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return kernels (N, K): Gaussians, some turned into the unsharp mask that undoes them."""
    reach_px = math.ceil(2 * deviation_px)
    offsets = np.arange(-reach_px, reach_px + 1)
    width_shares = rng.uniform(_MIN_BLUR_SHARE, 1, (count, 1))
    gaussians = np.exp(-0.5 * (offsets / width_shares / deviation_px) ** 2)
    gaussians /= gaussians.sum(axis=1, keepdims=True)
    identity = np.where(offsets == 0, 1.0, 0.0)
    unsharp_masks = 1.5 * identity - 0.5 * gaussians
    return np.where(rng.random((count, 1)) < _UNSHARP_SHARE, unsharp_masks, gaussians)


def _sharpened(kernels: np.ndarray, most: float, rng: np.random.Generator) -> np.ndarray:
    """Return the kernels two entries wider, less a random share of their second differences."""
    padded = np.pad(kernels, [(0, 0), (2, 2)])
    shares = rng.uniform(0, most, (len(kernels), 1))
    return padded[:, 1:-1] - shares * np.diff(padded, n=2)


def _draw_borders(
    share: float, past_middle: bool, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a wavy line across `share` of the windows, as `_with_glass` takes them: (N, 6).

    Labelled tiles come from inside the tissue. A model that never saw its edge takes that for fat.
    """
    nearest, farthest = _BORDER_DISTANCE_RANGE
    has_border = rng.random(count) < share
    distance = rng.uniform(nearest if past_middle else 0, farthest, count)
    distance[~has_border] = _NO_BORDER_DISTANCE
    direction, phase = rng.uniform(0, 2 * np.pi, (2, count))
    height = rng.uniform(*_WAVE_HEIGHT_RANGE, count)
    frequency = rng.uniform(*_WAVE_FREQUENCY_RANGE, count)
    shade = rng.uniform(*_GLASS_SHADE_RANGE, count)
    return np.column_stack([distance, direction, phase, height, frequency, shade])


def _draw_gaps(share: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the waves (N, waves, 5) that open gaps in `share` of the windows.

    A wave has its frequencies along x and y and its phase. Then come the window's own values: the
    height above which the sum of its waves is glass, and the shade of that glass.
    """
    shape = count, _GAP_WAVES
    lowest, highest = np.log(_GAP_FREQUENCY_RANGE)
    typical_frequency = np.exp(rng.uniform(lowest, highest, (count, 1)))
    stretch = rng.uniform(*_GAP_STRETCH_RANGE, (count, 1))
    across = rng.normal(0, typical_frequency, shape)
    along = rng.normal(0, typical_frequency / stretch, shape)
    direction = rng.uniform(0, np.pi, (count, 1))
    along_x = across * np.cos(direction) - along * np.sin(direction)
    along_y = across * np.sin(direction) + along * np.cos(direction)
    phases = rng.uniform(0, 2 * np.pi, shape)

    open_shares = rng.uniform(*_GAP_SHARE_RANGE, (count, 1))
    open_shares[rng.random(count) >= share] = 0
    height = -ndtri(open_shares)  # The sum of the waves is close to normal.
    shade = rng.uniform(*_GLASS_SHADE_RANGE, (count, 1))
    return np.stack(np.broadcast_arrays(along_x, along_y, phases, height, shade), axis=2)


def _with_gaps(windows: torch.Tensor, gaps: torch.Tensor) -> torch.Tensor:
    """Return uint8 windows (N, H, W, 3) with plain glass in their gaps."""
    along_x, along_y, phases, height, shade = gaps[..., None, None].unbind(2)
    x, y = _coordinates(windows)
    waves = (x * along_x + y * along_y + phases).sin()
    standardised_sum = waves.sum(1) / math.sqrt(_GAP_WAVES / 2)
    glass = ((standardised_sum - height[:, 0]) / _GAP_EDGE + 0.5).clamp_(0, 1)
    return _covered(windows, glass, shade[:, 0])


def _with_glass(windows: torch.Tensor, borders: torch.Tensor) -> torch.Tensor:
    """Return uint8 windows (N, H, W, 3) with plain glass beyond their borders."""
    distance, direction, phase, height, frequency, shade = borders.T[..., None, None]
    x, y = _coordinates(windows)
    across = x * direction.cos() + y * direction.sin()
    along = x * direction.sin() - y * direction.cos()
    beyond = across - distance - height * (frequency * along + phase).sin()
    glass = (beyond / _BORDER_WIDTH).clamp_(0, 1)
    return _covered(windows, glass, shade)


def _coordinates(windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return x (W,) and y (H, 1) of the pixels of windows (N, H, W, 3), from -1 to 1."""
    x = torch.linspace(-1, 1, windows.shape[2], device=windows.device)
    y = torch.linspace(-1, 1, windows.shape[1], device=windows.device)
    return x, y[:, None]


def _covered(windows: torch.Tensor, glass: torch.Tensor, shade: torch.Tensor) -> torch.Tensor:
    """Return uint8 windows in which a grey `shade` has each pixel's share `glass` (N, H, W)."""
    return torch.lerp(windows.float(), shade[..., None], glass[..., None]).round_().byte()


def _recoloured(images: torch.Tensor, colours: torch.Tensor) -> torch.Tensor:
    """Return images (N, H, W, 3) with each one's matrix (3, 6) applied to its colours."""
    pixels = images.flatten(1, 2)
    from_pixel, from_window_mean = colours.mT.split(3, dim=1)
    offset = pixels.mean(1, keepdim=True) @ from_window_mean
    return torch.baddbmm(offset, pixels, from_pixel).clamp_(0, 1).view_as(images)


def _filtered(images: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
    """Return images (N, 3, H, W) with each one's own kernel run along its rows and its columns."""
    margin_px = kernels.shape[1] // 2
    padded = functional.pad(images, [margin_px] * 4, "replicate")
    # With the images in the place of channels, a grouped convolution gives each its own kernel.
    planes = padded.transpose(0, 1)
    planes = functional.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = functional.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return planes.transpose(0, 1).clamp(0, 1)


def _compressed(images: torch.Tensor, qualities: torch.Tensor) -> torch.Tensor:
    """Return images (N, 3, H, W) as they are after JPEG, with colour at half the resolution."""
    pixels = images.mul(255).round_().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    for index, quality in enumerate(qualities.int().tolist()):
        if quality:
            file = io.BytesIO()
            Image.fromarray(pixels[index]).save(file, "JPEG", quality=quality, subsampling="4:2:0")
            pixels[index] = Image.open(file)
    return torch.from_numpy(pixels).to(images.device).permute(0, 3, 1, 2) / 255


def _warped(images: torch.Tensor, warps: torch.Tensor) -> torch.Tensor:
    """Return images (N, 3, H, W) under their affine maps."""
    grid = functional.affine_grid(warps, list(images.shape), align_corners=False)
    # Reflected, because a blank corner would look like glass.
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
