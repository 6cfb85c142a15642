"""The tasks that decode or infer. They run on workers, and write nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import shapely
from PIL import Image

import wsikit
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.models.ensemble import class_order
from wsikit.models.loading import Model
from wsikit.pipeline.execution.runtime import Runtime, Watch
from wsikit.pipeline.predicting import predict_blocks
from wsikit.pipeline.settings import Work
from wsikit.planning.blocks import Block
from wsikit.planning.planner import Plan, plan_open
from wsikit.planning.quality import assess
from wsikit.planning.stains import GroupStain, fit_group
from wsikit.results.header import Source
from wsikit.results.store import Explanation
from wsikit.results.writer import THUMBNAIL_PX
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.annotations import Annotations, keep_outlined, read_annotations
from wsikit.tiling.tissue import TissueMask

Stains = tuple[GroupStain, ...]
"""One for each of the work's models."""


Answers = list[tuple[np.ndarray, np.ndarray]]
"""For each block, its tiles' outputs and which of them could be read."""


@dataclass(frozen=True, eq=False)
class Planned:
    """An input, ready for its blocks and its writer."""

    plans: tuple[Plan, ...]
    """One for each model, all on one grid."""
    source: Source
    tissue: TissueMask | None
    thumbnail: np.ndarray | None
    assumed_mpp: bool
    quality: dict[str, float | None]
    flags: list[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Watched(Block):
    watch: Watch

    def read(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts = super().read()
        while True:
            with self.watch(1):
                part = next(parts, None)
            if part is None:
                return
            yield part


def plan_inputs(
    runtime: Runtime, samples: Sequence[Sample], group_stains: Sequence[Stains | None]
) -> list[Planned | WsikitError]:
    """`group_stains` has the fit of each sample's group, which a whole slide does without."""
    answers: list[Planned | WsikitError] = []
    own_stains: dict[object, Stains] = {}
    fingerprint_of = cache(fingerprint)
    for sample, shared in zip(samples, group_stains, strict=True):
        try:
            content, file = fingerprint_of(sample.path), (sample.path, sample.mpp)
            with runtime.work.cutting.open(sample) as slide:
                shared = None if slide.is_whole_slide else shared
                stains = shared or own_stains.get(file)
                answers.append(planned := _plan_input(slide, sample, content, runtime.work, stains))
                if not shared:
                    own_stains[file] = tuple(plan.stain for plan in planned.plans)
        except WsikitError as error:
            answers.append(error)
    return answers


def fit_stains(runtime: Runtime, samples: Sequence[Sample]) -> Stains:
    return tuple(fit_group(samples, model, runtime.work.cutting) for model in runtime.work.models)


def batch_size(runtime: Runtime) -> int:
    """Loads the model, since the batch size depends on the device."""
    return runtime.engines()[0].batch_size


def predict(runtime: Runtime, blocks: Sequence[Sequence[Block]]) -> tuple[Answers, dict[str, Any]]:
    """`blocks` holds the same tiles for each model. Gives their mean, and how it was computed."""
    work, engines = runtime.work, runtime.engines()
    votes = [
        predict_blocks([_Watched(**vars(it), watch=runtime.watch) for it in own], engine)
        for engine, own in zip(engines, blocks, strict=True)
    ]
    facts = {
        "backend": "+".join(sorted({engine.backend for engine in engines})),
        "device": engines[0].compute.device,
        "precision": "+".join(sorted({engine.precision for engine in engines})),
        "batch_size": engines[0].batch_size,
        "versions": _versions(),
    }
    if len(votes) == 1:
        return votes[0], facts
    assert work.card is not None
    orders = [class_order(model, work.card) for model in work.models if isinstance(model, Model)]
    return [
        (
            np.mean([it[0][:, order] for it, order in zip(block, orders, strict=True)], 0),
            np.all([read for _, read in block], 0),
        )
        for block in zip(*votes, strict=True)
    ], facts


def pool(runtime: Runtime, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slide-level head's last step: the tiles' attention, and the slide's probabilities."""
    from wsikit.models.slide_head import pool_slide

    assert runtime.work.card is not None
    return pool_slide(outputs, runtime.work.card)


def explain(runtime: Runtime, block: Block) -> Explanation | None:
    """For the one window of a whole image, if the network's layers can be inspected."""
    with runtime.watch(1):
        [(windows, _)] = block.read()
    try:
        method, maps = runtime.engines()[0].explain(windows, block.stain_matrix)
    except WsikitError:
        return None
    return Explanation(method, maps[0], Box(*block.windows_level0[0, 0]))


@cache
def _versions() -> dict[str, str]:
    return {"wsikit": wsikit.__version__, "torch": version("torch"), "timm": version("timm")}


def _outlines(slide: Slide, sample: Sample, work: Work) -> Annotations:
    if work.shape is None:
        assert sample.annotation is not None
        return read_annotations(sample.annotation, slide)
    left, top, right, bottom = work.shape.bounds
    slide.require_overlap(Box(left, top, right - left, bottom - top))
    return Annotations(slide.path, {None: shapely.make_valid(work.shape)}, shapely.Polygon())


def _plan_input(
    slide: Slide, sample: Sample, content: str, work: Work, stains: Stains | None
) -> Planned:
    plans = [
        plan_open(slide, sample, model, work.cutting, stains[index] if stains else None)
        for index, model in enumerate(work.models)
    ]
    if work.outlined:
        grid = keep_outlined(plans[0].grid, _outlines(slide, sample, work))
        plans = [replace(plan, grid=grid) for plan in plans]
    first, tissue, thumbnail = plans[0], plans[0].tissue, None
    if tissue is None:
        thumbnail, _ = slide.overview(first.box, first.box.fitted(THUMBNAIL_PX))
    else:
        small = Image.fromarray(tissue.thumbnail)
        small.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
        tissue = replace(tissue, thumbnail=np.asarray(small))
    quality, flags = assess(slide, first)
    return Planned(
        plans=tuple(replace(plan, tissue=None) for plan in plans),
        source=Source.of(slide, sample.name, content, first.box, sample.patient),
        tissue=tissue,
        thumbnail=thumbnail,
        assumed_mpp=sample.mpp is None and slide.source.mpp is None,
        quality=quality,
        flags=flags,
    )
