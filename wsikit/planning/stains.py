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
from wsikit.planning.needs import Needs, is_loose_tile, require_suitable, window_level0
from wsikit.planning.options import TileOptions
from wsikit.planning.patches import seeded_sample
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
    samples: Iterable[Sample], needs: Needs, options: TileOptions
) -> list[list[Sample]]:
    """Return the samples that the table joins by slide or patient. All others are fitted alone."""
    methods = {options.stain_of(preprocessing)[0] for preprocessing in needs.preprocessings}
    if needs.preprocessing.scale != "physical" or methods == {"none"}:
        return []
    groups = defaultdict(list)
    for sample in samples:
        if sample.stain_group:
            groups[sample.stain_group].append(sample)
    return list(groups.values())


def fit_group(samples: Sequence[Sample], needs: Needs, options: TileOptions) -> Stains:
    """Fit one of `stain_groups`, whatever its order. Whole slides in it take no part."""
    by_path = {sample.path: sample for sample in samples}
    files = [by_path[path] for path in sorted(by_path)]
    chosen = [files[index] for index in seeded_sample(len(files), _PATCHES)]
    by_icc: dict[bool, list[_Patches]] = {feed.icc: [] for feed in needs.preprocessings}
    for sample in chosen:
        try:
            with options.open(sample) as slide:
                if slide.is_whole_slide:
                    continue
                require_suitable(slide, sample, needs)
                count = _PATCHES // len(chosen)
                for icc, sampled in by_icc.items():
                    sampled.append(_sample_tissue(slide, None, needs.preprocessing, count, icc))
        except StorageError:
            raise
        except WsikitError:
            continue  # It fails on its own when it is planned.
    return _fit_each(by_icc.__getitem__, needs, options)


def fit_slide(
    slide: Slide, tissue: TissueMask | None, needs: Needs, options: TileOptions
) -> Stains:
    """Fit a slide or image that stands alone. Pass its whole mask if that is already known."""

    @cache
    def sampled(icc: bool) -> list[_Patches]:
        return [_sample_tissue(slide, tissue, needs.preprocessing, _PATCHES, icc)]

    return _fit_each(sampled, needs, options)


def _fit_each(
    sampled: Callable[[bool], list[_Patches]], needs: Needs, options: TileOptions
) -> Stains:
    """Fit each network's stain. `sampled` gives the patches, with or without the ICC profile."""
    stains = []
    for preprocessing in needs.preprocessings:
        method, target = options.stain_of(preprocessing)
        if method == "none":
            stains.append(GroupStain())
        else:
            with_method = preprocessing.model_copy(update={"stain": method})
            stains.append(_fit(sampled(preprocessing.icc), with_method).towards(target))
    return tuple(stains)


def _fit(sampled: list[_Patches], preprocessing: Preprocessing) -> GroupStain:
    """Fit the glass, the specks and the stains of the patches from one file or several."""
    if not any(len(of_file.pixels) for of_file in sampled):
        return GroupStain(unfitted_because="too little stained tissue")
    patches = np.concatenate([of_file.pixels for of_file in sampled])
    # A model of photographs was trained on their colour casts.
    glass = _glass(sampled, patches, preprocessing.mpp) if preprocessing.mpp else CLEAR_GLASS
    patches = remove_tint(patches, glass)
    # In a window that is read smaller, nuclei would pass for grains of dust.
    is_fine = preprocessing.read_at == "window"
    specks = measure_specks(patches, preprocessing.mpp if is_fine else None)
    is_speck = _thinned(np.array([specks.find(patch) for patch in patches]))
    patches = _thinned(patches)
    usable = _usable_pixels(sampled, patches)
    # The strongest DAB is nearly black, so its hue is judged before specks are left out.
    hues = measure_hues(patches[usable])
    is_immunostain = hues and hues.is_immunostain(photograph=False)
    if not is_immunostain:
        usable &= ~is_speck
    stain = _fit_stains(patches[usable], preprocessing)
    return stain.model_copy(
        update={"hues": hues, "glass": glass, "specks": None if is_immunostain else specks}
    )


def _thinned(patches: np.ndarray) -> np.ndarray:
    """Return every third pixel each way of (N, side, side, ...)."""
    return patches[:, ::_PIXEL_STEP, ::_PIXEL_STEP]


def _usable_pixels(sampled: list[_Patches], thinned: np.ndarray) -> np.ndarray:
    """Return bool (N, side, side): which pixels of all the files' patches are tissue, not ink."""
    usable = np.ones(thinned.shape[:3], bool)
    start = 0
    for of_file in sampled:
        part = slice(start, start + len(of_file.pixels))
        if of_file.on_tissue is not None:
            usable[part] &= of_file.on_tissue & _free_of_ink(thinned[part])
        start = part.stop
    return usable


def _glass(sampled: list[_Patches], patches: np.ndarray, mpp: float) -> Vector:
    """Return the colour of the glass.

    Loose tiles have no mask, but those from a section's edge show its glass between them.
    """
    measured = [of_file.glass for of_file in sampled if of_file.glass]
    if measured:
        return tuple(np.median(measured, axis=0).tolist())
    if len(sampled) < _ENOUGH_WINDOWS:
        return CLEAR_GLASS
    small = _thinned(patches)
    is_white = small.min(-1, keepdims=True) == 255
    is_overhang = is_white.all(1, keepdims=True) | is_white.all(2, keepdims=True)
    mosaic = np.vstack(small * ~is_overhang)
    return detect_tissue(mosaic, mpp * _PIXEL_STEP).glass or CLEAR_GLASS


def _fit_stains(pixels: np.ndarray, preprocessing: Preprocessing) -> GroupStain:
    """Fit (N, 3) pixels by the preprocessing's method, unless too few of them are stained."""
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
    """Read patches of tissue at the model's resolution, whatever the tile size and overlap."""
    size_px = (_PATCH_PX, _PATCH_PX)
    grid = lay_grid(slide.bounds, slide.mpp, TileSpec(size_px, mpp=preprocessing.mpp))
    if preprocessing.mpp and is_loose_tile(slide.bounds[2:], window_level0(slide, preprocessing)):
        tissue = None
    else:
        tissue = tissue or find_tissue(slide)
        grid = keep_tissue(grid, tissue)
    grid = grid.select(seeded_sample(len(grid), patches))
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
    """Return bool (N, 1, 1): which patches show no ink.

    Inked margins are too thin for the mask, and would pass for haematoxylin. Blue and green ink
    absorb far more red light than green, and neither stain does. If most patches look so, it is the
    stain itself.
    """
    red, green, _ = np.moveaxis(optical_density(patches), -1, 0)
    is_ink = (red > _INK_RED_TO_GREEN * green) & is_stained(patches)
    is_inked = is_ink.mean(axis=(1, 2)) > _INK_SHARE
    is_the_stain = 2 * is_inked.sum() > len(is_inked)
    return (~is_inked | is_the_stain)[:, None, None]


def _on_tissue(tissue: TissueMask, boxes: np.ndarray, side: int) -> np.ndarray:
    """Return bool (N, side, side): the mask under each box, which leaves out pen beside tissue."""
    steps = (np.arange(side) + 0.5)[:, None, None] / side
    points = (boxes[:, :2] + steps * boxes[:, 2:] - tissue.box[:2]) / tissue.pixel_level0
    last = np.array(tissue.mask.shape[::-1]) - 1
    columns, rows = points.astype(int).clip(0, last).T
    return tissue.mask[rows[:, :, None], columns[:, None, :]]
