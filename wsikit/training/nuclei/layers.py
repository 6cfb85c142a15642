"""A field taken apart into its stains, so that training can put it together in other ways."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from wsikit.stain.macenko import UnfittableError, fit_macenko, optical_density

UNKNOWN = -1
"""The label of a pixel that may or may not lie in a nucleus. Nothing is learnt from it."""

# Below this share of the nuclei's density, what lies between them counts as unstained.
_BARE_SHARE = 0.2
# A field in which more of the nuclei's pixels are brown is an immunostain.
_BROWN_SHARE = 0.05
_LEAST_NUCLEAR_PX = 50
_USUAL_NUCLEAR_DENSITY = 0.6
_PATCH_SHIFTS_PX = (0, 23), (29, 0), (-19, -31), (41, -17), (-47, 37), (13, 59)


@dataclass(frozen=True, eq=False)
class Field:
    """A picture at the network's resolution, with its nuclei."""

    pixels: np.ndarray
    """uint8 (H, W, 3) in brightfield, or (H, W) in fluorescence."""
    labels: np.ndarray
    """int32 (H, W): 0 outside nuclei, a number for each, and `UNKNOWN`."""


@dataclass(frozen=True, eq=False)
class Layers:
    """A field as amounts of stain."""

    stains: np.ndarray
    """float16 (2, H, W): the nuclear stain, about 1 in a nucleus, and the counterstain."""
    labels: np.ndarray
    density: np.ndarray | None = None
    """float16 (3, H, W): the optical density as it was photographed, if it was."""
    is_bare: bool = True
    """Whether nothing but nuclei is stained, so that other tissue can be laid under them."""


def take_apart(field: Field) -> Layers:
    """Return the layers of a field in H&E, an immunostain, a nuclear stain or fluorescence."""
    is_nuclear = field.labels > 0
    if field.pixels.ndim == 2:
        brightness = field.pixels - np.percentile(field.pixels, 20)
        return Layers(_one_stain(brightness, is_nuclear), field.labels)
    density = optical_density(field.pixels)
    photographed = density.transpose(2, 0, 1).astype(np.float16)
    above_glass = density - np.percentile(density[::2, ::2], 2, axis=(0, 1))
    darkness = above_glass.mean(axis=2)
    nuclear_density = _nuclear_level(darkness, is_nuclear)
    is_brown = above_glass[..., 2] > above_glass[..., 1]
    is_immunostain = (is_brown & is_nuclear).sum() > _BROWN_SHARE * is_nuclear.sum()
    is_bare = np.percentile(darkness[~is_nuclear], 60) < _BARE_SHARE * nuclear_density
    stains = _one_stain(darkness, is_nuclear)
    if not (is_bare or is_immunostain):
        stains = _two_stains(field.pixels, above_glass, is_nuclear, otherwise=stains)
    return Layers(stains, field.labels, photographed, bool(is_bare))


def without_nuclei(layers: Layers) -> Layers:
    """Return the tissue alone. Each nucleus is painted over with tissue from nearby."""
    is_hole = ndimage.binary_dilation(layers.labels != 0, iterations=2)
    stains = layers.stains.astype(np.float32)
    is_tissue = ~is_hole
    patches = np.empty_like(stains)
    patches[:] = np.median(stains[:, is_tissue], axis=1)[:, None, None] if is_tissue.any() else 0
    for shift in _PATCH_SHIFTS_PX:
        is_usable = np.roll(is_tissue, shift, axis=(0, 1))
        np.copyto(patches, np.roll(stains, shift, axis=(1, 2)), where=is_usable)
    cover = np.minimum(1.6 * ndimage.gaussian_filter(is_hole.astype(np.float32), 1.2), 1)
    painted = stains + cover * (patches - stains)
    return Layers(painted.astype(np.float16), np.zeros_like(layers.labels), is_bare=False)


def _nuclear_level(amount: np.ndarray, is_nuclear: np.ndarray) -> float:
    """Return how much of something a typical nucleus has."""
    if is_nuclear.sum() < _LEAST_NUCLEAR_PX:
        return max(float(amount.max()), _USUAL_NUCLEAR_DENSITY)
    return max(float(np.percentile(amount[is_nuclear], 60)), 0.05)


def _one_stain(amount: np.ndarray, is_nuclear: np.ndarray) -> np.ndarray:
    nuclear = amount / _nuclear_level(amount, is_nuclear)
    return np.stack([nuclear, np.zeros_like(nuclear)]).astype(np.float16)


def _two_stains(
    pixels: np.ndarray, density: np.ndarray, is_nuclear: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    """Return haematoxylin, about 1 in nuclei, and eosin, about 1 where it is strong."""
    try:
        fit = fit_macenko(pixels[::2, ::2])
    except UnfittableError:
        return otherwise
    amounts = density @ np.linalg.pinv(fit.basis[:2]).astype(np.float32)
    haematoxylin, eosin = amounts.transpose(2, 0, 1)
    nuclear_level = _nuclear_level(haematoxylin, is_nuclear)
    eosin_level = max(np.percentile(eosin[::2, ::2], 90), nuclear_level / 3)
    return np.stack([haematoxylin / nuclear_level, eosin / eosin_level]).astype(np.float16)
