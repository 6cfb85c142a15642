"""The benchmarks' slide: a 40x JPEG pyramid in Aperio's layout, with tissue from edge to edge."""

import math
import tempfile
import zlib
from pathlib import Path

import numpy as np

import wsikit
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

MPP = 0.2527
WORK = Path(tempfile.gettempdir(), "wsikit-benchmarks")
_PERIOD_PX = 4096


def add_options(parser):
    parser.add_argument(
        "--tissue",
        type=Path,
        help="An H&E image full of tissue, with a resolution. By default, synthetic tissue.",
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=WORK,
        help="The folder that keeps the slides for the next run.",
    )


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


def build(options, side_mm: float, mpp: float = MPP, downsamples=(1, 4, 16)) -> Path:
    """A square slide of `options.tissue`, unless `options.work` has it already."""
    key = zlib.crc32(f"{options.tissue} {downsamples}".encode())
    path = options.work / f"{side_mm:g}mm-at-{mpp:g}-{key:x}.svs"
    if not path.exists():
        size = (round(side_mm * 1000 / mpp),) * 2
        paint = array_painter(texture(options.tissue))
        write_slide(path, size, paint, mpp=mpp, downsamples=downsamples, period_px=_PERIOD_PX)
    return path
