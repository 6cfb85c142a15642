"""An open slide or image, whatever its format."""

from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from wsikit.errors import WsikitError
from wsikit.files.pages import PICTURE_PX, captioned
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.slides import limits, resampling, resolution
from wsikit.slides.brightfield import judge_colour, sample_pixels
from wsikit.slides.colours import icc
from wsikit.slides.geometry import Box
from wsikit.slides.reader import ColourMode, Mpp, Reader

# "20x" runs a little over 0.5 µm/px, and must serve a model of 0.25.
MAX_UPSAMPLING = 2.1
# Microscope cameras end near 6,000 px. Phones and system cameras go further, and name their maker.
_LARGEST_FIELD_PX = 6_500
_LARGEST_FIELD_UM = 5_000
_LARGEST_TILED_FIELD_PX = 2_048
_MPP_ROUNDING = 1.0001
_COLOUR_NAMES = {
    "grey": "a grey image",
    "multichannel": "a many-channel image",
    "fluorescence": "a fluorescence or dark-field image",
}


class Slide:
    """An open slide or image, made by `open_slide`. Reads are thread-safe, and give uint8 RGB.

    What lies outside the slide or was never scanned is white. Nothing of the file's label image or
    free-text properties can be reached from here. Of a focal stack the sharpest plane is read, and
    `focal_plane` is its index from 0. A slide pickles as its path and resolution.

    Attributes
    ----------
    size_level0 : tuple of int
        Width and height at full resolution.
    mpp : tuple of float or None
        µm/px across and down.
    bounds : Box
        The scanned rectangle, in level-0 pixels.
    regions : tuple of Box
        Where each scanned region lies, if the file's several are laid side by side. Else empty.
    notes : tuple of str
        What wsikit leaves out of the file or overrules, in sentences.

    Examples
    --------
    >>> with wsikit.open_slide("slide.svs") as slide:
    ...     slide.read_region((400, 300), (200, 100), mpp=1.0).shape
    (100, 200, 3)
    """

    def __init__(
        self, path: Path, reader: Reader, mpp: Mpp | None, given_mpp: Mpp | None = None
    ) -> None:
        self.path = path
        self.reader = reader
        self.mpp = mpp
        self.given_mpp = given_mpp
        self.format = reader.format
        self.focal_plane = reader.plane if reader.planes > 1 else None
        self.size_level0 = reader.levels[0].size
        self.bounds = reader.bounds or Box(0, 0, *self.size_level0)
        self.regions = reader.regions
        self.notes = reader.notes + resolution.conflict_notes(reader.mpp, given_mpp, mpp)
        if reader.planes > 1:
            self.notes += (f"Of {reader.planes:,} focal planes, only the sharpest is read.",)
        stored = [level for level in reader.levels if level.shrink == 1]
        self.level_sizes = tuple(level.size for level in stored)
        self.downsamples = tuple(sum(level.downsample) / 2 for level in stored)

    @property
    def is_whole_slide(self) -> bool:
        """Whether this is a scan of a section, and not a tile or a microscope photograph."""
        if self.reader.from_scanner or len(self.downsamples) > 1:
            return True
        side_px = max(self.size_level0)
        if self.mpp is not None and side_px * max(self.mpp) > _LARGEST_FIELD_UM:
            return True
        is_tiled = self.reader.levels[0].chunk[0] < self.size_level0[0]
        if is_tiled:
            return side_px > _LARGEST_TILED_FIELD_PX
        if self.reader.from_camera:
            return side_px > limits.LARGEST_PHOTOGRAPH_PX
        return side_px > _LARGEST_FIELD_PX

    @cached_property
    def colour(self) -> ColourMode:
        """What the picture shows: by its header, and by its pixels where the header says RGB."""
        if self.reader.colour != "rgb":
            return self.reader.colour
        return judge_colour(sample_pixels(self.reader))

    @property
    def is_brightfield_rgb(self) -> bool:
        return self.colour == "rgb"

    def require_brightfield(self) -> None:
        """Refuse a grey, many-channel or fluorescence image."""
        if not self.is_brightfield_rgb:
            raise WsikitError(
                f"{self.path} is {_COLOUR_NAMES[self.colour]}. "
                "Give a brightfield colour image, such as an H&E slide."
            )

    def require_resolution(self, working_mpp: float) -> Mpp:
        """Return the slide's µm/px, and refuse one that is unknown or too coarse to work at."""
        mpp = self._known_mpp()
        if max(mpp) > working_mpp * MAX_UPSAMPLING * _MPP_ROUNDING:
            refusal = (
                f"{self.path} has {max(mpp):.4g} µm/px, too coarse to work at {working_mpp:.4g} "
                f"µm/px. Give a scan of {working_mpp * MAX_UPSAMPLING:.4g} µm/px or finer."
            )
            raise WsikitError(" ".join([refusal, *self.notes]))
        return mpp

    def require_overlap(self, box: Box) -> None:
        """Refuse a box that misses the slide. It may overhang, as the last tile of a grid does."""
        width, height = self.size_level0
        if box.x >= width or box.y >= height or box.x + box.width <= 0 or box.y + box.height <= 0:
            raise WsikitError(
                f"The region at ({box.x:.0f}, {box.y:.0f}) lies outside {self.path} of "
                f"{width:,} × {height:,} px. Give regions in level-0 pixels."
            )

    def read_box(self, box: Box, size_px: tuple[int, int]) -> np.ndarray:
        """Return a level-0 box as (H, W, 3), resampled to `size_px` with antialiasing."""
        pixels, readable = resampling.resample_boxes(self.reader, [Box(*box)], size_px)
        if not readable[0]:
            raise WsikitError(
                f"{self.path} is damaged near x={box[0]:.0f}, y={box[1]:.0f}. Copy it again."
            )
        return pixels[0]

    @public
    def read_region(
        self, corner_level0: tuple[float, float], size_px: tuple[int, int], mpp: float
    ) -> np.ndarray:
        """Return `size_px` pixels of `mpp` µm each, from a corner in level-0 pixels."""
        wanted_mpp, _ = resolution.from_user(mpp)
        mpp_x, mpp_y = self._known_mpp()
        size_level0 = size_px[0] * wanted_mpp / mpp_x, size_px[1] * wanted_mpp / mpp_y
        return self.read_box(Box(*corner_level0, *size_level0), size_px)

    def overview(
        self, box: Box, size_px: tuple[int, int], *, from_level0: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a box as `read_box` does, and a bool (H, W) of the damage, which is left white."""
        levels = self.reader.levels[:1] if from_level0 else self.reader.levels
        return resampling.read_overview(self.reader, Box(*box), size_px, levels)

    def thumbnail(self, max_px: int = 1024) -> np.ndarray:
        """Return the scanned bounds, at most `max_px` a side, in the colours of `to_srgb`."""
        pixels, _ = self.overview(self.bounds, self.bounds.fitted(max_px))
        return self.to_srgb(pixels)

    def to_srgb(self, pixels: np.ndarray, *, strict: bool = False) -> np.ndarray:
        """Apply the file's ICC profile, if it has one, to uint8 (..., W, 3) pixels of this slide.

        Reads give the colours as stored, and a screen needs these. A damaged profile is passed
        over, or with `strict` is an error.
        """
        transform, is_damaged = self._transform
        if is_damaged and strict:
            raise WsikitError(
                f"{self.path} has a damaged ICC profile, and the model needs it. Copy it again."
            )
        return icc.in_srgb(pixels, transform) if transform else pixels

    @cached_property
    def _transform(self) -> tuple[icc.Transform | None, bool]:
        """The transform to sRGB if there is one, and whether the profile is damaged."""
        profile = self.reader.icc_profile()
        if not profile:
            return None, False
        try:
            return icc.transform_of(profile), False
        except ValueError:
            return None, True

    def close(self) -> None:
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        size = "{:,} × {:,} px".format(*self.size_level0)
        scale = f"{self.mpp[0]:.4g} µm/px" if self.mpp else "an unknown resolution"
        return f"<Slide {self.path.name!r}: {size} at {scale}>"

    def _repr_html_(self) -> str:
        return captioned(self.thumbnail(PICTURE_PX), self)

    def _known_mpp(self) -> Mpp:
        if self.mpp is None:
            raise WsikitError(
                f"{self.path} states no resolution. Give its µm/px with {Option('mpp')}."
            )
        return self.mpp
