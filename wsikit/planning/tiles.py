"""Plan the tiles of one slide, for a notebook."""

import os
from dataclasses import replace

from wsikit.errors import UsageError
from wsikit.interface.keywords import public
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.needs import Needs
from wsikit.planning.options import DEFAULT_MPP, DEFAULT_TILE_PX, TileOptions
from wsikit.planning.plan import TilePlan
from wsikit.planning.planner import plain_grid, plan_slide
from wsikit.planning.selection import PathLike, Region, select
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.tiling.grid import TileSpec

SlideLike = Slide | PathLike


@public
def plan_tiles(
    slide: SlideLike,
    model: Model | PathLike | None = None,
    *,
    tile_px: int | None = None,
    mpp: float | None = None,
    overlap_px: int | None = None,
    stain: str | None = None,
    region: Region | None = None,
) -> TilePlan:
    """Find a slide's tissue, lay tiles on it, and fit its stain.

    Parameters
    ----------
    slide : Slide or path-like
        For a file that states no resolution, give `open_slide(path, mpp=...)`.
    model : Model, name or path-like, optional
        Plan the very pixels that this model sees in `predict` and `classify`.
    tile_px : int, optional
        The side of a tile, in pixels at `mpp`. By default the model's window, or else 224.
    mpp : float, optional
        The µm/px to read the tiles at. By default the model's, or else 0.5.
    overlap_px : int, optional
        The pixels that neighbouring tiles share. By default as the model says, or else none.
    stain : {"macenko", "vahadane", "reinhard", "none"}, optional
        How the stain is normalised. By default as the model says, or else not at all.
    region : tuple, shapely geometry or path-like, optional
        Keep to (x, y, width, height) or a shape, in level-0 pixels, or to a file of outlines.

    Returns
    -------
    TilePlan

    Examples
    --------
    >>> wsikit.plan_tiles("slide.svs", tile_px=224, mpp=0.5, stain="macenko")
    <TilePlan 'slide.svs': ... tiles, 224 × 224 px at 0.5 µm/px>
    """
    if model is None:
        side = DEFAULT_TILE_PX if tile_px is None else tile_px
        spec = TileSpec((side, side), overlap_px or 0, DEFAULT_MPP if mpp is None else mpp)
        return plan_one(slide, *plain_grid(spec, stain), region)
    model = load_model(model)
    if mpp not in (None, model.preprocessing.mpp):
        raise UsageError(
            f"{model.name} sees {model.preprocessing.describe()}, so leave out mpp. For a file "
            "that states no resolution, give open_slide(path, mpp=...)."
        )
    return plan_one(slide, Needs.of(model), TileOptions(tile_px, overlap_px, stain=stain), region)


def plan_one(
    slide: SlideLike, needs: Needs, options: TileOptions, region: Region | None
) -> TilePlan:
    """Plan one slide in this process. The plan keeps its options, for the scores to record."""
    if isinstance(slide, str | os.PathLike):
        slide = open_slide(slide, mpp=options.mpp)
    selection = select(slide, region)
    [sample] = selection.samples
    options = selection.options(options)
    with options.open(sample) as opened:
        return replace(plan_slide(opened, sample, needs, options), options=options)
