"""Lay a result's map over its thumbnail."""

from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw

from wsikit.results.pictures.captions import evidence_reach, is_ranking, relative_evidence
from wsikit.results.pictures.certainty import unsure_cells
from wsikit.results.pictures.colours import RAMP, SIGNED_RAMP, Colour
from wsikit.results.table import Placed, TileTable
from wsikit.results.wording import examined
from wsikit.slides.geometry import Box

UNREADABLE = (0, 0, 0)
_OPACITY, _FAINT_OPACITY = 165, 60


def plain_thumbnail(result: TileTable, max_px: int) -> Image.Image:
    """The thumbnail with `max_px` on its longer side, true to shape even if pixels are not."""
    pixels, box = result.thumbnail
    extent = np.multiply(box[2:], result.header.source.mpp or 1)
    width, height = np.maximum(1, extent / extent.max() * max_px).round().astype(int).tolist()
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def blended_thumbnail(result: TileTable, max_px: int, explained: bool = True) -> Image.Image:
    """The result's map or explanation in colour, over the slide in grey."""
    picture = plain_thumbnail(result, max_px)
    if not result.header.tiles or result.header.source.coordinates == "none":
        return with_outline(picture, result)
    frame = result.thumbnail.box
    if explained and result.explanation is not None:
        _, values, box = result.explanation
        return painted_maps(picture, frame, [Placed(values, box)])
    if result.header.kind == "evidence":
        values, box = result.heatmap("evidence")
        shares = (values / evidence_reach(result.card) + 1) / 2
        layers = [Placed(ramp_colours(shares, SIGNED_RAMP), box)]
    elif is_ranking(result):
        values, box = relative_evidence(result)
        layers = [Placed(ramp_colours(values), box)]
    elif result.header.kind == "attention":
        values, box = result.heatmap("attention")
        layers = [Placed(ramp_colours(values / np.nanmax(values, initial=1e-30)), box)]
    elif result.header.kind == "values":
        (values, box), (low, high) = result.heatmap(result.channels[0]), value_span(result)
        layers = [Placed(ramp_colours((values - low) / (high - low or 1)), box)]
    else:
        values, box = result.top_classes()
        table = [(*colour, _OPACITY) for colour in result.colours.values()]
        rgba = np.array([*table, (0, 0, 0, 0)], np.uint8)[values]
        if result.header.kind == "probabilities":
            rgba[unsure_cells(result), 3] = _FAINT_OPACITY
        layers = [Placed(rgba, box)]
    if result.header.unreadable_tiles:
        values, box = result.unreadable_cells()
        layers.append(Placed(values[..., None] * np.array([*UNREADABLE, 255], np.uint8), box))
    return with_outline(_over_grey(picture, frame, layers), result)


def value_span(result: TileTable) -> tuple[float, float]:
    """The model's own, so that one colour means one value on every slide."""
    assert result.card.outcome is not None
    return result.card.outcome.span


def with_outline(picture: Image.Image, result: TileTable) -> Image.Image:
    """Draw the region that was examined on a picture of the thumbnail, black on a white edge."""
    if (shape := examined(result.header.source)) is not None:
        frame, pen = result.thumbnail.box, ImageDraw.Draw(picture)
        rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(shape)))
        scale, width = np.divide(picture.size, frame[2:]), max(picture.size) // 400 + 1
        for colour, edge in (("white", 2), ("black", 0)):
            for ring in rings:
                points = (shapely.get_coordinates(ring) - frame[:2]) * scale
                pen.line(points.ravel().tolist(), colour, width + edge, "curve")
    return picture


def painted_maps(picture: Image.Image, frame: Box, maps: list[Placed]) -> Image.Image:
    """Explanation maps from 0 to 1, smoothed, over a picture of the box `frame`."""
    layers = []
    for values, box in maps:
        size = np.multiply(picture.size, box[2:]) / frame[2:]
        smooth = Image.fromarray(values).resize(
            np.ceil(size).astype(int).tolist(), Image.Resampling.BILINEAR
        )
        layers.append(Placed(ramp_colours(np.asarray(smooth)), box))
    return _over_grey(picture, frame, layers)


def ramp_colours(values: np.ndarray, ramp: Sequence[Colour] = RAMP) -> np.ndarray:
    """uint8 RGBA for values from 0 to 1. NaN is transparent."""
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
    rows, cols = layer.values.shape[:2]
    per_x, per_y = cols / layer.box.width, rows / layer.box.height
    left, top = (frame.x - layer.box.x) * per_x, (frame.y - layer.box.y) * per_y
    extent = left, top, left + frame.width * per_x, top + frame.height * per_y
    return Image.fromarray(layer.values).transform(size_px, Image.Transform.EXTENT, extent)
