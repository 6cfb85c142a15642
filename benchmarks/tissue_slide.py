"""The benchmarks' slide: 40x, tiled JPEG, and tissue from edge to edge."""

import math
from pathlib import Path

import numpy as np

import wsikit
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

MPP = 0.25
_PERIOD_PX = 4096
TISSUE_HELP = "An H&E image full of tissue, with a resolution. By default, synthetic tissue."


def texture(tissue: Path | None) -> np.ndarray:
    """The middle of `tissue` at 40x, mirrored so that it repeats without a seam."""
    if tissue is None:
        return tissue_pixels((1024, 1024), mpp=MPP)
    with wsikit.open_slide(tissue) as slide:
        scale = MPP / slide.mpp[0]
        side = min(2 ** int(math.log2(min(slide.size_level0) / scale)), _PERIOD_PX // 2)
        corner = [(length - side * scale) / 2 for length in slide.size_level0]
        pixels = slide.read_region(corner, (side, side), MPP)
    return np.pad(pixels, ((0, side), (0, side), (0, 0)), mode="symmetric")


def build(folder: Path, pixels: np.ndarray, tiles_across: int, tile_um: float) -> Path:
    side = math.floor(tiles_across * tile_um / MPP)
    path = folder / f"{tiles_across}-across.svs"
    return write_slide(path, (side, side), array_painter(pixels), mpp=MPP, period_px=_PERIOD_PX)
