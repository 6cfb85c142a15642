"""The options that say how an input is cut, and the inputs that a model refuses."""

import math
from dataclasses import dataclass
from typing import get_args

from shapely import Geometry, Polygon, make_valid

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.interface.messages import Option
from wsikit.models.card import Preprocessing, StainMethod
from wsikit.models.model import Model
from wsikit.slides import resolution
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.stain import reinhard
from wsikit.stain.macenko import REFERENCE, StainFit
from wsikit.tiling.annotations import Annotations, read_annotations
from wsikit.tiling.grid import MAX_STEPS_PER_TILE, TileSpec

DEFAULT_TILE_PX, DEFAULT_MPP = 224, 0.5
"""Tiles that no model asks for."""


@dataclass(frozen=True)
class TileOptions:
    """What the user may change about a model's preprocessing. `None` keeps the card's."""

    tile_px: int | None = None
    overlap_px: int = 0
    mpp: float | None = None
    """The resolution of the files that state none, or only a writer's default."""
    stain: str | None = None
    outlined: bool = False
    """Only tiles inside `shape`, or else inside each sample's `annotation`, are wanted."""
    shape: Geometry | None = None
    always_grid: bool = False
    """Whether a small image is cut like any other, and not taken as one tile."""

    def __post_init__(self) -> None:
        methods = get_args(StainMethod)
        if self.stain is not None and self.stain not in methods:
            raise UsageError(
                f"{Option('stain')} cannot be '{self.stain}'. {suggest(self.stain, methods)}"
            )
        if self.mpp is not None:
            resolution.from_user(self.mpp)

    def spec(self, preprocessing: Preprocessing) -> TileSpec | None:
        """The tiles for this model, or `None` if it takes whole images."""
        if preprocessing.window_px is None:
            if self.tile_px is not None or self.overlap_px:
                raise UsageError(
                    f"A whole-image model takes no {Option('tile_px')} or {Option('overlap_px')}."
                )
            return None
        tile_px = preprocessing.window_px if self.tile_px is None else (self.tile_px, self.tile_px)
        spec = TileSpec(tile_px, self.overlap_px, preprocessing.mpp)
        _require_useful_step(spec, preprocessing.window_px)
        return spec

    def stain_of(self, preprocessing: Preprocessing) -> tuple[str, StainFit | None]:
        """The stain method and target that will be used."""
        method = self.stain or preprocessing.stain
        if method == "reinhard":
            reinhard.require_extra()
        return method, None if method == "none" else preprocessing.stain_target or REFERENCE

    def outlines(self, slide: Slide, sample: Sample) -> Annotations:
        if self.shape is None:
            assert sample.annotation is not None
            return read_annotations(sample.annotation, slide)
        left, top, right, bottom = self.shape.bounds
        slide.require_overlap(Box(left, top, right - left, bottom - top))
        return Annotations(slide.path, {None: make_valid(self.shape)}, Polygon())

    def open(self, sample: Sample) -> Slide:
        return open_slide(sample.path, mpp=self.mpp, override_mpp=sample.mpp)


def _require_useful_step(spec: TileSpec, window_px: tuple[int, int]) -> None:
    """Refuse tiles so close together that each one's window only repeats its neighbour's."""
    least_step = math.ceil(min(window_px) / MAX_STEPS_PER_TILE)
    if min(spec.tile_px) < min(window_px) and min(spec.tile_px) - spec.overlap_px < least_step:
        raise UsageError(
            f"{Option('tile_px')} less {Option('overlap_px')} must be at least {least_step} px, "
            f"which is 1/{MAX_STEPS_PER_TILE} of the model's window. Give larger tiles or less "
            "overlap."
        )


def require_suitable(slide: Slide, sample: Sample, model: Model) -> None:
    """Refuse an input for which the model's answer would mean nothing."""
    preprocessing = model.preprocessing
    if preprocessing.brightfield:
        slide.require_brightfield()
    if preprocessing.mpp is None:
        if slide.is_whole_slide and sample.region is None:
            raise WsikitError(
                f"{slide.path} is a whole slide, and {model.name} takes single microscope images. "
                "Use a model that has a resolution: see `wsikit models`."
            )
    elif slide.mpp is None:
        raise _no_resolution(slide, model)
    else:
        slide.require_resolution(preprocessing.mpp * _shrinking(preprocessing))


def _shrinking(preprocessing: Preprocessing) -> float:
    """A window that is read at a smaller size needs a scan that is only that fine."""
    return max(min(preprocessing.window_px or (1,)) / min(preprocessing.read_px), 1)


def _no_resolution(slide: Slide, model: Model) -> WsikitError:
    trained = f", trained on {model.card.organ}," if model.card.classes else ""
    return WsikitError(
        f"{slide.path} states no resolution, and {model.name}{trained} needs one. Give its µm/px "
        f"with {Option('mpp')}."
    )


def window_level0(slide: Slide, preprocessing: Preprocessing) -> tuple[float, float]:
    """The size on this slide of a tile model's window."""
    width, height = preprocessing.window_px or preprocessing.read_px
    if preprocessing.mpp is None:
        return width, height
    across, down = slide.require_resolution(preprocessing.mpp * _shrinking(preprocessing))
    return width * preprocessing.mpp / across, height * preprocessing.mpp / down


def is_loose_tile(size_level0: tuple[float, float], window: tuple[float, float]) -> bool:
    """Under two windows each way, an image is one tile: a grid would cut slivers from it."""
    return all(side < 2 * each - 0.5 for side, each in zip(size_level0, window, strict=True))
