"""Lay a result's map over its thumbnail."""

from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw

from wsikit.results.colours import RAMP, Colour
from wsikit.results.maps.raster import Placed
from wsikit.results.table import TileTable
from wsikit.results.wording import examined
from wsikit.slides.geometry import Box

UNREADABLE = (0, 0, 0)
_OPACITY = 165
_FAINT_OPACITY = 60
_PIXELS_PER_LINE_WIDTH = 400


def plain_thumbnail(result: TileTable, max_px: int) -> Image.Image:
    """Return the thumbnail at `max_px` on its longer side, true to shape even if pixels are not."""
    pixels, box = result.thumbnail
    extent = np.multiply(box[2:], result.header.source.mpp or 1)
    width, height = np.maximum(1, extent / extent.max() * max_px).round().astype(int).tolist()
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def blended_thumbnail(result: TileTable, max_px: int, explained: bool = True) -> Image.Image:
    """Return the result's map or explanation in colour, over the slide in grey."""
    picture = plain_thumbnail(result, max_px)
    if not result.header.tiles or result.header.source.coordinates == "none":
        return with_outline(picture, result)
    frame = result.thumbnail.box
    if explained and result.explanation is not None:
        _, values, box = result.explanation
        return painted_maps(picture, frame, [Placed(values, box)])
    layers = [_class_layer(result) if result.kind.has_classes else _ramp_layer(result)]
    if result.header.unreadable_tiles:
        is_unreadable, box = result.unreadable_cells()
        black = np.array([*UNREADABLE, 255], np.uint8)
        layers.append(Placed(is_unreadable[..., None] * black, box))
    return with_outline(_over_grey(picture, frame, layers), result)


def _class_layer(result: TileTable) -> Placed:
    """Return RGBA with each cell in the colour of its class."""
    top, box = result.top_classes()
    colours = [(*colour, _OPACITY) for colour in result.colours.values()]
    # Off tissue the class is -1, which takes the last colour: none.
    rgba = np.array([*colours, (0, 0, 0, 0)], np.uint8)[top]
    faint = result.kind.faint_cells(result)
    if faint is not None:
        rgba[faint, 3] = _FAINT_OPACITY
    return Placed(rgba, box)


def _ramp_layer(result: TileTable) -> Placed:
    """Return RGBA with the first channel in its kind's ramp of colours."""
    kind = result.kind
    values, box = kind.shown_map(result, result.channels[0])
    low, high = kind.limits(result, values)
    return Placed(ramp_colours((values - low) / (high - low or 1), kind.ramp), box)


def with_outline(picture: Image.Image, result: TileTable) -> Image.Image:
    """Draw the region that was examined on a picture of the thumbnail, black on a white edge."""
    shape = examined(result.header.source)
    if shape is None:
        return picture
    frame = result.thumbnail.box
    pen = ImageDraw.Draw(picture)
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(shape)))
    scale = np.divide(picture.size, frame[2:])
    line_px = max(picture.size) // _PIXELS_PER_LINE_WIDTH + 1
    for colour, width_px in (("white", line_px + 2), ("black", line_px)):
        for ring in rings:
            points = (shapely.get_coordinates(ring) - frame[:2]) * scale
            pen.line(points.ravel().tolist(), colour, width_px, "curve")
    return picture


def painted_maps(picture: Image.Image, frame: Box, maps: list[Placed]) -> Image.Image:
    """Return a picture of the box `frame` under explanation maps from 0 to 1, smoothed."""
    layers = []
    for values, box in maps:
        size = np.multiply(picture.size, box[2:]) / frame[2:]
        smooth = Image.fromarray(values).resize(
            np.ceil(size).astype(int).tolist(), Image.Resampling.BILINEAR
        )
        layers.append(Placed(ramp_colours(np.asarray(smooth)), box))
    return _over_grey(picture, frame, layers)


def ramp_colours(values: np.ndarray, ramp: Sequence[Colour] = RAMP) -> np.ndarray:
    """Return uint8 RGBA for values from 0 to 1. NaN is transparent."""
    steps = np.linspace(0, 1, 256)
    bands = [np.interp(steps, np.linspace(0, 1, len(ramp)), band) for band in np.transpose(ramp)]
    table = np.column_stack([*bands, np.full(256, _OPACITY)]).astype(np.uint8)
    rgba = table[(np.nan_to_num(values).clip(0, 1) * 255).astype(np.uint8)]
    rgba[np.isnan(values)] = 0
    return rgba


def _over_grey(picture: Image.Image, frame: Box, layers: list[Placed]) -> Image.Image:
    # The stain's own pink and purple would change every colour laid over it.
    picture = picture.convert("L").convert("RGB")
    for layer in layers:
        rgba = _reframe(layer, frame, picture.size)
        picture.paste(rgba, mask=rgba)
    return picture


def _reframe(layer: Placed, frame: Box, size_px: tuple[int, int]) -> Image.Image:
    """Return the part of a layer that lies in `frame`, stretched to `size_px`."""
    rows, cols = layer.values.shape[:2]
    cols_per_px = cols / layer.box.width
    rows_per_px = rows / layer.box.height
    left = (frame.x - layer.box.x) * cols_per_px
    top = (frame.y - layer.box.y) * rows_per_px
    extent = left, top, left + frame.width * cols_per_px, top + frame.height * rows_per_px
    return Image.fromarray(layer.values).transform(size_px, Image.Transform.EXTENT, extent)
