"""The tasks of the graph that decode or infer. They run on workers, and write nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from PIL import Image

import wsikit
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.models.loading import Model, load_model
from wsikit.pipeline.blocks import Block
from wsikit.pipeline.ensemble import class_order
from wsikit.pipeline.planning import Plan, plan_open
from wsikit.pipeline.predicting import predict_blocks
from wsikit.pipeline.quality import assess
from wsikit.pipeline.staining import GroupStain, fit_group
from wsikit.pipeline.watchdog import Watch
from wsikit.pipeline.work import Work
from wsikit.results.header import Source
from wsikit.results.store import Explanation
from wsikit.results.writer import THUMBNAIL_PX
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.annotations import Annotations, keep_outlined, read_annotations
from wsikit.tiling.tissue import TissueMask

if TYPE_CHECKING:
    from wsikit.inference.engine import Engine

Stains = tuple[GroupStain, ...]
"""One for each of the work's models."""


@dataclass(frozen=True)
class Request:
    sample: Sample
    fingerprint: str
    grouped: bool
    group_stains: Stains | None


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
            with self.watch():
                part = next(parts, None)
            if part is None:
                return
            yield part


def plan_inputs(work: Work, requests: Sequence[Request]) -> list[Planned | WsikitError | None]:
    """`None` asks for the input's group to be fitted first, which a whole slide never needs."""
    answers: list[Planned | WsikitError | None] = []
    own_stains: dict[object, Stains] = {}
    for request in requests:
        sample = request.sample
        try:
            with work.cutting.open(sample) as slide:
                shares = request.grouped and not slide.is_whole_slide
                if shares and request.group_stains is None:
                    answers.append(None)
                    continue
                file = sample.path, sample.mpp
                stains = request.group_stains if shares else own_stains.get(file)
                answers.append(planned := _plan_input(slide, request, work, stains))
                if not shares:
                    own_stains[file] = tuple(plan.stain for plan in planned.plans)
        except WsikitError as error:
            answers.append(error)
    return answers


def fit_stains(work: Work, samples: Sequence[Sample]) -> Stains:
    return tuple(fit_group(samples, model, work.cutting) for model in work.models)


def load_models(work: Work) -> list["Engine"]:
    """This process's engine for each model."""
    from wsikit.inference.engine import engine_for

    for model in work.models:
        if type(model) is Model:
            _require_unchanged(model.folder, model.digest)
    return [engine_for(model, work.compute) for model in work.models]


def describe_worker(work: Work) -> tuple[Compute, dict[str, Any]]:
    """The compute that was chosen, and what a result records but resume never compares."""
    engines, model = load_models(work), work.models[0]
    compute, alone = engines[0].compute, len(work.models) == 1
    # A device that cannot run the network ends the run here, and does not fail every slide.
    for engine, member in zip(engines, work.models, strict=True):
        width, height = member.preprocessing.read_px
        engine.run(np.full((1, height, width, 3), 128, np.uint8), np.eye(3, dtype=np.float32))
    return compute, {
        "model_folder": str(model.folder) if alone and isinstance(model, Model) else None,
        "backend": "+".join(sorted({engine.backend for engine in engines})),
        "device": compute.device,
        "precision": "+".join(sorted({engine.precision for engine in engines})),
        "batch_size": compute.batch_size,
        "versions": {
            "wsikit": wsikit.__version__,
            "torch": version("torch"),
            "timm": version("timm"),
        },
    }


def predict(
    work: Work, watch: Watch, blocks: Sequence[Sequence[Block]]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """`blocks` holds the same tiles for each model. Gives each block's mean and what was read."""
    votes = []
    for model, own in zip(work.models, blocks, strict=True):
        answers = predict_blocks(
            [_Watched(**vars(it), watch=watch) for it in own], model, work.compute
        )
        if len(work.models) == 1:
            return answers
        assert isinstance(model, Model)
        assert work.card is not None
        votes.append([(each[:, class_order(model, work.card)], read) for each, read in answers])
    return [
        (np.mean([values for values, _ in block], 0), np.all([read for _, read in block], 0))
        for block in zip(*votes, strict=True)
    ]


def pool(work: Work, _: Watch, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slide-level head's last step: the tiles' attention, and the slide's probabilities."""
    from wsikit.models.slide_head import pool_slide

    assert work.card is not None
    return pool_slide(outputs, work.card)


def explain(work: Work, watch: Watch, block: Block) -> Explanation | None:
    """For the one window of a whole image, if the network's layers can be inspected."""
    from wsikit.inference.explaining import explain_windows

    with watch():
        [(windows, _)] = block.read()
    job = partial(explain_windows, work.models[0], windows, block.stain_matrix, work.compute)
    [engine] = load_models(work)
    try:
        # Only the engine's lane may use a GPU: MPS is not thread-safe.
        on_cpu = engine.compute.device == "cpu"
        method, maps = job() if on_cpu else engine.lanes.submit(job).result()
    except WsikitError:
        return None
    return Explanation(method, maps[0], Box(*block.windows_level0[0, 0]))


@cache
def _require_unchanged(folder: Path, digest: str) -> None:
    """A worker may start days into a run, or on a machine with other files."""
    if load_model(folder).digest != digest:
        raise WsikitError(f"{folder} is no longer the model that this run began with. Restore it.")


def _outlines(slide: Slide, sample: Sample, work: Work) -> Annotations:
    if work.shape is None:
        assert sample.annotation is not None
        return read_annotations(sample.annotation, slide)
    left, top, right, bottom = work.shape.bounds
    slide.require_overlap(Box(left, top, right - left, bottom - top))
    return Annotations(slide.path, {None: shapely.make_valid(work.shape)}, shapely.Polygon())


def _plan_input(slide: Slide, request: Request, work: Work, stains: Stains | None) -> Planned:
    sample = request.sample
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
        source=Source.of(slide, sample.name, request.fingerprint, first.box, sample.patient),
        tissue=tissue,
        thumbnail=thumbnail,
        assumed_mpp=sample.mpp is None and slide.source.mpp is None,
        quality=quality,
        flags=flags,
    )
