"""A linear head on frozen features. Its features and penalty are chosen inside each fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from wsikit.cohorts.labels import label_key
from wsikit.cohorts.splits import Fold, Indices, assign_folds
from wsikit.inference.compute import Compute
from wsikit.interface.progress import Progress
from wsikit.models.card import Backbone
from wsikit.models.head import Head
from wsikit.training.job import Job
from wsikit.training.learners.logistic import Regressions
from wsikit.training.learners.rows import Rows, loss_weights, resample
from wsikit.training.learners.values import PENALTIES, ValueRegressions
from wsikit.training.objectives import objective_for
from wsikit.training.scoring import Fit, Logits

_INNER_FOLDS = 5
# Up to this many groups are each held out in turn, and outer folds then share their inner fits.
_FEW_GROUPS = 10
_WORKING_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Probe:
    """A fitted head, with the features and the penalty that were chosen for it."""

    backbone: Backbone
    penalty: float
    head: Head

    def __str__(self) -> str:
        return f"{describe_features(self.backbone)}, penalty {self.penalty:g}"


def describe_features(backbone: Backbone) -> str:
    seen = ", over each window and its quarters" if backbone.quarters else ""
    if not backbone.stages:
        return f"the backbone's own pooling{seen}"
    return f"{backbone.pooling} of stages {','.join(map(str, backbone.stages))}{seen}"


def fit_probes(
    job: Job,
    rows: Rows,
    features_of: Callable[[Backbone], np.ndarray],
    compute: Compute,
    progress: Progress,
    targets: np.ndarray | None = None,
) -> tuple[list[Fit], Probe]:
    """A fit for each of the job's rounds, and the last one's probe.

    `features_of` gives (views, rows, width). All views are trained on, and the first is scored.
    `targets` (views, rows, classes) are what to teach, by default the job's.
    """
    targets = rows.spread(job.targets)[None] if targets is None else targets
    trains = [np.union1d(fold.train, fold.val) for fold in job.rounds]
    inner = [inner_splits(job, fold) for fold in job.rounds]
    outer = {train.tobytes(): train for train in trains}
    others = {t.tobytes(): t for splits in inner for t, _ in splits if t.tobytes() not in outer}
    is_default = job.cohort.outcome and "penalties" not in job.settings.model_fields_set
    penalties = sorted(PENALTIES if is_default else job.settings.penalties, reverse=True)
    best: dict[int, tuple[float, Fit, Probe]] = {}
    for done, candidate in enumerate(job.candidates):
        features, heads = features_of(candidate), {}
        regressions = _regressions(job, rows, features, targets, compute)
        for train, each in _solve(
            job, rows, regressions, [*outer.values()], [*others.values()], penalties
        ):
            heads[train.tobytes()], size = each, len(outer) + len(others)
            progress.advance("Heads", done * size + len(heads), size * len(job.candidates))
        del regressions

        def logits(train: Indices, held: Indices) -> np.ndarray:
            """(penalties, rows, classes)."""
            head, table = heads[train.tobytes()], features[0, rows.of(held)]  # noqa: B023
            return table @ head[..., :-1].swapaxes(1, 2) + head[:, None, :, -1]

        for index, (fold, train, splits) in enumerate(zip(job.rounds, trains, inner, strict=True)):
            loss, choice, validation = np.inf, len(penalties) // 2, None
            if splits:
                held = np.concatenate([held for _, held in splits])
                options = np.concatenate([logits(*split) for split in splits], axis=1)
                judge, means = objective_for(job, fold).held_out_loss, rows.select(held).means
                losses = [judge(means(each), held) for each in options]
                choice = int(np.argmin(losses))
                loss, validation = losses[choice], Logits(held, options[choice].copy())
            if index not in best or loss < best[index][0]:
                head = Head(heads[train.tobytes()][choice].copy())
                probe = Probe(candidate, penalties[choice], head)
                test = Logits(fold.test, logits(train, fold.test)[choice])
                best[index] = loss, Fit(test, validation, chosen=str(probe)), probe
    return [fit for _, fit, _ in best.values()], best[len(best) - 1][2]


def inner_splits(job: Job, fold: Fold, most: int = _FEW_GROUPS) -> list[tuple[Indices, Indices]]:
    """Training and held-out samples that lie wholly outside the fold's test part."""
    labels, groups = job.cohort.labels, job.cohort.groups
    scored = fold.train[~job.train_only[fold.train]]
    parts = [fold.val]
    if not len(fold.val) and (count := len(np.unique(groups[scored]))) > 1:
        count = min(count if count <= _FEW_GROUPS else _INNER_FOLDS, most)
        fold_of = assign_folds(labels[scored], groups[scored], count, job.settings.seed)
        parts = [scored[fold_of == part] for part in range(count)]
    splits = []
    for held in parts:
        train = fold.train[~np.isin(groups[fold.train], groups[held])]
        # No setting can get right a class that it was never shown.
        if len(held := held[np.isin(labels[held], labels[train])]):
            splits.append((train, held))
    return splits if len({label for _, held in splits for label in labels[held]}) > 1 else []


def _regressions(
    job: Job, rows: Rows, features: np.ndarray, targets: np.ndarray, compute: Compute
) -> Regressions:
    """On the CPU, if a GPU lacks room for the table and the fits' working arrays."""
    device = compute.device
    if device == "cuda":
        torch.cuda.empty_cache()
        if 2 * features.nbytes + _WORKING_BYTES > torch.cuda.mem_get_info()[0]:
            device = "cpu"
    table = torch.tensor(features, dtype=torch.float32, device=device).flatten(0, 1)
    if job.cohort.outcome:
        return ValueRegressions(table, job.cohort, rows)
    return Regressions(
        table,
        torch.tensor(targets, device=device).expand(*features.shape[:2], -1).flatten(0, 1),
        targets.shape[2],
    )


def _solve(
    job: Job,
    rows: Rows,
    regressions: Regressions,
    outer: Sequence[Indices],
    inner: Sequence[Indices],
    penalties: Sequence[float],
) -> Iterator[tuple[Indices, np.ndarray]]:
    """Each set of samples with its heads (penalties, classes, width + 1)."""
    views = len(regressions) // len(rows)
    for trains in (outer, inner):
        for start in range(0, len(trains), regressions.fits_at_once):
            chunk = trains[start : start + regressions.fits_at_once]
            shares = np.array([rows.spread(_shares(job, train) / rows.counts) for train in chunk])
            repeated = torch.tensor(shares / views, dtype=torch.float32).repeat(1, views)
            heads = regressions.fit(repeated, penalties, rough=trains is inner)
            yield from zip(chunk, heads.cpu().numpy(), strict=True)


def _shares(job: Job, train: Indices) -> np.ndarray:
    """Every sample's share of the loss, however many windows it has."""
    balance, partial = job.settings.balance, job.targets[train].sum(1) > 1
    labels = np.where(partial, len(job.card.classes), job.cohort.labels[train])
    drawn = resample(labels, balance, np.random.default_rng(job.settings.seed))
    given = {label_key(name): it for name, it in (job.settings.class_weights or {}).items()}
    by_class = np.array([*(given.get(label_key(name), 1) for name in job.card.classes), 1])
    weights = loss_weights(labels, balance) * (by_class[labels] if given else 1)
    shares = np.bincount(train[drawn], weights[drawn], len(job.cohort))
    return shares / shares.sum()
