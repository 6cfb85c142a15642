"""Made-up tissue: real nuclei, reshaped and packed as they lie in tumours, glands and stroma.

Public fields hold few crowded or vesicular nuclei, which are the hard ones in real sections.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from wsikit.training.nuclei.layers import Layers

SCENE_PX = 160
_CUTOUT_PX = 24
# A cutout and a sprite span this many of the nucleus's radii, each way from its centre.
_CUTOUT_RADII = 1.5
_SPRITE_PX = 56
_LEAST_CUTOUT_AREA_PX = 70
_MOST_CUTOUTS_A_FIELD = 30
_TRIES_A_NUCLEUS = 6


def cut_out_nuclei(fields: Iterable[Layers], rng: np.random.Generator) -> torch.Tensor:
    """Return whole nuclei, each stretched to a disc, as (N, 2, side, side): stain and mask."""
    span = np.linspace(-_CUTOUT_RADII, _CUTOUT_RADII, _CUTOUT_PX)
    disc = np.stack(np.meshgrid(span, span, indexing="ij")).reshape(2, -1)
    cutouts = []
    for layers in fields:
        labels = layers.labels
        stain = layers.stains[0].astype(np.float32)
        areas = np.bincount(labels[labels > 0], minlength=1)
        on_edge = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
        whole = np.setdiff1d(np.flatnonzero(areas >= _LEAST_CUTOUT_AREA_PX), on_edge)
        for number in rng.permutation(whole)[:_MOST_CUTOUTS_A_FIELD]:
            is_inside = labels == number
            points = np.argwhere(is_inside).T
            variances, axes = np.linalg.eigh(np.cov(points))
            # An ellipse's radii are twice its deviations.
            places = (axes * 2 * np.sqrt(variances.clip(1))) @ disc + points.mean(1)[:, None]
            amount = ndimage.map_coordinates(stain, places, order=1)
            mask = ndimage.map_coordinates(is_inside, places, np.float32, order=1)
            amount /= max(stain[is_inside].mean(), 0.1)
            cutouts.append(np.stack([amount.clip(0, 3), mask]))
    return torch.tensor(np.array(cutouts, np.float32)).view(-1, 2, _CUTOUT_PX, _CUTOUT_PX)


def smooth_noise(shape: tuple[int, ...], sigma_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return noise with a deviation of 1, which is smooth along the last two axes."""
    noise = rng.standard_normal(shape, np.float32)
    noise = ndimage.gaussian_filter(noise, sigma_px, mode="wrap", axes=(-2, -1), truncate=2.5)
    return noise / noise.std()


def make_scene(cutouts: torch.Tensor, rng: np.random.Generator) -> Layers:
    """Return a field of one main kind of nucleus, with lymphocytes and spindle cells among them."""
    radius_px = np.exp(rng.uniform(np.log(4.2), np.log(15)))
    elongation = 1.1 + rng.exponential(0.45)
    cover = rng.choice([0.12, 0.25, 0.45, 0.7])
    count = int(cover * SCENE_PX**2 / (np.pi * radius_px**2)) + 4
    radii = radius_px * rng.lognormal(0, rng.uniform(0.08, 0.3), count)
    elongations = elongation * rng.lognormal(0, 0.2, count)
    hollowness = (rng.uniform(-0.5, 0.9) + rng.normal(0, 0.15, count)).clip(0, 0.92)
    strengths = rng.lognormal(0, rng.uniform(0.1, 0.35), count)

    kinds = rng.random(count)
    is_lymphocyte = kinds < rng.uniform(0, 0.3)
    radii[is_lymphocyte] = rng.uniform(3, 5.5, is_lymphocyte.sum())
    elongations[is_lymphocyte] = 1.15
    is_spindle = kinds > 1 - rng.uniform(0, 0.25)
    radii[is_spindle] = rng.uniform(3, 6.5, is_spindle.sum())
    elongations[is_spindle] = rng.uniform(2, 5.5, is_spindle.sum())
    hollowness[is_lymphocyte | is_spindle] *= 0.3
    strengths[is_lymphocyte] *= rng.uniform(1.1, 1.9)

    angles = rng.uniform(0, np.pi) + rng.normal(0, rng.choice([0.2, 0.5, 3]), count)
    stains, masks = _sprites(cutouts, radii, elongations, angles, hollowness, rng)
    return _packed(stains * strengths[:, None, None].astype(np.float32), masks, rng)


def _sprites(
    cutouts: torch.Tensor,
    radii: np.ndarray,
    elongations: np.ndarray,
    angles: np.ndarray,
    hollowness: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stain and the mask of nuclei with these shapes, each as (N, side, side)."""
    count = len(radii)
    long_radii = (radii * np.sqrt(elongations)).clip(max=0.42 * _SPRITE_PX)
    short_radii = (radii / np.sqrt(elongations)).clip(min=1.6)
    side_px = min(2 * int(1.25 * long_radii.max()) + 4, _SPRITE_PX)
    along = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(count)])
    across = np.column_stack([-np.sin(angles), np.cos(angles), np.zeros(count)])
    to_cutout = np.stack([along / long_radii[:, None], across / short_radii[:, None]], axis=1)
    to_cutout *= side_px / 2 / _CUTOUT_RADII
    grid = functional.affine_grid(
        torch.tensor(to_cutout).float(), [count, 2, side_px, side_px], align_corners=False
    )
    chosen = cutouts[rng.integers(len(cutouts), size=count)]
    stains, covers = (
        functional.grid_sample(chosen, grid, align_corners=False).numpy().swapaxes(0, 1)
    )
    masks = covers > 0.5

    # A vesicular nucleus has its chromatin at the membrane, in specks and in a nucleolus.
    depth = ndimage.gaussian_filter(masks.astype(np.float32), rng.uniform(0.8, 1.5), axes=(1, 2))
    rim = (2.6 * (1 - depth)).clip(0, 1) * (1 + 0.3 * smooth_noise(masks.shape, 2, rng))
    specks = smooth_noise(masks.shape, rng.uniform(0.5, 1.1), rng)
    rows, cols = np.ogrid[:side_px, :side_px]
    places = side_px / 2 + rng.normal(0, 0.3, (2, count)) * short_radii
    row_places, col_places = places[..., None, None]
    squared_px = ((rows - row_places) ** 2 + (cols - col_places) ** 2).astype(np.float32)
    nucleolus = np.exp(-squared_px / rng.uniform(1.5, 6)) * (rng.random((count, 1, 1)) < 0.6)
    vesicular = 1.3 * rim + 0.5 * (specks - 0.6).clip(0) + rng.uniform(0, 2) * nucleolus
    share = hollowness[:, None, None].astype(np.float32)
    solid = stains * (1 + rng.uniform(0, 0.22) * specks)
    edges = ndimage.gaussian_filter(masks.astype(np.float32), 0.5, axes=(1, 2))
    return edges * ((1 - share) * solid + share * vesicular), masks


def _packed(stains: np.ndarray, masks: np.ndarray, rng: np.random.Generator) -> Layers:
    """Return a scene with as many of the sprites as find room. Neighbours may overlap a little."""
    side_px = masks.shape[1]
    canvas_px = SCENE_PX + 2 * side_px
    stain = np.zeros((canvas_px, canvas_px), np.float32)
    labels = np.zeros((canvas_px, canvas_px), np.int32)
    nests = smooth_noise((SCENE_PX, SCENE_PX), 14, rng) > rng.uniform(-2.5, 0.3)
    centres = np.argwhere(nests) + side_px // 2
    allowed_overlap = rng.choice([0, 0.05, 0.12, 0.2])
    for number, (sprite, mask) in enumerate(zip(stains, masks, strict=True), 1):
        most_shared_px = allowed_overlap * np.count_nonzero(mask)
        for row, col in centres[rng.integers(len(centres), size=_TRIES_A_NUCLEUS)]:
            place = np.s_[row : row + side_px, col : col + side_px]
            if np.count_nonzero(labels[place][mask]) <= most_shared_px:
                labels[place][mask] = number
                stain[place] += sprite - 0.6 * np.minimum(stain[place], sprite)
                break
    inner = np.s_[side_px:-side_px, side_px:-side_px]
    layers = np.stack([stain[inner], np.zeros_like(stain[inner])])
    return Layers(layers.astype(np.float16), labels[inner].copy())


def make_clutter(rng: np.random.Generator) -> np.ndarray:
    """Return the optical density (3, side, side) of red cells, pigment or ink: never nuclei."""
    shape = SCENE_PX, SCENE_PX
    kind = rng.choice(["red cells", "pigment", "ink"], p=[0.35, 0.4, 0.25])
    if kind == "red cells":
        amount = _red_cells(rng) * rng.uniform(0.7, 2.2)
        colour = np.array([rng.uniform(0.03, 0.25), 0.85, rng.uniform(0.35, 0.7)])
    elif kind == "pigment":
        clumps = smooth_noise(shape, rng.uniform(2.5, 7), rng) - rng.uniform(0.7, 1.7)
        grains = smooth_noise(shape, rng.uniform(0.5, 1), rng) - rng.uniform(-0.2, 0.9)
        amount = (2 * clumps).clip(0, 1) * (grains.clip(0, 1.5) + rng.uniform(0, 0.2))
        amount *= rng.uniform(1, 4)
        brownness = rng.choice([0, rng.uniform(0.1, 0.35)], p=[0.35, 0.65])
        colour = np.array([0.58 - brownness, 0.58, 0.58 + brownness])
    else:
        ragged = smooth_noise(shape, rng.uniform(5, 16), rng)
        ragged += rng.uniform(0.05, 0.4) * smooth_noise(shape, rng.uniform(0.7, 2), rng)
        amount = (rng.uniform(1, 6) * (ragged - rng.uniform(0.3, 1.4))).clip(0, 1)
        amount *= rng.uniform(0.6, 4)
        inks = [(0.58, 0.58, 0.58), (0.85, 0.25, 0.45), (0.85, 0.45, 0.12), (0.1, 0.75, 0.65)]
        colour = rng.choice(inks) + rng.normal(0, 0.04, 3)
    return (colour[:, None, None] * amount).astype(np.float16)


def _red_cells(rng: np.random.Generator) -> np.ndarray:
    """Return discs of about 6 µm with pale centres, alone and in pools, and some seen edge on."""
    pools = smooth_noise((SCENE_PX, SCENE_PX), 10, rng) > rng.uniform(-0.5, 1.2)
    centres = rng.permutation(np.argwhere(pools))[: pools.sum() // rng.integers(90, 400)]
    rows, cols = np.mgrid[-8:9, -8:9]
    amount = np.zeros((SCENE_PX + 16, SCENE_PX + 16), np.float32)
    for row, col in centres:
        angle = rng.uniform(0, np.pi)
        along = rows * np.cos(angle) + cols * np.sin(angle)
        across = (cols * np.cos(angle) - rows * np.sin(angle)) * rng.uniform(1, 2)
        distance_px = np.hypot(along, across)
        disc = (rng.uniform(4.5, 7) - distance_px).clip(0, 1)
        disc *= 1 - rng.uniform(0, 0.6) * np.exp(-(distance_px**2) / 8)
        place = amount[row : row + 17, col : col + 17]
        np.maximum(place, disc * rng.uniform(0.7, 1.1), out=place)
    return amount[8:-8, 8:-8]
