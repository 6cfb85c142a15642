"""Paint a map's classes as a clear sheet, with a light fill and an outline for each."""

import numpy as np
from PIL import Image

from wsikit.results.maps.raster import Raster
from wsikit.results.maps.tissue_map import Gap, TissueMap
from wsikit.results.pictures.key import NOT_EXAMINED_COLOUR, map_colours, unsure_pixels
from wsikit.results.table import TileTable

# Opacities, out of 255. The class that the model looks for is filled more strongly than the rest.
_FILL = 64
_POSITIVE_FILL = 95
_UNSURE_SHARE = 0.5
_UNFAMILIAR_OUTLINE = 190
_GAP_FILL = 50
_HATCH = 200

_PIXELS_PER_LINE_WIDTH = 450
_HATCH_PERIOD_LINES = 4
_SMOOTHED_FROM_ZOOM = 1.3
"""From this many of the picture's pixels for each of the map's, those would show as steps."""


def map_sheet(table: TileTable, raster: Raster, *, outlined: bool = True) -> Image.Image:
    """Return the map as RGBA on a raster's pixels. What was not examined is hatched."""
    codes = _codes(table.map, raster)
    is_gap = codes == len(table.map.classes) + 1
    line_px = max(round(max(raster.shape) / _PIXELS_PER_LINE_WIDTH), 1)

    is_faint = unsure_pixels(table, raster)
    if is_gap.any():
        is_faint[is_gap] = ~hatching(raster.shape, line_px)[is_gap]
    styles = is_faint.astype(np.uint8)
    if outlined:
        styles[_near_a_border(codes, line_px)] = 2

    looks = _looks(table)
    pixels = looks.view(np.uint32).ravel().take(codes * looks.shape[1] + styles)
    return Image.fromarray(pixels.view(np.uint8).reshape(*raster.shape, 4))


def hatching(shape: tuple[int, ...], line_px: int) -> np.ndarray:
    """Return bool (rows, cols): diagonal lines."""
    rows, cols = shape
    is_line = np.arange(rows + cols - 1) % (_HATCH_PERIOD_LINES * line_px + 1) < line_px
    return np.lib.stride_tricks.sliding_window_view(is_line, cols)


def outline_opacity(table: TileTable) -> int:
    """Return how strongly outlines are drawn, out of 255. On unfamiliar tissue they are faint."""
    return _UNFAMILIAR_OUTLINE if table.header.is_unfamiliar else 255


def _fill_opacities(table: TileTable) -> list[int]:
    """Return how strongly each of the map's classes is filled, out of 255."""
    positive_class = table.card.positive_class if table.header.rule else None
    if table.header.is_unfamiliar:  # Tumour that stood out would read as a finding.
        positive_class = None
    return [_POSITIVE_FILL if name == positive_class else _FILL for name in table.map.classes]


def _looks(table: TileTable) -> np.ndarray:
    """Return uint8 (codes, 3, 4): the RGBA of each code's fill, faint fill and outline."""
    outline = outline_opacity(table)
    looks = [[(0, 0, 0, 0)] * 3]
    for colour, fill in zip(map_colours(table).values(), _fill_opacities(table), strict=True):
        looks.append([(*colour, alpha) for alpha in (fill, round(fill * _UNSURE_SHARE), outline)])
    looks.append([(*NOT_EXAMINED_COLOUR, alpha) for alpha in (_HATCH, _GAP_FILL, _HATCH)])
    return np.array(looks, np.uint8)


def _codes(tissue_map: TissueMap, raster: Raster) -> np.ndarray:
    """Return for each pixel 0 on glass, its class counted from 1, or one more for a gap."""
    codes = tissue_map.labels + 1
    codes[tissue_map.gaps != Gap.NONE] = len(tissue_map.classes) + 1
    zoom = tissue_map.raster.pixel_level0[0] / raster.pixel_level0[0]
    if zoom < _SMOOTHED_FROM_ZOOM:
        return raster.nearest(codes, tissue_map.box, outside=0)
    return _enlarged(codes, tissue_map.raster, raster)


def _enlarged(codes: np.ndarray, source: Raster, target: Raster) -> np.ndarray:
    """Return codes on finer pixels inside their own box, with smooth borders between them."""
    extent = source.extent_of(target.box)
    size = target.shape[1], target.shape[0]
    enlarged = np.zeros(target.shape, codes.dtype)
    best_share = np.zeros(target.shape, np.uint8)
    for code in np.flatnonzero(np.bincount(codes.ravel())):
        mask = Image.fromarray((codes == code) * np.uint8(255))
        share = np.asarray(mask.resize(size, Image.Resampling.BILINEAR, extent))
        np.putmask(enlarged, share > best_share, code)
        np.maximum(best_share, share, out=best_share)
    return enlarged


def _near_a_border(codes: np.ndarray, reach_px: int) -> np.ndarray:
    """Mark the pixels that have another code within `reach_px`, across or down."""
    is_near = np.zeros(codes.shape, bool)
    for step in range(1, reach_px + 1):
        differs = codes[step:] != codes[:-step]
        is_near[step:] |= differs
        is_near[:-step] |= differs
        differs = codes[:, step:] != codes[:, :-step]
        is_near[:, step:] |= differs
        is_near[:, :-step] |= differs
    return is_near
