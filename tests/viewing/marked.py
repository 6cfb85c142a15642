"""A slide with a dark square at a known place, and a result that calls that square tumour."""

import numpy as np

from tests.builders import write_scn, write_tiff
from tests.results.making import make_scores
from wsikit.results.header import Source
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask

SIZE = 2103, 1501
MARK = Box(900, 600, 600, 300)


def write_marked(folder, mpp=(0.5, 0.5), overlap=0, region=None, scanned_from=None):
    """Tiles are 150 px at level 0, and only those wholly on the mark or far from it are kept.

    The tissue is the mark, and the strip along the left edge that those far tiles cover.
    """
    pixels = np.full((SIZE[1], SIZE[0], 3), 235, np.uint8)
    pixels[600:900, 900:1500] = 60
    if scanned_from:
        scanned = pixels[scanned_from[1] :, scanned_from[0] :]
        path = write_scn(folder / "marked.scn", scanned, corner=scanned_from, size=(4000, 3000))
    else:
        path = write_tiff(folder / "marked.tif", pixels, mpp=mpp, tile=(256, 256))
    with open_slide(path) as slide:
        source = Source.of(slide, path.name, fingerprint(path), region)
        thumbnail = slide.read_box(
            source.region, (round(source.region.width / 3), round(source.region.height / 3))
        )
    grid = lay_grid(source.region, None, TileSpec((150, 150), overlap))
    x, y = grid.boxes_level0[:, :2].T
    on_mark = (x >= 900) & (x <= 1350) & (y >= 600) & (y <= 750)
    keep = on_mark | (x < 450)
    grid = grid.select(keep)
    on_mark = on_mark[keep]
    probabilities = np.where(on_mark[:, None], [0.02, 0.08, 0.9], [0.02, 0.88, 0.1])
    probabilities[np.flatnonzero(on_mark)[-1]] = 0, 0.01, 0.99
    probabilities[0] = 0.3, 0.4, 0.3
    is_tissue = thumbnail[..., 0] < 150
    strip_px = grid.boxes_level0[~on_mark, 0].max() + 150 - source.region.x
    is_tissue[:, : round(strip_px / 3)] = True
    tissue = TissueMask(is_tissue, source.region, thumbnail, 0.0)
    make_scores(source, grid, probabilities, tissue=tissue).save(
        folder / "marked.zarr", overwrite=True
    )
    return folder / "marked.zarr"
