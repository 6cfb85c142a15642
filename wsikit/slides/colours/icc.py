"""Turn a scanner's own colours into sRGB, by the ICC profile in its file."""

import io

import numpy as np
from PIL import Image, ImageCms

from wsikit.slides.colours.depth import WHITE

Transform = ImageCms.ImageCmsTransform


def transform_of(profile: bytes) -> Transform | None:
    """Return the transform from a profile to sRGB, or None for a profile of grey or of inks.

    A damaged profile raises `ValueError`.
    """
    try:
        scanner = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if scanner.profile.xcolor_space != "RGB ":
            return None
        return ImageCms.buildTransform(scanner, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError("the profile is damaged") from error


def in_srgb(pixels: np.ndarray, transform: Transform) -> np.ndarray:
    """Return uint8 (..., W, 3) in sRGB. Pure white stays, since it marks what was never scanned."""
    if not pixels.size:
        return pixels
    rows = Image.fromarray(pixels.reshape(-1, *pixels.shape[-2:]))
    shown = np.array(transform.apply(rows)).reshape(pixels.shape)
    is_white = (pixels[..., 0] & pixels[..., 1] & pixels[..., 2]) == WHITE
    shown[is_white] = WHITE
    return shown
