"""Made-up H&E pixels and slides, for the demo, benchmarks and tests. None of it is real tissue."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import tifffile
from PIL import Image
from scipy import ndimage

from wsikit.files.atomic import replacing

KINDS = ("glass", "fat", "stroma", "tumor", "lymphocytes")
STAINS = np.array([[0.650, 0.704, 0.286], [0.216, 0.801, 0.558]])
"""Optical density in red, green and blue of a unit of haematoxylin and of eosin."""


class _Look(NamedTuple):
    """How a kind of tissue looks: its nuclei, and the amounts of stain between them."""

    nuclei_per_1000_um2: float
    radius_um: float
    haematoxylin: float
    eosin: float


_LOOKS = {
    "stroma": _Look(0.6, 2.2, 0.10, 0.50),
    "tumor": _Look(5.0, 4.0, 0.45, 0.35),
    "lymphocytes": _Look(17.0, 2.5, 0.25, 0.20),
}
# The centre and the radius of each kind after glass, as shares of the slide. Later ones lie on top.
_DISCS = (0.5, 0.5, 0.43), (0.45, 0.5, 0.37), (0.38, 0.44, 0.2), (0.62, 0.66, 0.09)
_FAT_CELL_UM = 60
_MEMBRANE_STAINS = 0.12, 0.5
_GLASS = 245
_NOISE = 1.2
_TEXTURE_PX = 512

Painter = Callable[[int, int, int, int], np.ndarray]
"""Given a level's pixel `x`, `y`, a `side` and the level's downsample, uint8 (side, side, 3)."""


def tissue_pixels(
    size_px: tuple[int, int],
    kind: str = "tumor",
    *,
    seed: int = 0,
    mpp: float = 0.5,
    stains: np.ndarray = STAINS,
    strength: float = 1.0,
) -> np.ndarray:
    """Return uint8 (H, W, 3) pixels of one of `KINDS`, which repeat without a seam."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    amounts = _amounts((size_px[1], size_px[0]), kind, mpp, random)
    # Beer and Lambert's law.
    light = _GLASS * np.exp(-amounts @ (strength * stains).astype(np.float32))
    light += random.standard_normal((*light.shape[:2], 1), np.float32) * _NOISE
    return light.round().clip(0, 255).astype(np.uint8)


def section_painter(size_px: tuple[int, int], *, mpp: float = 0.5, seed: int = 0) -> Painter:
    """Return a painter of a section: stroma with a rim of fat, a tumour and some lymphocytes."""
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, 4).tolist()

    @cache
    def textures(downsample: int) -> np.ndarray:
        if downsample > 1:
            images = [Image.fromarray(texture) for texture in textures(1)]
            return np.array([image.reduce(downsample) for image in images])
        size = _TEXTURE_PX, _TEXTURE_PX
        return np.stack([tissue_pixels(size, kind, seed=seed, mpp=mpp) for kind in KINDS])

    def paint(x: int, y: int, side: int, downsample: int) -> np.ndarray:
        cols = np.arange(x, x + side)
        rows = np.arange(y, y + side)[:, None]
        # Each pixel's place as shares of the slide, bent so that no edge is a true circle.
        across = ((cols + 0.5) * downsample / size_px[0]).astype(np.float32)
        down = ((rows + 0.5) * downsample / size_px[1]).astype(np.float32)
        bent_x = across + 0.02 * np.sin(11 * down + phases[0])
        bent_x += 0.01 * np.sin(23 * down + phases[1])
        bent_y = down + 0.02 * np.sin(13 * across + phases[2])
        bent_y += 0.01 * np.sin(19 * across + phases[3])
        kinds = np.zeros((side, side), np.intp)
        for kind, (centre_x, centre_y, radius) in enumerate(_DISCS, start=1):
            kinds[(bent_x - centre_x) ** 2 + (bent_y - centre_y) ** 2 < radius**2] = kind
        stack = textures(downsample)
        period = stack.shape[1]
        # One flat index is much faster than three.
        places = (kinds * period + rows % period) * period + cols % period
        return stack.reshape(-1, 3).take(places, axis=0)

    return paint


def array_painter(pixels: np.ndarray) -> Painter:
    """Return a painter of these level-0 pixels, which repeats them if the slide is larger."""

    @cache
    def level(downsample: int) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).reduce(downsample))

    def paint(x: int, y: int, side: int, downsample: int) -> np.ndarray:
        image = level(downsample)
        rows = np.arange(y, y + side) % image.shape[0]
        cols = np.arange(x, x + side) % image.shape[1]
        return image.reshape(-1, 3).take(rows[:, None] * image.shape[1] + cols, axis=0)

    return paint


def write_slide(
    path: Path,
    size_px: tuple[int, int] = (4096, 3072),
    paint: Painter | None = None,
    *,
    mpp: float | None = 0.5,
    seed: int = 0,
    tile_px: int = 256,
    downsamples: tuple[int, ...] = (1, 4, 16),
    quality: int = 85,
    period_px: int | None = None,
) -> Path:
    """Write a tiled JPEG pyramid in Aperio's layout, a tile at a time. By default, a section.

    With `period_px`, a multiple of the coarsest level's tile, the pixels repeat, and each distinct
    tile is encoded once.
    """
    painter = paint or section_painter(size_px, mpp=mpp or 0.5, seed=seed)

    def encode(x: int, y: int, downsample: int) -> bytes:
        pixels = np.ascontiguousarray(painter(x, y, tile_px, downsample))
        return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420")

    def tiles(width: int, height: int, downsample: int) -> Iterator[bytes]:
        encoded = cache(encode) if period_px else encode
        period = period_px // downsample if period_px else max(width, height)
        for y in range(0, height, tile_px):
            for x in range(0, width, tile_px):
                yield encoded(x % period, y % period, downsample)

    description = f"Aperio layout, synthetic\n{size_px[0]}x{size_px[1]} JPEG/YCC Q={quality}"
    if mpp is not None:
        description += f"|MPP = {mpp}"
    is_big = math.prod(size_px) > 2**31
    with replacing(path) as draft, tifffile.TiffWriter(draft, bigtiff=is_big) as tiff:
        for downsample in downsamples:
            width, height = (max(side // downsample, 1) for side in size_px)
            tiff.write(
                tiles(width, height, downsample),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(tile_px, tile_px),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                description=description,
                metadata=None,
            )
    return path


def _amounts(
    shape: tuple[int, int], kind: str, mpp: float, random: np.random.Generator
) -> np.ndarray:
    """Return how much haematoxylin and eosin each pixel holds, as float32 (H, W, 2)."""

    def grain(down_um: float, across_um: float) -> np.ndarray:
        """Return noise with a deviation of 1, blurred by this much in each direction."""
        noise = random.standard_normal(shape, np.float32)
        sigmas_px = down_um / mpp, across_um / mpp
        noise = ndimage.gaussian_filter(noise, sigmas_px, mode="wrap", truncate=2.5)
        return noise / max(float(noise.std()), 1e-6)

    amounts = np.zeros((*shape, 2), np.float32)
    if kind == "fat":
        y = _in_fat_cells(shape[0], mpp)[:, None] + 0.05 * grain(12, 12)
        x = _in_fat_cells(shape[1], mpp) + 0.05 * grain(12, 12)
        # Three waves make a honeycomb, whose walls lie where their sum is -1.
        waves = np.cos(2 * np.pi * y) + np.cos(2 * np.pi * x) + 0.9 * np.cos(2 * np.pi * (x + y))
        membrane = np.exp(-(((waves + 1) / 0.13) ** 2))
        amounts[:] = membrane[..., None] * _MEMBRANE_STAINS
    elif kind != "glass":
        look = _LOOKS[kind]
        centres = random.random(shape, np.float32) < look.nuclei_per_1000_um2 * mpp**2 / 1000
        sigma = look.radius_um / mpp / 1.2
        blobs = ndimage.gaussian_filter(centres.astype(np.float32), sigma, mode="wrap")
        nuclei = ((blobs * 2 * np.pi * sigma**2 - 0.4) * 5).clip(0, 1)
        fibre_length_um = 5 if kind == "stroma" else 1.5
        fibres = (1 + 0.45 * grain(1, fibre_length_um)).clip(0)
        chromatin = (1 + 0.2 * grain(0.6, 0.6)).clip(0)
        in_nuclei = nuclei * 1.6 * chromatin
        between_nuclei = (1 - nuclei) * look.haematoxylin * chromatin**3 * 0.8
        amounts[..., 0] = in_nuclei + between_nuclei
        amounts[..., 1] = (1 - nuclei) * look.eosin * fibres
    return amounts


def _in_fat_cells(side_px: int, mpp: float) -> np.ndarray:
    """Return each pixel's place along a side, counted in cells, of which a whole number fit."""
    cells = max(round(side_px * mpp / _FAT_CELL_UM), 1)
    return np.arange(side_px) * cells / side_px
