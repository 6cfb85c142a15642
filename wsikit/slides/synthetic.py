"""Made-up H&E pixels and slides, for the demo, benchmarks and tests. None of it is real tissue."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
from PIL import Image
from scipy import ndimage

from wsikit.files.atomic import replacing

KINDS = ("glass", "fat", "stroma", "tumor", "lymphocytes")
STAINS = np.array([[0.650, 0.704, 0.286], [0.216, 0.801, 0.558]])
"""Optical density in red, green and blue of a unit of haematoxylin and of eosin."""

# Nuclei per 1,000 µm², their radius in µm, and the haematoxylin and eosin between them.
_LOOKS = {
    "stroma": (0.6, 2.2, 0.10, 0.50),
    "tumor": (5.0, 4.0, 0.45, 0.35),
    "lymphocytes": (17.0, 2.5, 0.25, 0.20),
}
_GLASS = 245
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
    """uint8 (H, W, 3) of one of `KINDS`, by Beer and Lambert's law. It repeats without a seam."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    amounts = _amounts((size_px[1], size_px[0]), kind, mpp, random)
    light = _GLASS * np.exp(-amounts @ (strength * stains).astype(np.float32))
    light += random.standard_normal((*light.shape[:2], 1), np.float32) * 1.2
    return light.round().clip(0, 255).astype(np.uint8)


def section_painter(size_px: tuple[int, int], *, mpp: float = 0.5, seed: int = 0) -> Painter:
    """A section on glass: stroma with a rim of fat, a tumour and a patch of lymphocytes."""
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, 4)

    @cache
    def textures(downsample: int) -> np.ndarray:
        if downsample > 1:
            return np.array([Image.fromarray(it).reduce(downsample) for it in textures(1)])
        size = _TEXTURE_PX, _TEXTURE_PX
        return np.stack([tissue_pixels(size, kind, seed=seed, mpp=mpp) for kind in KINDS])

    def paint(x: int, y: int, side: int, downsample: int) -> np.ndarray:
        cols, rows = np.arange(x, x + side), np.arange(y, y + side)[:, None]
        u = ((cols + 0.5) * downsample / size_px[0]).astype(np.float32)
        v = ((rows + 0.5) * downsample / size_px[1]).astype(np.float32)
        u, v = (
            u + 0.02 * np.sin(11 * v + float(phases[0])) + 0.01 * np.sin(23 * v + float(phases[1])),
            v + 0.02 * np.sin(13 * u + float(phases[2])) + 0.01 * np.sin(19 * u + float(phases[3])),
        )
        kinds = np.zeros((side, side), np.intp)
        discs = (0.5, 0.5, 0.43), (0.45, 0.5, 0.37), (0.38, 0.44, 0.2), (0.62, 0.66, 0.09)
        for kind, (centre_u, centre_v, radius) in enumerate(discs, start=1):
            kinds[(u - centre_u) ** 2 + (v - centre_v) ** 2 < radius**2] = kind
        stack = textures(downsample)
        period = stack.shape[1]
        places = (kinds * period + rows % period) * period + cols % period
        return stack.reshape(-1, 3).take(places, axis=0)

    return paint


def array_painter(pixels: np.ndarray) -> Painter:
    """Paint these level-0 pixels, repeated if the slide is larger."""

    @cache
    def level(downsample: int) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).reduce(downsample))

    def paint(x: int, y: int, side: int, downsample: int) -> np.ndarray:
        image = level(downsample)
        rows, cols = (
            np.arange(y, y + side) % image.shape[0],
            np.arange(x, x + side) % image.shape[1],
        )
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
    big = math.prod(size_px) > 2**31
    with replacing(path) as draft, tifffile.TiffWriter(draft, bigtiff=big) as tiff:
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
                description=description + ("" if mpp is None else f"|MPP = {mpp}"),
                metadata=None,
            )
    return path


def _amounts(
    shape: tuple[int, int], kind: str, mpp: float, random: np.random.Generator
) -> np.ndarray:
    """float32 (H, W, 2): how much haematoxylin and eosin each pixel holds."""

    def grain(*sigma_um: float) -> np.ndarray:
        noise = random.standard_normal(shape, np.float32)
        noise = ndimage.gaussian_filter(noise, np.array(sigma_um) / mpp, mode="wrap", truncate=2.5)
        return noise / max(float(noise.std()), 1e-6)

    amounts = np.zeros((*shape, 2), np.float32)
    if kind == "fat":
        cells = [max(round(side * mpp / 60), 1) for side in shape]
        y, x = (np.arange(side) * count / side for side, count in zip(shape, cells, strict=True))
        y, x = y[:, None] + 0.05 * grain(12, 12), x + 0.05 * grain(12, 12)
        wall = np.cos(2 * np.pi * y) + np.cos(2 * np.pi * x) + 0.9 * np.cos(2 * np.pi * (x + y))
        membrane = np.exp(-(((wall + 1) / 0.13) ** 2))
        amounts[:] = membrane[..., None] * (0.12, 0.5)
    elif kind != "glass":
        density, radius_um, haematoxylin, eosin = _LOOKS[kind]
        centres = random.random(shape, np.float32) < density * mpp**2 / 1000
        sigma = radius_um / mpp / 1.2
        blobs = ndimage.gaussian_filter(centres.astype(np.float32), sigma, mode="wrap")
        nuclei = ((blobs * 2 * np.pi * sigma**2 - 0.4) * 5).clip(0, 1)
        fibres = (1 + 0.45 * grain(1, 5 if kind == "stroma" else 1.5)).clip(0)
        chromatin = (1 + 0.2 * grain(0.6, 0.6)).clip(0)
        amounts[..., 0] = (
            nuclei * 1.6 * chromatin + (1 - nuclei) * haematoxylin * chromatin**3 * 0.8
        )
        amounts[..., 1] = (1 - nuclei) * eosin * fibres
    return amounts
