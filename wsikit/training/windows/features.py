"""A frozen backbone's features of windows, from the engine that `classify` uses, with a cache."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.interface.progress import Progress
from wsikit.models.card import Backbone
from wsikit.models.model import Model
from wsikit.models.network import Network
from wsikit.pipeline.feature_cache import FeatureCache, feature_key
from wsikit.planning.blocks import MAX_BLOCK_PIXELS
from wsikit.training.job import Job
from wsikit.training.windows.augmentation import Changes, draw_changes
from wsikit.training.windows.data import Windows
from wsikit.training.windows.scale import trying_input

_CHUNK_WINDOWS = {"cpu": 128, "mps": 256, "cuda": 1024}


class Features:
    """For each view of each window: the normalised one, then augmented ones, or else the raw one.

    One pass serves every candidate that pools stages. A chunk of windows is cached under a hash
    of its pixels and of all that is done to them, so a killed run loses one chunk.
    """

    def __init__(self, job: Job, windows: Windows, compute: Compute, progress: Progress) -> None:
        views = _views(job, windows)
        self.targets = np.tile(windows.rows.spread(job.targets), (len(views), 1, 1))
        """bool (views, windows, classes): what each is taught as."""
        if blank := job.card.non_tissue_classes:
            is_glass = np.array([each.mostly_glass for each in views])
            self.targets[is_glass] = [name == blank[0] for name in job.card.classes]
        size = len(windows.pixels)
        step = MAX_BLOCK_PIXELS // math.prod(windows.preprocessing.read_px)
        step = min(max(step, 1), _CHUNK_WINDOWS[compute.device])
        self._by_stage: dict[int, np.ndarray] = {}
        models = [
            job.pretrained.headless(it, windows.preprocessing) for it in _passes(job.candidates)
        ]
        with ExitStack() as engines:
            passes = [Pass(model, compute, engines) for model in models]
            for start in range(0, size, step):
                rows = slice(start, start + step)
                pixels = windows.pixels[rows]
                digest = hashlib.sha256(pixels.data).digest()
                for index, view in enumerate(views):
                    for each in passes:
                        self._keep(index, rows, each.features(pixels, digest, view.part(rows)))
                    done = start * len(views) + (index + 1) * len(pixels)
                    progress.advance("Features", done, size * len(views))

    def _keep(self, view: int, rows: slice, by_stage: dict[int, np.ndarray]) -> None:
        for stage, values in by_stage.items():
            if stage not in self._by_stage:
                shape = *self.targets.shape[:2], values.shape[1]
                self._by_stage[stage] = np.empty(shape, np.float32)
            self._by_stage[stage][view, rows] = values

    def of(self, candidate: Backbone) -> np.ndarray:
        """float32 (views, windows, width)."""
        parts = [self._by_stage[stage] for stage in candidate.stages or [0]]
        if candidate.pooling == "mean":
            parts = [part[..., : part.shape[2] // 2] for part in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


def _passes(candidates: Sequence[Backbone]) -> list[Backbone]:
    passes = [each for each in candidates if not each.stages]
    if stages := tuple(sorted({stage for each in candidates for stage in each.stages})):
        passes.append(candidates[0].model_copy(update={"stages": stages, "pooling": "mean_std"}))
    return passes


def _views(job: Job, windows: Windows) -> list[Changes]:
    """A group whose stain cannot be fitted reaches the model raw, so some windows are raw here."""
    settings, stains = job.settings, torch.from_numpy(windows.stains)
    views, raw = [Changes(stains)], torch.eye(3).repeat(len(stains), 1, 1)
    if not (settings.views or torch.equal(stains, raw)):
        views.append(Changes(raw))
    amounts, relabels = settings.augmentation, bool(job.card.non_tissue_classes)
    for view in range(settings.views):
        rng, some_raw = np.random.default_rng([settings.seed, view]), windows.stains.copy()
        some_raw[view % 2 :: 2] = np.eye(3)
        views.append(draw_changes(amounts, some_raw, windows.preprocessing, rng, relabels))
    return views


class Pass:
    """One run of a backbone, whose output is split by stage. Stage 0 is its own pooling."""

    def __init__(self, featurizer: Model, compute: Compute, engines: ExitStack) -> None:
        self._featurizer, self._compute, self._engines = featurizer, compute, engines
        self._stages = featurizer.card.backbone.stages or (0,)
        self._widths: list[int] = []
        self._cache = FeatureCache()

    def network(self) -> Network:
        """The engine calls this, and only if the cache lacks something."""
        network, side = self._featurizer.network(), self._featurizer.preprocessing.input_px
        with torch.no_grad(), trying_input(self._featurizer.name, side):
            stages = network.encoder.by_stage(torch.zeros(1, 3, side, side))  # type: ignore[operator]
        self._widths = [each.shape[1] for each in stages]
        return network

    def features(self, pixels: np.ndarray, digest: bytes, view: Changes) -> dict[int, np.ndarray]:
        """Return each stage's features of a view of some windows, whose hash is `digest`."""
        changes = [None if change is None else change.numpy() for change in view]
        key = feature_key(self._featurizer, self._compute.precision, digest, *changes)
        parts = self._cache.arrays(key, lambda: self._run(pixels, view))
        return dict(zip(self._stages, parts, strict=True))

    @cached_property
    def _engine(self) -> Engine:
        return self._engines.enter_context(
            Engine(replace(self._featurizer, network=self.network), self._compute)
        )

    def _run(self, pixels: np.ndarray, view: Changes) -> list[np.ndarray]:
        stains = view.stains.numpy()
        if any(step is not None for step in view[1:]):
            device = torch.device(self._compute.device)
            colours = view.to(device).apply(torch.from_numpy(pixels).to(device))
            pixels = (
                colours.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
            )
            stains = np.eye(3, dtype=np.float32)
        output = self._engine.run(pixels, stains)
        return np.split(output, np.cumsum(self._widths)[:-1], axis=1)
