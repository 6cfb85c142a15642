"""Plan an input: its mask, grid and stain fit. Every command that feeds a network starts here."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from dask.system import cpu_count

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.models.card import Preprocessing
from wsikit.models.loading import Model, Runnable
from wsikit.planning.blocks import MAX_BLOCK_PIXELS, Block
from wsikit.planning.options import Cutting, is_loose_tile, require_suitable, window_level0
from wsikit.planning.stains import (
    GroupStain,
    expects_h_and_e,
    fit_group,
    fit_slide,
    require_same_stains,
    stain_groups,
)
from wsikit.progress import SILENT, Progress
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.stain.macenko import StainFit, stain_matrix
from wsikit.tiling.grid import TileGrid, blocks, lay_grid, single_tile
from wsikit.tiling.tissue import TissueMask, find_tissue, keep_tissue
from wsikit.tiling.windows import moved_inside, window_boxes

_MAX_PLANNING_THREADS = 4
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Plan:
    sample: Sample
    box: Box
    """What is classified: the scanned bounds, or the sample's region."""
    bounds: Box
    slide_mpp: tuple[float, float] | None
    given_mpp: float | None
    is_whole_slide: bool
    tissue: TissueMask | None
    """`None` for a labelled tile, image or region, and for a photograph: all of it counts."""
    grid: TileGrid
    window_level0: tuple[float, float]
    window_px: tuple[int, int]
    stain: GroupStain
    stain_target: StainFit | None

    @property
    def stain_matrix(self) -> np.ndarray:
        return stain_matrix(self.stain.fit, self.stain_target)

    @property
    def windows_per_tile(self) -> int:
        return window_boxes(np.array([0, 0, *self.grid.tile_level0]), self.window_level0).shape[1]

    def block(self, indices: np.ndarray) -> Block:
        windows = window_boxes(self.grid.select(indices).boxes_level0, self.window_level0)
        windows = moved_inside(windows, self.bounds)
        file = self.sample.path, self.given_mpp
        return Block(*file, indices, windows, self.window_px, self.stain_matrix, self.stain)

    def block_indices(self, max_windows: int = 256) -> list[np.ndarray]:
        """The grid in groups of neighbours, each to be passed to `block`."""
        max_windows = min(max_windows, MAX_BLOCK_PIXELS // math.prod(self.window_px))
        return blocks(self.grid, max(max_windows // self.windows_per_tile, 1))


def plan_sample(
    sample: Sample, model: Runnable, cutting: Cutting, group_stain: GroupStain | None = None
) -> Plan:
    """`group_stain` is `fit_group`'s answer, for a sample that is in one of `stain_groups`."""
    with cutting.open(sample) as slide:
        return plan_open(
            slide, sample, model, cutting, None if slide.is_whole_slide else group_stain
        )


def plan_samples(
    samples: Sequence[Sample], model: Runnable, cutting: Cutting, progress: Progress = SILENT
) -> list[Plan]:
    """Plan a cohort in this process. The masks are dropped, so that memory stays small."""
    by_file: dict[tuple[object, ...], list[Sample]] = {}
    for sample in samples:
        by_file.setdefault((sample.path, sample.mpp), []).append(sample)
    groups = stain_groups(samples, cutting.staining(model.preprocessing))
    fits = _in_threads(lambda group: fit_group(group, model, cutting), groups, "Stains", progress)
    stains = {sample: fit for group, fit in zip(groups, fits, strict=True) for sample in group}

    def plan_file(rows: list[Sample]) -> list[Plan]:
        plans, own_stain = [], None
        with cutting.open(rows[0]) as slide:
            for row in rows:
                shared = None if slide.is_whole_slide else stains.get(row)
                plans.append(
                    replace(plan_open(slide, row, model, cutting, shared or own_stain), tissue=None)
                )
                own_stain = own_stain if shared else plans[-1].stain
        return plans

    planned = _in_threads(plan_file, list(by_file.values()), "Planning", progress)
    by_row = {id(plan.sample): plan for plans in planned for plan in plans}
    return [by_row[id(sample)] for sample in samples]


def _in_threads(work: Callable[[T], R], items: list[T], task: str, progress: Progress) -> list[R]:
    results = []
    with ThreadPoolExecutor(min(cpu_count(), _MAX_PLANNING_THREADS)) as pool:
        for result in pool.map(work, items):
            results.append(result)
            progress.advance(task, len(results), len(items))
    return results


def plan_open(
    slide: Slide, sample: Sample, model: Runnable, cutting: Cutting, stain: GroupStain | None
) -> Plan:
    require_suitable(slide, sample, model)
    preprocessing = cutting.staining(model.preprocessing)
    box = _extent(slide, sample.region, preprocessing)
    has_slide_head = isinstance(model, Model) and model.card.slide_head is not None
    is_section = has_slide_head or (slide.is_whole_slide and sample.region is None)
    masked = preprocessing.brightfield and (sample.label is None or is_section)
    tissue = find_tissue(slide, box) if masked or preprocessing.crop_to_tissue else None
    if preprocessing.window_px is None:
        grid = single_tile(_whole_image(box, tissue, preprocessing))
        window = grid.tile_level0
    else:
        window = window_level0(slide, preprocessing)
        grid = _tiles(slide, box, window, cutting, preprocessing)
    if tissue is not None:
        kept = keep_tissue(grid, tissue)
        grid = kept if masked or len(kept) else grid
    if len(grid) and any(
        2 * side < each for side, each in zip(slide.bounds[2:], window, strict=True)
    ):
        raise WsikitError(
            f"{slide.path} is under half as wide or high as the window of {model.name} "
            f"({preprocessing.describe()}). Give a larger image, or check its µm/px."
        )
    if cutting.stain == "none" or (preprocessing.stain == "none" and not expects_h_and_e(model)):
        stain = GroupStain()
    stain = stain or fit_slide(slide, None if sample.region else tissue, preprocessing)
    require_same_stains(slide, stain, model)
    return Plan(
        sample=sample,
        box=box,
        bounds=slide.bounds,
        slide_mpp=slide.mpp,
        given_mpp=next((mpp for mpp in (sample.mpp, cutting.mpp) if slide.mpp == (mpp, mpp)), None),
        is_whole_slide=slide.is_whole_slide,
        tissue=tissue,
        grid=grid,
        window_level0=window,
        window_px=preprocessing.read_px,
        stain=stain,
        stain_target=preprocessing.stain_target,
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


def _tiles(
    slide: Slide,
    box: Box,
    window: tuple[float, float],
    cutting: Cutting,
    preprocessing: Preprocessing,
) -> TileGrid:
    spec = cutting.spec(preprocessing)
    assert spec is not None
    grid = lay_grid(box, slide.mpp, spec)
    by_default = spec.tile_px == preprocessing.window_px and not spec.overlap_px
    if len(grid) == 1 or (by_default and is_loose_tile(box[2:], window)):
        return single_tile(box)
    return grid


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
