"""Learn from slide labels alone: gated attention over tile features, beside their plain mean."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from wsikit.cache import cache_dir
from wsikit.cohorts.findings import Finding, count, refuse_errors
from wsikit.cohorts.splits import Indices
from wsikit.evaluation.predictions import Predictions
from wsikit.inference.compute import Compute
from wsikit.models.card import SlideHead
from wsikit.models.slide_head import GatedAttention, pool_logits
from wsikit.pipeline.embed import embed
from wsikit.pipeline.execution.workers import DaskScheduler
from wsikit.pipeline.settings import RunSettings
from wsikit.progress import Progress
from wsikit.training.job import Job
from wsikit.training.learners.logistic import floored
from wsikit.training.learners.loop import Defaults
from wsikit.training.learners.probe import fit_probes
from wsikit.training.learners.rows import Rows, allocate, on_device
from wsikit.training.scoring import Scorer

_DROPOUT = 0.25
# A slide that is never the same twice cannot be known by its mean features.
_HIDDEN_TILES = 0.3
_HIDDEN_SCORE = -1e4
_WARM_UP_STEPS, _WARM_UP_SLIDES, _WARM_UP_TILES = 150, 32, 16


@dataclass(frozen=True)
class Embedding:
    """Where tile features are kept, by default in the cache, and who computes the missing ones."""

    folder: Path | None = None
    workers: int | None = None
    scheduler: DaskScheduler | None = None


def embed_slides(
    job: Job, embedding: Embedding, compute: Compute, progress: Progress
) -> tuple[np.ndarray, Rows]:
    """float32 (tiles, width) for all the slides, and which tiles are whose."""
    featurizer = job.pretrained.headless(job.card.backbone, job.card.preprocessing)
    shared = RunSettings(featurizer, job.tile_options).shared
    decisive = shared.model_dump() | {"mpp": job.tile_options.mpp}
    key = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:16]
    folder = embedding.folder or cache_dir("embeddings") / key
    progress.note(f"Tile features are kept in {folder}.")
    samples = [replace(each, label=None) for each in job.cohort.samples]  # Masked, as in classify.
    embedded = partial(
        embed,
        model=featurizer,
        out=folder,
        overlap_px=job.tile_options.overlap_px,
        mpp=job.tile_options.mpp,
        device=compute.device,
        precision=compute.precision,
        batch_size=job.settings.batch_size,
        workers=embedding.workers,
        scheduler=embedding.scheduler,
        progress=progress,
    )
    results = embedded(samples)
    failed = [index for index, row in enumerate(results) if row.status == "failed"]
    if failed and embedding.folder is None:
        # A slide may have changed since it was cached. The user's own folder is never replaced.
        again = embedded([samples[index] for index in failed], overwrite=True)
        for index, row in zip(failed, again, strict=True):
            results[index] = row
    if bad := tuple(
        f"{row.title}: {row.error or row.status}" for row in results if row.status != "ok"
    ):
        stale = "renew their features with `wsikit embed --overwrite`, " if embedding.folder else ""
        message = f"Could not embed {count(len(bad), 'slide')}. Mend them, {stale}or drop them."
        refuse_errors([Finding("error", message, bad)])
    stored = [row.open().features for row in results]
    tiles = Rows(np.array([each.shape[0] for each in stored]))
    features = allocate((len(tiles), stored[0].shape[1]), np.float32)
    for done, (start, each) in enumerate(zip(tiles.starts, stored, strict=True), start=1):
        features[start : start + each.shape[0]] = each[:]
        progress.advance("Reading", done, len(stored))
    return features, tiles


class BagDataset:
    """Each step sees most tiles of a few slides: a small sample of them would miss a focus."""

    noun = "slides"
    batch_size = 4
    defaults = Defaults(epochs=20, learning_rate=1e-3)

    def __init__(self, job: Job, features: np.ndarray, tiles: Rows, compute: Compute) -> None:
        self.rows = Rows(np.ones(len(job.cohort), np.intp))
        self.shape = SlideHead(features=features.shape[1])
        self._job, self._compute = job, compute
        self._device = torch.device(compute.device)
        self._slides = on_device(features, self._device).split(tiles.counts.tolist())
        moments = [torch.var_mean(each, dim=0, correction=0) for each in self._slides]
        self._variances, self._means = (
            torch.stack(each).cpu() for each in zip(*moments, strict=True)
        )

    def network(self, train: Indices) -> nn.Module:
        dropout = self._job.settings.dropout
        classes = len(self._job.card.classes)
        head = GatedAttention(self.shape, classes, _DROPOUT if dropout is None else dropout)
        between, head.centre = torch.var_mean(self._means[train], dim=0, correction=0)
        head.spread = floored(between + self._variances[train].mean(0)).sqrt()
        return self._warmed(head.to(self._device), train)

    def _warmed(self, head: GatedAttention, train: Indices) -> GatedAttention:
        """First teach the classifier alone, with each tile taking its slide's label.

        Tiles that occur in one class only then stand out, and attention is drawn to them. From a
        random classifier it can settle elsewhere, and learn the slides by heart.
        """
        labels = torch.tensor(self._job.cohort.labels, device=self._device)
        optimiser = torch.optim.AdamW(head.parameters(), self.defaults.learning_rate)
        for _ in range(_WARM_UP_STEPS):
            rows = train[torch.randint(len(train), (_WARM_UP_SLIDES,)).numpy()]
            slides = [self._slides[row] for row in rows]
            tiles = [each[torch.randint(len(each), (_WARM_UP_TILES,))] for each in slides]
            logits = head(torch.cat(tiles).to(self._device))[:, 1:]
            targets = labels[rows].repeat_interleave(_WARM_UP_TILES)
            nn.functional.cross_entropy(logits, targets).backward()
            optimiser.step()
            optimiser.zero_grad()
        return head

    def logits(
        self, network: nn.Module, rows: Indices, rng: np.random.Generator | None = None
    ) -> Iterator[Tensor]:
        for start in range(0, len(rows), self.batch_size):
            slides = [self._slides[row] for row in rows[start : start + self.batch_size]]
            outputs = network(torch.cat(slides).to(self._device))
            if rng is not None:
                hidden = torch.rand_like(outputs[:, :1]) < _HIDDEN_TILES
                outputs = torch.cat([outputs[:, :1] + hidden * _HIDDEN_SCORE, outputs[:, 1:]], 1)
            yield torch.stack(list(map(pool_logits, outputs.split(list(map(len, slides))))))

    def mean_pooling(self, progress: Progress) -> Predictions:
        """The baseline: a probe on each slide's mean features, in the same folds."""
        means = self._means.numpy()[None]
        fits, _ = fit_probes(self._job, self.rows, lambda _: means, self._compute, progress)
        return Scorer(self._job, self.rows).score(fits)[0]
