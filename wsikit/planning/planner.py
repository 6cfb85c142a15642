"""Make a sample's `TilePlan`: its mask, grid and stain fit. Every command starts here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image

from wsikit.cohorts.inputs import sample_of
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option
from wsikit.models.card import Backbone, Preprocessing
from wsikit.models.model import Model, headless
from wsikit.planning.options import TileOptions, is_loose_tile, require_suitable, window_level0
from wsikit.planning.plan import Feed, TilePlan
from wsikit.planning.quality import assess
from wsikit.planning.scale import resolution_doubts
from wsikit.planning.stain_check import find_other_stain, require_same_stain
from wsikit.planning.stains import Stains, fit_slide
from wsikit.results.header import Source
from wsikit.results.store import Result
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.stain.group import GroupStain
from wsikit.tiling.annotations import keep_outlined
from wsikit.tiling.grid import TileGrid, TileSpec, lay_grid, single_tile
from wsikit.tiling.tissue import TissueMask, find_tissue, keep_tissue

_THUMBNAIL_PX = 1280
_SMALLEST_TILE_PX = 8
_LARGE_TILE_WINDOWS = 4
_NO_NETWORK = Backbone(name="the tiling", architecture="none")


def plan_samples(
    samples: Sequence[Sample],
    model: Model,
    options: TileOptions,
    group_stains: Sequence[Stains | None] | None = None,
    *,
    shown: bool = True,
) -> list[TilePlan | WsikitError]:
    """Each sample's plan, or why it has none. Neighbouring regions of a slide share its stain fit.

    `group_stains` has the fit of each sample's group, which a whole slide does without. Plans that
    will not be `shown` get no mask, picture or flags, so that a cohort's plans stay small. They are
    not refused for their stain either, which is judged for the cohort as a whole.
    """
    answers: list[TilePlan | WsikitError] = []
    slide, file, own_stains, content_of = None, None, None, cache(fingerprint)
    for sample, shared in zip(samples, group_stains or [None] * len(samples), strict=True):
        try:
            content = content_of(sample.path)
            if slide is None or file != (sample.path, sample.mpp):
                slide, file, own_stains = options.open(sample), (sample.path, sample.mpp), None
            shared = None if slide.is_whole_slide else shared
            plan = plan_slide(slide, sample, model, options, shared or own_stains, content, shown)
            own_stains = own_stains if shared else tuple(feed.stain for feed in plan.feeds)
            answers.append(plan)
        except WsikitError as error:
            answers.append(error)
    return answers


def plan_slide(
    slide: Slide,
    sample: Sample,
    model: Model,
    options: TileOptions,
    stains: Stains | None = None,
    content: str | None = None,
    shown: bool = True,
) -> TilePlan:
    """`stains` and `content`, the slide's fingerprint, are found here unless they are known."""
    require_suitable(slide, sample, model)
    box = _extent(slide, sample.region, model.preprocessing)
    grid, window, tissue = _lay_tiles(slide, sample, box, model, options)
    source = Source.of(slide, sample.name, content or fingerprint(slide.path), box, sample.patient)
    outline_notes: tuple[str, ...] = ()
    if options.outlined:
        outlines = options.outlines(slide, sample)
        grid, source = keep_outlined(grid, outlines), source.outlined(outlines.outlined)
        outline_notes = outlines.notes
    stains = stains or fit_slide(slide, None if sample.region else tissue, model, options)
    other_stain = None
    if model.preprocessing.brightfield:
        other_stain = find_other_stain(
            slide,
            grid.boxes_level0,
            tissue.glass if tissue else None,
            is_section=slide.is_whole_slide and sample.region is None,
            is_photograph=model.preprocessing.mpp is None and not slide.is_whole_slide,
        )
    plan = TilePlan(
        sample=sample,
        source=source,
        grid=grid,
        window_level0=window,
        feeds=tuple(map(Feed, (it.preprocessing for it in model.members), stains)),
        given_mpp=sample_of(slide).mpp,
        is_whole_slide=slide.is_whole_slide,
        stain_method=options.stain_of(model.preprocessing)[0],
        other_stain=other_stain,
        focal_plane=slide.focal_plane,
        notes=slide.notes,
    )
    plan = plan.with_notes(*outline_notes)
    if shown:
        require_same_stain(plan, model)
        plan = _with_pictures(plan, slide, tissue)
    flags, notes = resolution_doubts(slide, grid)
    return replace(plan, flags=(*plan.flags, *flags)).with_notes(*notes)


def plain_grid(spec: TileSpec, stain: str = "none") -> tuple[Model, TileOptions]:
    """What plans tiles that are for no model in particular: each tile is its own window."""
    preprocessing = Preprocessing.model_construct(
        scale="pixel" if spec.mpp is None else "physical",
        window_px=spec.tile_px,
        mpp=spec.mpp,
        input_px=max(spec.tile_px),
        mean=(0, 0, 0),
        std=(1, 1, 1),
        stain="none",
    )
    options = TileOptions(overlap_px=spec.overlap_px, stain=stain, always_grid=True)
    return headless(_NO_NETWORK, preprocessing), options


def plan_of(result: Result, slide: Slide) -> TilePlan:
    """The plan that a stored result was made from, to see its tiles again as the model did."""
    source, seen = result.header.source, result.card.preprocessing
    return TilePlan(
        sample=Sample(slide.path, source.name),
        source=source,
        grid=result.grid,
        window_level0=window_level0(slide, seen) if seen.window_px else result.grid.tile_level0,
        feeds=(Feed(seen, result.header.stain or GroupStain()),),
        given_mpp=sample_of(slide).mpp,
    )


def _extent(slide: Slide, region: Box | None, preprocessing: Preprocessing) -> Box:
    """One window may overhang the slide, as an edge tile does. A larger region is cut to it."""
    if region is None:
        return slide.bounds
    slide.require_overlap(region)
    corner, size = np.array(region[:2]), np.array(region[2:])
    start, end = corner.clip(0), np.minimum(corner + size, slide.size_level0)
    is_inside = (start == corner).all() and (end == corner + size).all()
    is_window = (
        preprocessing.window_px and (size < np.add(window_level0(slide, preprocessing), 1)).all()
    )
    return region if is_inside or is_window else Box(*start.tolist(), *(end - start).tolist())


def _lay_tiles(
    slide: Slide, sample: Sample, box: Box, model: Model, options: TileOptions
) -> tuple[TileGrid, tuple[float, float], TissueMask | None]:
    """The tiles that count, the size of a window, and the mask if one was needed."""
    seen = model.preprocessing
    is_section = bool(model.card.slide_head) or (slide.is_whole_slide and sample.region is None)
    masked = seen.brightfield and (sample.label is None or is_section)
    tissue = find_tissue(slide, box) if masked or seen.crop_to_tissue else None
    if (spec := options.spec(seen)) is None:
        grid = single_tile(_whole_image(box, tissue, seen))
        window = grid.tile_level0
    elif min(spec.tile_px) < _SMALLEST_TILE_PX:
        raise UsageError(
            f"{Option('tile_px')} must be at least {_SMALLEST_TILE_PX} px. Give a larger one."
        )
    else:
        grid, window = lay_grid(box, slide.mpp, spec), window_level0(slide, seen)
        by_default = spec.tile_px == seen.window_px and not spec.overlap_px
        is_one = len(grid) == 1 or (by_default and is_loose_tile(box[2:], window))
        grid = single_tile(box) if is_one and not options.always_grid else grid
    if tissue is not None:
        kept = keep_tissue(grid, tissue)
        grid = kept if masked or len(kept) else grid
        if masked and options.tile_px and not seen.crop_to_tissue:
            _require_mostly_tissue(slide, grid, window, tissue, model)
    if len(grid) and (2 * np.array(slide.bounds[2:]) < window).any():
        raise WsikitError(
            f"{slide.path} is under half as wide or high as the window of {model.name} "
            f"({seen.describe()}). Give a larger image, or check its µm/px."
        )
    return grid, window, tissue


def _require_mostly_tissue(
    slide: Slide, grid: TileGrid, window: tuple[float, float], tissue: TissueMask, model: Model
) -> None:
    """Refuse tiles so large that glass would outvote most of the tissue, and take its label."""
    is_large = np.prod(grid.tile_level0) > _LARGE_TILE_WINDOWS * np.prod(window)
    if not (is_large and len(grid) and model.card.non_tissue_classes):
        return
    boxes = grid.boxes_level0
    end = np.add(tissue.box[:2], tissue.box[2:])
    boxes[:, 2:] = np.minimum(boxes[:, 2:], end - boxes[:, :2])
    shares = tissue.fractions(boxes)
    areas = shares * boxes[:, 2:].prod(1)
    if areas[shares < 0.5].sum() > areas.sum() / 2:
        raise WsikitError(
            f"Tiles of this size are mostly glass on {slide.path}, so {model.name} would take "
            f"most of its tissue for glass. Give a smaller {Option('tile_px')}."
        )


def _whole_image(box: Box, tissue: TissueMask | None, preprocessing: Preprocessing) -> Box:
    if preprocessing.crop_to_tissue and tissue is not None and tissue.mask.any():
        rows, columns = (np.flatnonzero(tissue.mask.any(axis)) for axis in (1, 0))
        across, down = tissue.pixel_level0
        width, height = (np.ptp(columns) + 1) * across, (np.ptp(rows) + 1) * down
        box = Box(box.x + columns[0] * across, box.y + rows[0] * down, width, height)
    if preprocessing.fit == "crop":
        side = min(box.width, box.height)
        return Box(box.x + (box.width - side) / 2, box.y + (box.height - side) / 2, side, side)
    return box


def _with_pictures(plan: TilePlan, slide: Slide, tissue: TissueMask | None) -> TilePlan:
    box = plan.source.region
    small_tissue = None
    if tissue is None:
        thumbnail, _ = slide.overview(box, box.fitted(_THUMBNAIL_PX))
    else:
        small = Image.fromarray(tissue.thumbnail)
        small.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
        thumbnail = np.asarray(small)
        small_tissue = replace(tissue, thumbnail=thumbnail, pen=None)
    plan = replace(plan, tissue=small_tissue, thumbnail=slide.to_srgb(thumbnail))
    return assess(slide, plan, tissue)
