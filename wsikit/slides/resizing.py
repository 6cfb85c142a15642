"""The bicubic resize that every window goes through."""

import numpy as np
from PIL import Image

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheels for some platforms, such as Linux on ARM.
    simd = None

Edges = tuple[float, float, float, float]
"""Left, top, right and bottom, which need not be whole."""

# Pillow's bicubic filter under its other name.
_BICUBIC = simd and simd.ResizeAlg.convolution(simd.FilterType.catmull_rom)


def resize(pixels: np.ndarray, size_px: tuple[int, int], edges: Edges) -> np.ndarray:
    """What lies within `edges` of uint8 (H, W, 3), at `size_px` and with antialiasing.

    Pillow takes longer over this than the decoder does. The two ways differ only by rounding, and
    a whole image keeps Pillow's, which is what other people's networks were trained on.
    """
    (height, width, _), (left, top, right, bottom) = pixels.shape, edges
    if simd is None or edges == (0, 0, width, height):
        return np.asarray(Image.fromarray(pixels).resize(size_px, Image.Resampling.BICUBIC, edges))
    # The library refuses a box that rounding has taken past the last pixel.
    box = simd.CropBox(left, top, (right - left) * (1 - 1e-12), (bottom - top) * (1 - 1e-12))
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    resized = simd.ImageData(*size_px, simd.PixelType.U8x3)
    simd.Resizer().resize(source, resized, simd.ResizeOptions(_BICUBIC, crop_box=box))
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size_px[1], size_px[0], 3)
