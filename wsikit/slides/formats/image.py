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
from wsikit.slides.formats import table
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.decoding.jpeg import parse_jpeg
from wsikit.slides.formats.decoding.spill import MOST_HELD_PIXELS, spilled
from wsikit.slides.formats.layout.contents import check_one_picture
from wsikit.slides.reader import Level, Reader

# Not `Image.open`, which would apply a size limit of its own before ours.
_PARSERS: dict[table.SlideFormat, Callable[[Path], Image.Image]] = {
    table.JPEG: JpegImagePlugin.JpegImageFile,
    table.PNG: PngImagePlugin.PngImageFile,
    table.BMP: BmpImagePlugin.BmpImageFile,
    table.WEBP: WebPImagePlugin.WebPImageFile,
}
_PNG_END = b"IEND\xaeB`\x82"
_PNG_BITS_OFFSET = 24
_BAND_PX = 256
# What each of EXIF's orientations asks for. The axes are swapped first.
_SWAPS_AXES = 5, 6, 7, 8
_FLIPS_ROWS = 3, 4, 7, 8
_FLIPS_COLUMNS = 2, 3, 6, 7
_TURNS = _SWAPS_AXES + _FLIPS_ROWS + _FLIPS_COLUMNS


def open_image(path: Path) -> Reader:
    """Open a JPEG, PNG, BMP or WebP image, or a TIFF that only Pillow decodes."""
    with path.open("rb") as file:
        head = file.read(table.HEAD_BYTES)
    if table.JPEG.has_magic(head):
        bits = parse_jpeg(path.read_bytes()).bits
        if bits != 8:
            raise WsikitError(f"{path} is a {bits}-bit JPEG. Save it as a TIFF or an 8-bit JPEG.")
    with _parsed(path, head) as image:
        limits.check_level(path, image.size, image.size)
        if image.format in ("PNG", "WEBP"):
            check_one_picture(path, getattr(image, "n_frames", 1), "frames")
        is_large = _is_large(image)
    if is_large:
        return spilled(path, lambda: ImageReader(path, head))
    return ImageReader(path, head)


def _parsed(path: Path, head: bytes) -> Image.Image:
    """Return the image with its header read, and none of its pixels."""
    for slide_format, parser in _PARSERS.items():
        if slide_format.has_magic(head):
            return parser(path)
    return TiffImagePlugin.TiffImageFile(path)


def _is_large(image: Image.Image) -> bool:
    return image.width * image.height > MOST_HELD_PIXELS


class ImageReader(Reader):
    """Holds an image's pixels as one chunk. `head` is the start of its file."""

    def __init__(self, path: Path, head: bytes) -> None:
        with _parsed(path, head) as image:
            is_large = _is_large(image)
            self.format = str(image.format).lower()
            if Image.getmodebase(image.mode) == "L" and image.mode != "P":
                self.colour = "grey"
            dpi_x, dpi_y = image.info.get("dpi", (0, 0))
            self._profile = image.info.get("icc_profile")
            # Pillow decodes a whole PNG to look for EXIF after the pixels.
            exif = Image.Image.getexif(image) if is_large else image.getexif()
            self.from_camera = ExifTags.Base.Make in exif
            orientation = exif.get(ExifTags.Base.Orientation, 1)
            self.is_turned = orientation in _TURNS
            if orientation in _SWAPS_AXES:
                dpi_x, dpi_y = dpi_y, dpi_x
            self.mpp = resolution.from_density(dpi_x, dpi_y, "inch")
            samples = _samples(path, image, head)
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


def _samples(path: Path, image: Image.Image, head: bytes) -> np.ndarray:
    """Decode an image to (H, W, C) samples.

    Pillow paints over damage in several formats, so each has a decoder or a check of its own.
    """
    if image.format == "JPEG":
        samples = parse_jpeg(path.read_bytes()).decode()
        if image.mode != "CMYK":
            return samples
    elif image.format == "PNG":
        if _is_large(image):
            return _large_png(path, image, head)
        data = path.read_bytes()
        # Pillow keeps 8 of 16 bits, and reads no checksum of the pixels.
        if head[_PNG_BITS_OFFSET] == 16 or not data.endswith(_PNG_END):
            import imagecodecs

            shape = image.height, image.width, 4
            return damage.decode_within(imagecodecs.png_decode, data + _PNG_END, shape, itemsize=2)
    elif image.format in ("BMP", "WEBP"):
        _require_filled(path, image)
        if image.format == "WEBP" and _is_large(image):
            import imagecodecs

            return imagecodecs.webp_decode(path.read_bytes())
    return _decode_with_pillow(image)


def _decode_with_pillow(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # One channel of wide integers, or of floats.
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


def _large_png(path: Path, image: Image.Image, head: bytes) -> np.ndarray:
    """Decode a PNG with no copy of its file or its pixels."""
    import imagecodecs

    channels = 4 if image.has_transparency_data else 3
    sample_bytes = image.width * image.height * channels * math.ceil(head[_PNG_BITS_OFFSET] / 8)
    limits.check_decoding(path, sample_bytes)
    # With this buffer the decoder refuses a stream that holds more than its header says.
    buffer = np.empty(sample_bytes, np.uint8)
    # The decoder takes raw bytes of any shape, though its annotations name only arrays.
    samples = imagecodecs.png_decode(path.read_bytes(), out=buffer.data)  # type: ignore[arg-type]
    return np.atleast_3d(samples)


def _require_filled(path: Path, image: Any) -> None:
    """Refuse a BMP or a WebP whose closing zeros stand where pixels should be."""
    filled = damage.filled_length(path)
    if filled + damage.most_closing_zeros(image.size) >= path.stat().st_size:
        return
    if image.format == "BMP" and image.tile[0].codec_name == "raw":
        _, _, offset, (_, row_bytes, direction) = image.tile[0]
        stored_rows = np.atleast_3d(image)[::direction]
        size = image.size
        last_row = min((filled - 1 - offset) // row_bytes, image.height - 1)
        if last_row >= 0 and not damage.is_torn(lambda *_: stored_rows, size, size, last_row):
            return
    raise damage.ends_in_zeros(path)


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Return (H, W, C) samples, turned and mirrored as an EXIF orientation asks."""
    if orientation in _SWAPS_AXES:
        samples = samples.swapaxes(0, 1)
    if orientation in _FLIPS_ROWS:
        samples = samples[::-1]
    if orientation in _FLIPS_COLUMNS:
        samples = samples[:, ::-1]
    return samples
