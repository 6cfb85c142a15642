"""PNG, JPEG and other images that are decoded whole."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import Depth, check_samples
from wsikit.slides.formats import damage
from wsikit.slides.formats.contents import check_one_picture
from wsikit.slides.formats.jpeg import parse_jpeg
from wsikit.slides.formats.spill import MOST_HELD_PIXELS, spilled
from wsikit.slides.reader import Level, Reader

# Not `Image.open`, which would apply a size limit of its own before ours.
_PARSERS: dict[bytes, Callable[[Path], Image.Image]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
IMAGE_MAGIC = tuple(_PARSERS)
_PNG_END = b"IEND\xaeB`\x82"
_PNG_BITS_AT = 24
_BAND_PX = 256


def open_image(path: Path, magic: bytes = b"") -> Reader:
    """Open an image whose file starts with `magic`, or with none a TIFF."""
    if magic.startswith(b"\xff\xd8") and (bits := parse_jpeg(path.read_bytes()).bits) != 8:
        raise WsikitError(f"{path} is a {bits}-bit JPEG. Save it as a TIFF or an 8-bit JPEG.")
    with _parsed(path, magic) as image:
        limits.check_level(path, image.size, image.size)
        if image.format in ("PNG", "WEBP"):
            check_one_picture(path, getattr(image, "n_frames", 1), "frames")
        is_large = _is_large(image)
    if is_large:
        return spilled(path, lambda: ImageReader(path, magic))
    return ImageReader(path, magic)


def _parsed(path: Path, magic: bytes) -> Image.Image:
    parsers = (parser for start, parser in _PARSERS.items() if magic.startswith(start))
    return next(parsers, TiffImagePlugin.TiffImageFile)(path)


def _is_large(image: Image.Image) -> bool:
    return image.width * image.height > MOST_HELD_PIXELS


class ImageReader(Reader):
    def __init__(self, path: Path, magic: bytes = b"") -> None:
        with _parsed(path, magic) as image:
            is_large = _is_large(image)
            self.format = str(image.format).lower()
            if Image.getmodebase(image.mode) == "L" and image.mode != "P":
                self.colour = "grey"
            across, down = image.info.get("dpi", (0, 0))
            self._profile = image.info.get("icc_profile")
            # Pillow decodes a whole PNG to look for EXIF after the pixels.
            exif = Image.Image.getexif(image) if is_large else image.getexif()
            self.from_camera = ExifTags.Base.Make in exif
            orientation = exif.get(ExifTags.Base.Orientation, 1)
            self.is_turned = orientation in range(2, 9)
            if orientation in (5, 6, 7, 8):
                across, down = down, across
            self.mpp = resolution.from_density(across, down, "inch")
            samples = _samples(path, image, magic)
        check_samples(path, samples.dtype)
        # Pillow turns a TIFF as it loads it.
        self._samples = samples if self.format == "tiff" else _upright(samples, orientation)
        size = self._samples.shape[1], self._samples.shape[0]
        self.levels = [Level(0, size, size)]
        self.measure_depth(samples.dtype, alpha=samples.shape[2] in (2, 4))
        if not is_large:  # A large one is converted a band at a time, as it is spilled.
            self._samples = np.ascontiguousarray(self.depth.to_rgb(self._samples))
            self.depth = Depth()

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        return self._samples

    def icc_profile(self) -> bytes | None:
        return self._profile

    def close(self) -> None:
        pass


def _samples(path: Path, image: Image.Image, magic: bytes) -> np.ndarray:
    """(H, W, C). Pillow paints over damage in several formats, so each has a check of its own."""
    if image.format == "JPEG":
        samples = parse_jpeg(path.read_bytes()).decode()
        if image.mode != "CMYK":
            return samples
    elif image.format == "PNG":
        if _is_large(image):
            return _large_png(path, image, magic)
        data = path.read_bytes()
        # Pillow keeps 8 of 16 bits, and reads no checksum of the pixels.
        if magic[_PNG_BITS_AT] == 16 or not data.endswith(_PNG_END):
            import imagecodecs

            shape = image.height, image.width, 4
            return damage.decode_within(imagecodecs.png_decode, data + _PNG_END, shape, 2)
    elif image.format in ("BMP", "WEBP"):
        _require_filled(path, image)
        if image.format == "WEBP" and _is_large(image):
            import imagecodecs

            return imagecodecs.webp_decode(path.read_bytes())
    if image.mode[0] in "IF":
        samples = np.asarray(image)
        return samples.astype(samples.dtype.newbyteorder("="))[..., None]
    mode = "RGBA" if image.has_transparency_data else "RGB"
    image.load()  # Which may turn a TIFF, and so change its size.
    samples = np.empty((image.height, image.width, len(mode)), np.uint8)
    # A band at a time, since Pillow makes two more copies of whatever it hands to NumPy.
    for top in range(0, image.height, _BAND_PX):
        band = image.crop((0, top, image.width, min(top + _BAND_PX, image.height)))
        samples[top : top + _BAND_PX] = np.asarray(band.convert(mode))
    return samples


def _large_png(path: Path, image: Image.Image, magic: bytes) -> np.ndarray:
    """Decode a PNG with no copy of its file or its pixels."""
    import imagecodecs

    channels = 4 if image.has_transparency_data else 3
    sample_bytes = image.width * image.height * channels * math.ceil(magic[_PNG_BITS_AT] / 8)
    limits.check_decoding(path, sample_bytes)
    # With this buffer the decoder refuses a stream that holds more than its header says.
    buffer = np.empty(sample_bytes, np.uint8)
    # The decoder takes raw bytes of any shape, though its annotations name only arrays.
    samples = imagecodecs.png_decode(path.read_bytes(), out=buffer.data)  # type: ignore[arg-type]
    return np.atleast_3d(samples)


def _require_filled(path: Path, image: Any) -> None:
    filled = damage.filled_length(path)
    if filled + damage.most_closing_zeros(image.size) >= path.stat().st_size:
        return
    if image.format == "BMP" and image.tile[0].codec_name == "raw":
        _, _, offset, (_, row_bytes, direction) = image.tile[0]
        stored, size = np.atleast_3d(image)[::direction], image.size
        last_row = min((filled - 1 - offset) // row_bytes, image.height - 1)
        if last_row >= 0 and not damage.is_torn(lambda *_: stored, size, size, last_row):
            return
    raise damage.ends_in_zeros(path)


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    """By EXIF's numbers: 5 to 8 swap the axes, and the rest is mirroring."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    down, across = (-1 if orientation in its else 1 for its in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return samples[::down, ::across]
