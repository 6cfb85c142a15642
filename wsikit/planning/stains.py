"""Fit the stain once for a slide, or for a group of loose tiles, on a seeded sample of tissue."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import StorageError, WsikitError
from wsikit.models.card import Preprocessing
from wsikit.models.model import Model
from wsikit.planning.options import TileOptions, is_loose_tile, require_suitable, window_level0
from wsikit.slides.slide import Slide
from wsikit.stain.group import GroupStain
from wsikit.stain.hues import measure_hues
from wsikit.stain.macenko import (
    UnfittableError,
    Vector,
    fit_macenko,
    is_stained,
    optical_density,
)
from wsikit.stain.reinhard import fit_reinhard
from wsikit.stain.specks import measure_specks
from wsikit.stain.tint import CLEAR_GLASS, remove_tint
from wsikit.stain.vahadane import fit_vahadane
from wsikit.tiling.detection import detect_tissue
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask, find_tissue, keep_tissue
from wsikit.tiling.windows import read_boxes

_PATCHES = 128
_PATCH_PX = 150
_PIXEL_STEP = 3
# A fit from less tissue than both of these follows its cells and not its stain.
_ENOUGH_WINDOWS = 6
_ENOUGH_UM2 = 250_000
_INK_RED_TO_GREEN = 1.25
_INK_SHARE = 0.005


Stains = tuple[GroupStain, ...]
"""One for each network of a model."""


class _Patches(NamedTuple):
    pixels: np.ndarray
    """uint8 (N, side, side, 3)."""
    on_tissue: np.ndarray | None
    """bool, for every third pixel each way. All of a loose tile counts."""
    glass: Vector | None


def stain_groups(
    samples: Iterable[Sample], model: Model, options: TileOptions
) -> list[list[Sample]]:
    """The samples that the table joins by slide or patient. All others are fitted alone."""
    groups = defaultdict(list)
    methods = {options.stain_of(each.preprocessing)[0] for each in model.members}
    if model.preprocessing.scale == "physical" and methods != {"none"}:
        for sample in samples:
            if key := sample.stain_group:
                groups[key].append(sample)
    return list(groups.values())


def fit_group(samples: Sequence[Sample], model: Model, options: TileOptions) -> Stains:
    """Fit one of `stain_groups`, whatever its order. Whole slides in it take no part."""
    files = sorted({sample.path: sample for sample in samples}.values(), key=lambda s: s.path)
    chosen = np.sort(np.random.default_rng(0).permutation(len(files))[:_PATCHES])
    sampled: dict[bool, list[_Patches]] = {it.preprocessing.icc: [] for it in model.members}
    for index in chosen:
        try:
            with options.open(files[index]) as slide:
                if not slide.is_whole_slide:
                    require_suitable(slide, files[index], model)
                    patches = _PATCHES // len(chosen)
                    for icc, found in sampled.items():
                        found.append(_sample_tissue(slide, None, model.preprocessing, patches, icc))
        except StorageError:
            raise
        except WsikitError:
            continue  # It fails on its own when it is planned.
    return _fit_each(sampled.__getitem__, model, options)


def fit_slide(
    slide: Slide, tissue: TissueMask | None, model: Model, options: TileOptions
) -> Stains:
    """Fit a slide or image that stands alone. Pass its whole mask if that is already known."""
    sampled = cache(lambda icc: [_sample_tissue(slide, tissue, model.preprocessing, _PATCHES, icc)])
    return _fit_each(sampled, model, options)


def _fit_each(
    sampled: Callable[[bool], list[_Patches]], model: Model, options: TileOptions
) -> Stains:
    stains = []
    for member in model.members:
        method, target = options.stain_of(member.preprocessing)
        if method == "none":
            stains.append(GroupStain())
        else:
            seen = member.preprocessing.model_copy(update={"stain": method})
            stains.append(_fit(sampled(seen.icc), seen).towards(target))
    return tuple(stains)


def _fit(sampled: list[_Patches], preprocessing: Preprocessing) -> GroupStain:
    if not any(len(each.pixels) for each in sampled):
        return GroupStain(unfitted_because="too little stained tissue")
    patches = np.concatenate([each.pixels for each in sampled])
    # A model of photographs was trained on their colour casts.
    glass = _glass(sampled, patches, preprocessing.mpp) if preprocessing.mpp else CLEAR_GLASS
    patches = remove_tint(patches, glass)
    # In a window that is read smaller, nuclei would pass for grains of dust.
    is_fine = preprocessing.read_at == "window"
    specks = measure_specks(patches, preprocessing.mpp if is_fine else None)
    is_speck = np.array([specks.find(patch) for patch in patches])[:, ::_PIXEL_STEP, ::_PIXEL_STEP]
    usable = np.ones_like(is_speck)
    patches = patches[:, ::_PIXEL_STEP, ::_PIXEL_STEP]
    start = 0
    for each in sampled:
        part = slice(start, start := start + len(each.pixels))
        if each.on_tissue is not None:
            usable[part] &= each.on_tissue & _free_of_ink(patches[part])
    # The strongest DAB is nearly black, so its hue is judged before specks are left out.
    hues = measure_hues(patches[usable])
    fills = not (hues and hues.is_immunostain(photograph=False))
    stain = _fit_stains(patches[usable & ~(is_speck & fills)], preprocessing)
    return stain.model_copy(
        update={"hues": hues, "glass": glass, "specks": specks if fills else None}
    )


def _glass(sampled: list[_Patches], patches: np.ndarray, mpp: float) -> Vector:
    """Loose tiles have no mask, but those from a section's edge show its glass between them."""
    if seen := [each.glass for each in sampled if each.glass]:
        return tuple(np.median(seen, axis=0).tolist())
    if len(sampled) < _ENOUGH_WINDOWS:
        return CLEAR_GLASS
    small = patches[:, ::_PIXEL_STEP, ::_PIXEL_STEP]
    white = small.min(-1, keepdims=True) == 255
    overhang = white.all(1, keepdims=True) | white.all(2, keepdims=True)
    mosaic = np.vstack(small * ~overhang)
    return detect_tissue(mosaic, mpp * _PIXEL_STEP).glass or CLEAR_GLASS


def _fit_stains(pixels: np.ndarray, preprocessing: Preprocessing) -> GroupStain:
    if preprocessing.mpp and preprocessing.window_px:
        enough_px = min(
            _ENOUGH_WINDOWS * math.prod(preprocessing.window_px), _ENOUGH_UM2 / preprocessing.mpp**2
        )
        if np.count_nonzero(is_stained(pixels)) * _PIXEL_STEP**2 < enough_px:
            return GroupStain(unfitted_because="too little stained tissue")
    try:
        if preprocessing.stain == "reinhard":
            return GroupStain(lab=fit_reinhard(pixels))
        fit = fit_vahadane if preprocessing.stain == "vahadane" else fit_macenko
        return GroupStain(fit=fit(pixels))
    except UnfittableError as error:
        return GroupStain(unfitted_because=str(error))


def _sample_tissue(
    slide: Slide, tissue: TissueMask | None, preprocessing: Preprocessing, patches: int, icc: bool
) -> _Patches:
    """At the model's resolution, and whatever the tile size and overlap."""
    size_px = (_PATCH_PX, _PATCH_PX)
    grid = lay_grid(slide.bounds, slide.mpp, TileSpec(size_px, mpp=preprocessing.mpp))
    if preprocessing.mpp and is_loose_tile(slide.bounds[2:], window_level0(slide, preprocessing)):
        tissue = None
    else:
        tissue = tissue or find_tissue(slide)
        grid = keep_tissue(grid, tissue)
    grid = grid.select(np.sort(np.random.default_rng(0).permutation(len(grid))[:patches]))
    boxes = grid.boxes_level0
    pixels, readable = read_boxes(slide, boxes, size_px)
    glass = tissue.glass if tissue else None
    if icc:
        pixels = slide.to_srgb(pixels, strict=True)
        if glass:
            glass = tuple(slide.to_srgb(np.array([[glass]], np.uint8)).ravel().tolist())
    if tissue is None:
        return _Patches(pixels[readable], None, None)
    on_tissue = _on_tissue(tissue, boxes[readable], _PATCH_PX // _PIXEL_STEP)
    return _Patches(pixels[readable], on_tissue, glass)


def _free_of_ink(patches: np.ndarray) -> np.ndarray:
    """bool (N, 1, 1). Inked margins are too thin for the mask, and would pass for haematoxylin.

    Blue and green ink absorb far more red light than green, and neither stain does. If most
    patches look so, it is the stain itself.
    """
    red, green, _ = np.moveaxis(optical_density(patches), -1, 0)
    inked = ((red > _INK_RED_TO_GREEN * green) & is_stained(patches)).mean((1, 2)) > _INK_SHARE
    return (~inked | (2 * inked.sum() > len(inked)))[:, None, None]


def _on_tissue(tissue: TissueMask, boxes: np.ndarray, side: int) -> np.ndarray:
    """bool (N, side, side): the mask under each box, so that pen beside tissue is left out."""
    steps = (np.arange(side) + 0.5)[:, None, None] / side
    points = (boxes[:, :2] + steps * boxes[:, 2:] - tissue.box[:2]) / tissue.pixel_level0
    last = np.array(tissue.mask.shape[::-1]) - 1
    columns, rows = points.astype(int).clip(0, last).T
    return tissue.mask[rows[:, :, None], columns[:, None, :]]
