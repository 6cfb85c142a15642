"""Paint a map's classes as a clear sheet, with a light fill and an outline for each."""

import numpy as np
from PIL import Image

from wsikit.results.maps.raster import Raster
from wsikit.results.maps.tissue_map import Gap, TissueMap
from wsikit.results.pictures.key import NOT_EXAMINED_COLOUR, map_colours, unsure_pixels
from wsikit.results.table import TileTable

# Opacities, out of 255.
_FILL = 64
_STRESSED_FILL = 95
_UNSURE_SHARE = 0.5
_UNFAMILIAR_OUTLINE = 190
_HATCH = 200

_GAP_VEIL = 255, 255, 255, 100
"""The RGBA between a hatching's lines, which would not show on ink or a fold without it."""

_EDGE_SHARE = 0.5
"""Of an outline's opacity, where any class but the one that is looked for meets the glass."""

# A pixel's style, after 0 for the fill and 1 for the faint fill.
_BORDER = 2
_EDGE = 3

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
        # Bold lines along the glass would turn fat, which is mostly edge, into a scribble.
        styles[_near_a_border(codes, 1, ignores_glass=False)] = _EDGE
        styles[_near_a_border(codes, line_px, ignores_glass=True)] = _BORDER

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


def stressed_class(table: TileTable) -> str | None:
    """Return the class that the model looks for, which is drawn more strongly than the rest."""
    if table.header.is_unfamiliar:  # Tumour that stood out would read as a finding.
        return None
    return table.card.positive_class if table.header.rule else None


def _looks(table: TileTable) -> np.ndarray:
    """Return uint8 (codes, styles, 4): each code's RGBA as a fill, faint fill, border and edge."""
    outline = outline_opacity(table)
    looks = [[(0, 0, 0, 0)] * 4]
    for name, colour in map_colours(table).items():
        is_stressed = name == stressed_class(table)
        fill = _STRESSED_FILL if is_stressed else _FILL
        edge = outline if is_stressed else round(outline * _EDGE_SHARE)
        opacities = fill, round(fill * _UNSURE_SHARE), outline, edge
        looks.append([(*colour, opacity) for opacity in opacities])
    gap_line = *NOT_EXAMINED_COLOUR, _HATCH
    gap_edge = *NOT_EXAMINED_COLOUR, round(_HATCH * _EDGE_SHARE)
    looks.append([gap_line, _GAP_VEIL, gap_line, gap_edge])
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


def _near_a_border(codes: np.ndarray, reach_px: int, ignores_glass: bool) -> np.ndarray:
    """Mark the pixels that have another code within `reach_px`, across or down."""
    is_near = np.zeros(codes.shape, bool)
    is_tissue = codes != 0
    for step in range(1, reach_px + 1):
        down = np.s_[step:], np.s_[:-step]
        across = np.s_[:, step:], np.s_[:, :-step]
        for later, earlier in (down, across):
            differs = codes[later] != codes[earlier]
            if ignores_glass:
                differs &= is_tissue[later] & is_tissue[earlier]
            is_near[later] |= differs
            is_near[earlier] |= differs
    return is_near
