"""Draw nuclei over a picture of their slide: each outline in a field, and the hot spot's ring."""

import numpy as np
from PIL import Image, ImageDraw

from wsikit.results.maps.raster import Raster
from wsikit.results.nuclei.density import HOT_SPOT_MM
from wsikit.results.nuclei.table import Grade, Nuclei
from wsikit.results.table import TileTable

_LONGEST_OUTLINED_UM = 800
_SMOOTHING = 2
_PIXELS_PER_LINE_WIDTH = 400


def shows_outlines(table: TileTable) -> bool:
    """Return whether a result is of nuclei, in a field so small that a picture can show each."""
    source = table.header.source
    if not table.kind.has_nuclei or source.mpp is None:
        return False
    return bool(np.multiply(source.region[2:], source.mpp).max() <= _LONGEST_OUTLINED_UM)


def outline_sheet(nuclei: Nuclei, raster: Raster) -> Image.Image:
    """Return RGBA with the outline of each nucleus and of each deposit, in its grade's colour."""
    rows, cols = raster.shape
    sheet = Image.new("RGBA", (cols * _SMOOTHING, rows * _SMOOTHING))
    pen = ImageDraw.Draw(sheet)
    shown = nuclei.in_box(raster.box)
    outlines = (shown.outlines_level0 - raster.box[:2]) / raster.pixel_level0 * _SMOOTHING
    rings = np.concatenate([outlines, outlines[:, :1]], axis=1)
    for ring, grade in zip(rings, shown.grades.tolist(), strict=True):
        if grade != Grade.REMOVED:
            pen.line(ring.ravel().tolist(), nuclei.grade_colours[grade], _SMOOTHING)
    return sheet.reduce(_SMOOTHING)


def hot_spot_sheet(table: TileTable, raster: Raster) -> Image.Image:
    """Return RGBA with a ring round the hot spot, if there is one."""
    rows, cols = raster.shape
    sheet = Image.new("RGBA", (cols, rows))
    x = table.header.totals.get("hot_spot_x")
    y = table.header.totals.get("hot_spot_y")
    if x is None or y is None:
        return sheet
    centre = np.subtract((x, y), raster.box[:2]) / raster.pixel_level0
    radii = 500 * HOT_SPOT_MM / np.multiply(table.nuclei.mpp, raster.pixel_level0)
    line_px = max(raster.shape) // _PIXELS_PER_LINE_WIDTH + 1
    outside = radii + line_px
    ImageDraw.Draw(sheet).ellipse(
        [*(centre - outside), *(centre + outside)], outline=(230, 0, 30), width=line_px
    )
    return sheet
