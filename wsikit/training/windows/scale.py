"""Choose a model's scale and window from its training data."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median_high
from typing import Literal

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option
from wsikit.models.backbones import ResolvedBackbone
from wsikit.models.card import MAX_SIDE_PX, Preprocessing
from wsikit.planning.options import DEFAULT_MPP, DEFAULT_TILE_PX
from wsikit.slides.discovery import PROFILE_LEFT_OUT
from wsikit.stain.macenko import REFERENCE
from wsikit.training.settings import Settings

_SAME_SIZE = 1.1


def choose_preprocessing(
    cohort: Cohort, settings: Settings, backbone: ResolvedBackbone
) -> Preprocessing:
    """Physical if resolutions are known, else pixel with a tile size, else whole-image.

    The stain target is the customary one, as in `embed`, until the groups' fits are known.
    """
    mpps = [
        fact.mpp_with(sample.mpp, settings.mpp)
        for sample, fact in zip(cohort.samples, cohort.facts, strict=True)
    ]
    scale = settings.scale or _infer_scale(cohort, settings, mpps)
    window_px = mpp = None
    if scale == "physical":
        if None in mpps:
            raise WsikitError(
                f"{cohort.samples[mpps.index(None)].name} states no resolution. Give its µm/px "
                f"with {Option('mpp')} or an 'mpp' column, or use none with "
                f"{Option('scale', 'whole-image')} or pixel."
            )
        window_px, mpp = _physical(cohort, settings, np.array(mpps))
    elif settings.target_mpp:
        raise UsageError(f"{Option('target_mpp')} goes with the physical scale, not with {scale}.")
    elif scale == "pixel":
        if settings.tile_size is None:
            raise UsageError(f"{Option('scale', 'pixel')} needs {Option('tile_px')}.")
        window_px = settings.tile_size, settings.tile_size
    if settings.fit == "crop" and window_px:
        raise UsageError(f"{Option('fit', 'crop')} goes with {Option('scale', 'whole-image')}.")
    for folder in {sample.path.parent for sample in cohort.samples} if settings.icc else ():
        if (folder / PROFILE_LEFT_OUT).exists():
            raise UsageError(
                f"The tiles in {folder} lack their slide's ICC profile, so the model would learn "
                "other colours than it will see. Train on the slides, or leave out "
                f"{Option('icc', True)}."
            )
    stain = settings.stain or ("none" if settings.photographs else backbone.stain)
    return Preprocessing(
        scale="whole_image" if scale == "whole-image" else scale,
        window_px=window_px,
        mpp=mpp,
        fit=settings.fit,
        crop_to_tissue=settings.crop_to_tissue,
        input_px=settings.input_size or backbone.input_px,
        read_at=settings.read_at,
        icc=settings.icc,
        mean=backbone.mean,
        std=backbone.std,
        stain=stain,
        stain_target=None if stain == "none" else REFERENCE,
        brightfield=not settings.photographs,
    )


@contextmanager
def trying_input(name: str, input_px: int) -> Iterator[None]:
    """For a backbone's first pass: some can be built at a size at which they cannot run."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(
            f"{name} cannot take {input_px} px. Change {Option('input_px')}: {cause}"
        ) from None


def _infer_scale(
    cohort: Cohort, settings: Settings, mpps: list
) -> Literal["physical", "pixel", "whole-image"]:
    if settings.photographs:
        mpps = []  # What a camera writes there is no scale of the subject.
    if any(mpps) or settings.target_mpp or _sections(cohort).any():
        return "physical"
    return "pixel" if settings.tile_size else "whole-image"


def _sections(cohort: Cohort) -> np.ndarray:
    """Marks the slides, which have no size that a window could take after."""
    return np.array(
        [
            sample.region is None and (fact.is_whole_slide or sample.annotation is not None)
            for sample, fact in zip(cohort.samples, cohort.facts, strict=True)
        ]
    )


def _physical(
    cohort: Cohort, settings: Settings, mpps: np.ndarray
) -> tuple[tuple[int, int], float]:
    fields = np.flatnonzero(~_sections(cohort))
    typical = median_high((mpps[fields] if len(fields) else mpps).max(axis=1).tolist())
    # Slides near 0.5 µm/px are all worked at that, so that their models and features agree.
    finest = DEFAULT_MPP if not len(fields) and typical < DEFAULT_MPP * _SAME_SIZE else typical
    mpp = settings.target_mpp or float(f"{finest:.5g}")
    side = settings.tile_size or DEFAULT_TILE_PX
    if settings.tile_size or settings.mode == "mil" or not len(fields):
        return (side, side), mpp
    sizes_level0 = [
        region[2:] if (region := cohort.samples[i].region) else cohort.facts[i].size_px
        for i in fields
    ]
    sizes = np.maximum(np.round(np.array(sizes_level0) * mpps[fields] / mpp).astype(int), 1)
    if np.all(sizes.max(0) <= sizes.min(0) * _SAME_SIZE) and sizes.max() <= MAX_SIDE_PX:
        return (median_high(sizes[:, 0].tolist()), median_high(sizes[:, 1].tolist())), mpp
    side = min(side, median_high(sizes.min(axis=1).tolist()))
    return (side, side), mpp
