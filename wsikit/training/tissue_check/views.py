"""A sample of windows from each lab, and a finished model's features of them."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.interface.progress import Progress
from wsikit.models.model import Model
from wsikit.models.pretrained import find_pretrained
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.blocks import MAX_BLOCK_PIXELS
from wsikit.planning.options import TileOptions
from wsikit.planning.plan import TilePlan
from wsikit.training.learners.rows import Rows
from wsikit.training.settings import Augmentation
from wsikit.training.windows.augmentation import Changes, draw_changes
from wsikit.training.windows.features import Pass

_TRIAL_FILES = 8
_FIELD_WINDOWS = 9
_MOST_COPIES = 8
_CHUNK_WINDOWS = 128
# Far stronger than a classifier's, since colour, focus and scale are what tell labs apart.
_AUGMENTATION = Augmentation(flip=True, rotate=180, zoom=0.35, stain=1.5, fade=0.5, colour=0.2)
_BLUR_SHARE = 1 / 75


@dataclass(frozen=True)
class Lab:
    """One lab's images of the model's own organ, or of other tissue."""

    name: str
    is_own: bool
    samples: list[Sample]


@dataclass(frozen=True, eq=False)
class LabViews:
    lab: Lab
    features: np.ndarray
    """float32 (views, windows, width): as `classify` sees each window, then augmented copies."""
    images: np.ndarray
    """(windows,): which of the lab's sampled images each is from."""
    cases: np.ndarray
    """(windows,): and which patient, or else slide or file."""


def view_labs(
    model: Model,
    labs: Sequence[Lab],
    windows: int,
    mpp: float | None,
    compute: Compute,
    progress: Progress,
) -> list[LabViews]:
    """The labs of each side share `windows` equally. Features are cached as a probe's are."""
    seen, views = model.preprocessing, []
    pretrained = find_pretrained(str(model.folder), pretrained=True)
    featurizer = pretrained.headless(model.card.backbone, seen)
    blur_px = min(max(seen.read_px) * _BLUR_SHARE, 4)
    unstained = {} if seen.brightfield else {"stain": 0, "fade": 0}
    amounts = _AUGMENTATION.model_copy(update={"blur": blur_px} | unstained)
    step = min(max(MAX_BLOCK_PIXELS // math.prod(seen.read_px), 1), _CHUNK_WINDOWS)
    with ExitStack() as engines:
        backbone = Pass(featurizer, compute.resolved(), engines)
        for done, lab in enumerate(labs):
            progress.advance("Tissue check", done, len(labs))
            share = math.ceil(windows / sum(each.is_own == lab.is_own for each in labs))
            # A lab's own seed keeps its cached features when another lab is added.
            rng = np.random.default_rng(list(os.fsencode(Path(lab.name).name)))
            plans = _sample(featurizer, lab, share, TileOptions(mpp=mpp), rng)
            rows = Rows(np.array([len(plan) * plan.windows_per_tile for plan in plans]))
            pixels = _read(plans, rows, seen.read_px)
            stains = rows.spread(np.array([plan.stain.matrix for plan in plans]))
            changes = [Changes(torch.from_numpy(stains))]
            for copy in range(np.clip(share // len(rows), 1, _MOST_COPIES)):
                # Small images get no stain fit, and that must not be what tells the sides apart.
                some_raw = stains.copy()
                some_raw[copy % 2 :: 2] = np.eye(3)
                changes.append(draw_changes(amounts, some_raw, seen, rng))
            chunks = []
            for part in (slice(start, start + step) for start in range(0, len(rows), step)):
                digest = hashlib.sha256(pixels[part].data).digest()
                stages = [backbone.features(pixels[part], digest, it.part(part)) for it in changes]
                chunks.append([np.hstack(list(each.values())) for each in stages])
            names = [str(plan.sample.stain_group or plan.sample.path) for plan in plans]
            cases = rows.spread(np.unique(names, return_inverse=True)[1])
            images = rows.spread(np.arange(len(plans)))
            views.append(LabViews(lab, np.concatenate(chunks, axis=1), images, cases))
        progress.advance("Tissue check", len(labs), len(labs))
    return views


def _sample(
    model: Model, lab: Lab, windows: int, options: TileOptions, rng: np.random.Generator
) -> list[TilePlan]:
    """About `windows` windows of tissue. Small fields are taken whole, as they will be judged."""
    order = rng.permutation(len(lab.samples))
    samples = [replace(lab.samples[at], label=None, annotation=None) for at in order]
    most = max(math.ceil(windows / len(samples)), _FIELD_WINDOWS)
    with Runner(RunOptions.in_process(), RunSettings(model, options)) as runner:
        plans = runner.plan_cohort(samples[:_TRIAL_FILES])
        per_file = np.mean([min(len(plan) * plan.windows_per_tile, most) for plan in plans])
        if len(samples) > _TRIAL_FILES:
            plans = runner.plan_cohort(samples[: math.ceil(windows / max(float(per_file), 1))])
    kept = [
        plan.select(np.sort(rng.permutation(len(plan))[: max(most // plan.windows_per_tile, 1)]))
        for plan in plans
        if len(plan)
    ]
    if not kept:
        raise WsikitError(f"Found no tissue in {lab.name}. Take it out of the data.")
    return kept


def _read(plans: Sequence[TilePlan], rows: Rows, size_px: tuple[int, int]) -> np.ndarray:
    pixels = np.empty((len(rows), *size_px[::-1], 3), np.uint8)
    with Runner(RunOptions.in_process()) as runner:
        runner.read(plans, pixels)
    return pixels
