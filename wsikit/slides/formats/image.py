"""PNG, JPEG and other images that are decoded whole."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import (
    BmpImagePlugin,
    ExifTags,
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from wsikit.slides import limits, resolution
from wsikit.slides.source import Level, Source, check_samples, to_rgb

# Not `Image.open`, which would apply a size limit of its own before ours.
_PARSERS: dict[bytes, Callable[[Path], Image.Image]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
IMAGE_MAGIC = tuple(_PARSERS)


class ImageSource(Source):
    def __init__(self, path: Path, magic: bytes = b"") -> None:
        parsers = (parser for start, parser in _PARSERS.items() if magic.startswith(start))
        with next(parsers, TiffImagePlugin.TiffImageFile)(path) as image:
            limits.check_level(path, image.size, image.size)
            self.format = str(image.format).lower()
            if Image.getmodebase(image.mode) == "L" and image.mode != "P":
                self.colour = "grey"
            across, down = image.info.get("dpi", (0, 0))
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            if orientation in (5, 6, 7, 8):
                across, down = down, across
            self.mpp = resolution.from_density(across, down, "inch")
            if self.format == "jpeg" and image.mode == "RGB":
                # Pillow would paint over damage in the middle of the stream.
                self._pixels = simplejpeg.decode_jpeg(path.read_bytes(), strict=True)
            if self.format != "jpeg" or image.mode != "RGB" or orientation != 1:
                ImageOps.exif_transpose(image, in_place=True)
                self._pixels = _rgb(path, image)
        size = self._pixels.shape[1], self._pixels.shape[0]
        self.levels = [Level(0, size, size)]

    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray:
        return self._pixels

    def close(self) -> None:
        pass


def _rgb(path: Path, image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":
        samples = np.asarray(image)
        check_samples(path, samples.dtype)
        return to_rgb(samples[..., None], 16)
    if image.has_transparency_data:
        return to_rgb(np.asarray(image.convert("RGBA")), 8, alpha=True)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
