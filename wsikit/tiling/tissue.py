"""Where a slide's tissue is, and which tiles lie on it."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from PIL import Image
from scipy import ndimage

from wsikit.files.pages import PICTURE_PX, captioned
from wsikit.interface.keywords import public
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.detection import detect_tissue
from wsikit.tiling.grid import TileGrid
from wsikit.tiling.strokes import find_strokes

MIN_TISSUE = 0.1
_ENOUGH_TISSUE_UM2 = 50_000
_MOST_OBSCURED = 0.05
_MASK_MPP = 8.0
_MIN_MASK_SIDE_PX = 1024
_MAX_MASK_PIXELS = 8_000_000
_ASSUMED_MPP = 0.5
_TILES_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False, repr=False)
class TissueMask:
    """A bool (H, W) `mask` and an RGB `thumbnail` of the same shape, both spanning `box`.

    What could not be read is in the mask, so that its tiles are tried and counted as unreadable.
    `pen_fraction` is the inked area over that of ink and tissue together.

    Examples
    --------
    >>> tissue = wsikit.find_tissue(wsikit.open_slide("slide.svs"))
    >>> tissue.fractions([(0, 0, 64, 64), (700, 500, 64, 64)]).round(2)
    array([0., 1.])
    """

    mask: np.ndarray
    box: Box
    thumbnail: np.ndarray
    pen_fraction: float
    mpp: float = _MASK_MPP
    """µm per pixel of the mask; a guess where the slide has no resolution."""
    glass: tuple[float, float, float] | None = None
    """Its colour, where some lies bare."""
    obscured: np.ndarray | None = None
    """Like `mask`: coloured pen, and the black round a scan or a microscope's round field."""
    picture: np.ndarray | None = None
    """A small copy of `thumbnail` to look at, with the slide's ICC profile applied."""
    pen: np.ndarray | None = None
    """Like `mask`: the ink of any colour that was left out of it."""

    @property
    def pixel_level0(self) -> tuple[float, float]:
        return self.box.width / self.mask.shape[1], self.box.height / self.mask.shape[0]

    def fractions(self, boxes: np.ndarray) -> np.ndarray:
        """The share of each of (N, 4) level-0 boxes that is tissue."""
        boxes = np.asarray(boxes, float).reshape(-1, 4)
        left, top = ((boxes[:, :2] - self.box[:2]) / self.pixel_level0).T
        width, height = (boxes[:, 2:] / self.pixel_level0).T
        # Interpolating a summed-area table gives exact areas for edges that cut through pixels.
        a, b, c, d = (
            ndimage.map_coordinates(self._summed, [y, x], float, order=1, mode="nearest")
            for y in (top, top + height)
            for x in (left, left + width)
        )
        return ((a - b - c + d) / (width * height)).clip(0, 1)

    @cached_property
    def _summed(self) -> np.ndarray:
        return np.pad(self.mask, ((1, 0), (1, 0))).cumsum(0, np.int32).cumsum(1, np.int32)

    def __repr__(self) -> str:
        return f"<TissueMask: {self.mask.mean():.0%} tissue>"

    def _repr_html_(self) -> str:
        """What is not tissue is darkened."""
        size = self.box.fitted(PICTURE_PX)
        shown = self.thumbnail if self.picture is None else self.picture
        pixels, mask = (Image.fromarray(it).resize(size) for it in (shown, self.mask))
        return captioned(Image.composite(pixels, pixels.point(lambda it: it // 2), mask), self)

    def __reduce__(self) -> tuple:
        return TissueMask, tuple(getattr(self, field.name) for field in fields(self))


@public
def find_tissue(
    slide: Slide, bounds: tuple[float, float, float, float] | None = None
) -> TissueMask:
    """Detect a slide's tissue at about 8 µm/px, leaving out glass and pen.

    Parameters
    ----------
    slide : Slide
    bounds : tuple, optional
        x, y, width and height in level-0 pixels. By default, all that was scanned.

    Returns
    -------
    TissueMask

    Examples
    --------
    >>> wsikit.find_tissue(wsikit.open_slide("slide.svs"))
    <TissueMask: ...% tissue>
    """
    box = Box(*bounds or slide.bounds)
    side = max(box.width, box.height)
    mpp = max(slide.mpp) if slide.mpp else _ASSUMED_MPP
    largest = side * math.sqrt(_MAX_MASK_PIXELS / (box.width * box.height))
    size_px = box.fitted(min(max(side * mpp / _MASK_MPP, _MIN_MASK_SIDE_PX), largest))
    # Where it is cheap, the mask comes from level 0, and so is the same in every file format.
    is_small = box.width * box.height <= _MAX_MASK_PIXELS
    thumbnail, unreadable = slide.overview(box, size_px, from_level0=is_small)
    mask_mpp = max(mpp * side / max(size_px), 0 if slide.mpp else 1)
    tissue, pen, obscured, glass = found = detect_tissue(thumbnail, mask_mpp)
    strokes = find_strokes(slide, box, thumbnail, mask_mpp, found)
    if strokes.any():
        tissue = detect_tissue(thumbnail, mask_mpp, strokes).tissue
        pen, obscured = pen | strokes, obscured | strokes
    pen_fraction = int(pen.sum()) / max(int((pen | tissue).sum()), 1)
    return TissueMask(
        tissue | unreadable,
        box,
        thumbnail,
        pen_fraction,
        mask_mpp,
        glass,
        obscured if obscured.any() else None,
        slide.to_srgb(
            np.asarray(Image.fromarray(thumbnail).reduce(-(-max(size_px) // PICTURE_PX)))
        ),
        pen if pen.any() else None,
    )


def keep_tissue(grid: TileGrid, mask: TissueMask, min_tissue: float = MIN_TISSUE) -> TileGrid:
    """Keep the tiles of which at least `min_tissue` is tissue.

    An image smaller than a tile is judged by its own area, and a very large tile is kept for
    0.05 mm² of tissue. A tile of which a twentieth is obscured is left out, unless all of them are.
    """
    tile = np.array(grid.tile_level0)
    needed = min(
        min_tissue * np.minimum(tile, mask.box[2:]).prod(),
        _ENOUGH_TISSUE_UM2 / mask.mpp**2 * math.prod(mask.pixel_level0),
    )
    grid = grid.select(_shares(grid, mask) * tile.prod() >= needed)
    if mask.obscured is None or needed < min_tissue * tile.prod():
        return grid
    clear = _shares(grid, replace(mask, mask=mask.obscured)) < _MOST_OBSCURED
    return grid.select(clear) if clear.any() else grid


def _shares(grid: TileGrid, mask: TissueMask) -> np.ndarray:
    shares = np.empty(len(grid))
    for start in range(0, len(grid), _TILES_AT_ONCE):
        part = slice(start, start + _TILES_AT_ONCE)
        shares[part] = mask.fractions(grid.select(part).boxes_level0)
    return shares
