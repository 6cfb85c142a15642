"""The tiles in which nuclei are sought, and the part of a slide in which they count."""

import hashlib
from dataclasses import replace

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.models.card import Preprocessing
from wsikit.planning.options import TileOptions
from wsikit.planning.patches import seeded_sample
from wsikit.results.kinds.base import Scope
from wsikit.results.maps.raster import Placed, Raster
from wsikit.results.nuclei import seams
from wsikit.results.nuclei.stains import highlights
from wsikit.results.store import Result, open_result
from wsikit.results.wording import examined
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.stain.group import GroupStain
from wsikit.stain.hues import OtherStain
from wsikit.tiling.grid import TileGrid, TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask
from wsikit.tiling.windows import read_boxes

# A pale counterstain can pass for glass, so a field or a small region is searched whole.
_MOST_TILES_SEARCHED_WHOLE = 64
_LEAST_TISSUE = 0.002
# On a slide, so is any tile that is less smooth than glass. In grey levels, and as a share.
_LEAST_GRAIN = 4
_LEAST_GRAINED = 0.1

# The network has seen little glass that is darker than this grey level in any channel.
_DIMMEST_FAMILIAR_GLASS = 200
_MOST_PINK_IN_LAMP = 3
_LAMP_TILES = 8
_LAMP_TILE_PX = 112


def lay_nucleus_tiles(
    slide: Slide,
    tissue: TissueMask,
    preprocessing: Preprocessing,
    options: TileOptions,
) -> tuple[TileGrid, Scope]:
    """Return every tile that touches tissue, and a scope that is all of the slide."""
    assert preprocessing.window_px is not None
    assert preprocessing.mpp is not None
    side_px = seams.tile_px(preprocessing.window_px[0], preprocessing.mpp)
    grid = lay_grid(tissue.box, slide.mpp, TileSpec((side_px, side_px), mpp=preprocessing.mpp))
    if len(grid) > _MOST_TILES_SEARCHED_WHOLE:
        is_tissue = tissue.fractions(grid.boxes_level0) > _LEAST_TISSUE
        grained = replace(tissue, mask=_is_grained(tissue))
        grid = grid.select(is_tissue | (grained.fractions(grid.boxes_level0) > _LEAST_GRAINED))
    return grid, Scope(assumed_stain=options.assume_stain)


def fit_lamp(slide: Slide, tissue: TissueMask, grid: TileGrid) -> GroupStain:
    """Return a correction for a dim or yellow lamp, under which pale nuclei would be missed."""
    glass = tissue.glass or _lightest_colour(slide, tissue.box, grid)
    if glass is None or min(glass) >= _DIMMEST_FAMILIAR_GLASS:
        return GroupStain()
    return GroupStain(glass=glass)


def keep_within(
    grid: TileGrid, sample: Sample, name: str
) -> tuple[TileGrid, Placed, tuple[str, ...]]:
    """Return the tiles that touch a class on the sample's map, that class's mask, and notes."""
    mapped = open_map(sample, name)
    within = Placed(mapped.map.mask(name), mapped.map.box)
    return grid.select(_touches(grid, within)), within, tuple(_within_notes(mapped, name))


def open_map(sample: Sample, name: str) -> Result:
    """Return the result whose map says where a sample's nuclei count, if it can be trusted."""
    if sample.within is None:
        raise WsikitError(
            f"{sample.title} has no map in the results that {Option('within')} names. Classify "
            "this very file into that folder: the map of another section does not fit it."
        )
    mapped = open_result(sample.within)
    header = mapped.header
    if header.unreadable_tiles or header.is_unfamiliar:
        fault = "is of unfamiliar tissue" if header.is_unfamiliar else "has unreadable tiles"
        raise WsikitError(
            f"{sample.within} {fault}, so it cannot say where {name} is. Classify the slide "
            f"again, or outline the place and use {Option('region')}."
        )
    if name not in header.areas:
        raise WsikitError(f"The map in {sample.within} has no class {name!r}.")
    return mapped


def map_digest(sample: Sample, name: str) -> str:
    """Return a hash that changes when the map does that a sample is counted within."""
    header = open_map(sample, name).header
    facts = header.provenance.settings.model_dump_json(), header.marks_digest, header.areas[name]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def require_known_stain(slide: Slide, stain: OtherStain | None, options: TileOptions) -> None:
    """Refuse a stain that is neither H&E nor haematoxylin with DAB, unless the user names it."""
    if stain in (OtherStain.GREY, OtherStain.RED_AND_BLUE) and options.assume_stain is None:
        raise WsikitError(
            f"{slide.path} {stain.value}. Nuclei are found only in H&E, and in haematoxylin with "
            f"DAB. If it is one of those, say which with {Option('assume_stain')}."
        )


def _lightest_colour(slide: Slide, box: Box, grid: TileGrid) -> tuple[float, float, float] | None:
    """Return the colour of the highlights of a few tiles, unless it may be that of eosin."""
    tiles = grid.boxes_level0[seeded_sample(len(grid), _LAMP_TILES)]
    left, top, width, height = box
    ends = np.minimum(tiles[:, :2] + tiles[:, 2:], (left + width, top + height))
    starts = np.maximum(ends - tiles[:, 2:], (left, top))
    boxes = np.hstack([starts, ends - starts])
    pixels, readable = read_boxes(slide, boxes, (_LAMP_TILE_PX, _LAMP_TILE_PX))
    if not readable.any():
        return None
    densities = np.array([highlights(tile) for tile in pixels[readable]])
    lightest = densities[densities.sum(axis=1).argmin()]
    red, green, blue = (255 * 10**-lightest).tolist()
    if green < min(red, blue) - _MOST_PINK_IN_LAMP:
        return None
    return red, green, blue


def _is_grained(tissue: TissueMask) -> np.ndarray:
    """Return bool like the mask: where the red of the thumbnail differs from the next pixel's."""
    red = tissue.thumbnail[..., 0].astype(np.int16)
    is_grained = np.abs(np.diff(red, append=red[:, -1:])) >= _LEAST_GRAIN
    return is_grained if tissue.obscured is None else is_grained & ~tissue.obscured


def _touches(grid: TileGrid, placed: Placed) -> np.ndarray:
    """Return bool (tiles,): which tiles hold any of a mask."""
    mask, box = placed
    pixel_level0 = Raster(box, mask.shape).pixel_level0
    least_share = 0.01 * np.prod(pixel_level0) / np.prod(grid.tile_level0)
    return TissueMask(mask, Box(*box), mask, 0).fractions(grid.boxes_level0) > least_share


def _within_notes(mapped: Result, name: str) -> list[str]:
    model = mapped.header.provenance.model
    notes = [f"Only nuclei that lie in {name}, as {model} mapped it, count: of any cell type."]
    if examined(mapped.header.source) is not None:
        notes.append("That map covers only a region of the slide.")
    return notes
