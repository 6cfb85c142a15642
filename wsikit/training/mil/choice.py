"""Choose among mean, top-k and attention pooling, inside each round's training bags."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from wsikit.cohorts.splits import Fold, Indices
from wsikit.inference.compute import Compute
from wsikit.interface.progress import Progress
from wsikit.models.card import SlideHead, SlidePooling
from wsikit.training.job import Job
from wsikit.training.learners.loop import TrainedNetwork, Weights, train_network
from wsikit.training.learners.probe import Probe, fit_probes, inner_splits
from wsikit.training.learners.rows import Rows, loss_weights
from wsikit.training.mil.attention import BagDataset
from wsikit.training.mil.bags import Bags
from wsikit.training.mil.top_k import Detectors, Mixing, fit_detectors, top_tiles
from wsikit.training.objectives import Objective, objective_for
from wsikit.training.scoring import Fit, Logits

# Attention is slow, so it has fewer inner folds, and stops when this many bags have been held out.
_ATTENTION_FOLDS, _ENOUGH_BAGS, _TELLING_BAGS = 3, 100, 20
# A pooling must beat the simpler one by this many standard errors, and by this much loss.
_MARGIN, _LEAST_GAIN, _RESAMPLES = 0.5, 0.01, 20


@dataclass(frozen=True)
class Pooled:
    """A round's answers under one pooling, and the head that gave them."""

    pooling: SlidePooling
    fit: Fit
    weights: Weights = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    job: Job
    bags: Bags
    compute: Compute
    work: Path
    progress: Progress

    def shape(self, pooling: SlidePooling) -> SlideHead:
        return SlideHead(
            features=self.bags.width,
            pooling=pooling,
            top=top_tiles(self.bags) if pooling == "top-k" else 0,
            by_patient=self.job.cohort.merged is not None,
            reads=self.job.card.reads,
        )

    @property
    def baseline(self) -> list[Fit]:
        """Each round's probe on the bags' mean features."""
        return self._probes[0]

    def rounds(self) -> list[Pooled]:
        return [self._choose(index) for index in range(len(self.job.rounds))]

    def _choose(self, index: int) -> Pooled:
        """From the simplest pooling up. With too few bags to compare them, it is attention."""
        asked, judge = self.job.settings.slide_pooling, self._objectives[index]
        if asked == "auto" and self.bags.sizes.max() == 1:
            asked = "mean"  # There is nothing to pool.
        if asked in ("mean", "top-k"):
            return self._mean(index) if asked == "mean" else self._top_k(index)
        if asked == "attention" or not self._splits[index]:
            return self._attention(index, self._attention_validation(index))
        beats = partial(_beats, judge, self.job.cohort.groups)
        best, top_k = self._mean(index), self._top_k(index)
        assert best.fit.validation is not None
        if beats(top_k.fit.validation, best.fit.validation):
            best = top_k
        held_out = best.fit.validation
        assert held_out is not None
        if judge.held_out_loss(held_out.logits, held_out.samples) > _LEAST_GAIN and beats(
            validation := self._attention_validation(index, held_out), held_out
        ):
            return self._attention(index, validation)
        return best

    @cached_property
    def _folds(self) -> list[Fold]:
        """A validation part is too small to choose by, so inner folds take its place."""
        return [
            Fold(np.union1d(fold.train, fold.val), fold.val[:0], fold.test)
            for fold in self.job.rounds
        ]

    @cached_property
    def _splits(self) -> list[list[tuple[Indices, Indices]]]:
        return [inner_splits(self.job, fold) for fold in self._folds]

    @cached_property
    def _objectives(self) -> list[Objective]:
        return [objective_for(self.job, fold) for fold in self._folds]

    @cached_property
    def _probes(self) -> tuple[list[Fit], Probe]:
        means, rows = self.bags.means.numpy()[None], Rows(np.ones(len(self.bags), np.intp))
        job = replace(self.job, rounds=self._folds)
        return fit_probes(job, rows, lambda _: means, self.compute, self.progress)

    def _mean(self, index: int) -> Pooled:
        fit = replace(self.baseline[index], chosen="mean pooling")
        if index < len(self._folds) - 1:
            return Pooled("mean", fit)
        centre, spread = self.bags.scaling(self._folds[index].train)
        matrix = torch.from_numpy(self._probes[1].head.weights)
        weights = {"centre": centre, "spread": spread, "classify.weight": matrix[:, :-1] * spread}
        weights["classify.bias"] = matrix[:, -1] + matrix[:, :-1] @ centre
        return Pooled("mean", fit, weights)

    @cached_property
    def _detectors(self) -> Callable[[Indices], Detectors]:
        """Rounds share the inner fits that have the same training bags."""
        trains = {
            train.tobytes(): train
            for fold, splits in zip(self._folds, self._splits, strict=True)
            for train in (fold.train, *(train for train, _ in splits))
        }
        pairs = [(it, objective_for(self.job, Fold(it, it[:0], it[:0]))) for it in trains.values()]
        fitted = fit_detectors(self.bags, pairs, len(self.job.card.classes), self.progress)
        found = dict(zip(trains, fitted, strict=True))
        return lambda train: found[train.tobytes()]

    def _top_k(self, index: int) -> Pooled:
        fold, splits = self._folds[index], self._splits[index]
        parts = splits or [(fold.train, fold.train)]
        held = np.concatenate([held for _, held in parts])
        peaks = np.concatenate([self._detectors(train).peaks[held] for train, held in parts])
        balance = "none" if self.job.settings.balance == "none" else "weights"
        weights = loss_weights(self.job.cohort.labels[held], balance)
        width, detectors = len(self.job.card.classes), self._detectors(fold.train)
        mixing = Mixing.fit(peaks, held, weights, self._objectives[index], width)
        shape = self.shape("top-k")
        fit = Fit(
            Logits(fold.test, mixing(detectors.peaks[fold.test])),
            Logits(held, mixing(peaks)) if splits else None,
            chosen=f"top-{shape.top} pooling",
        )
        return Pooled("top-k", fit, detectors.head(shape, mixing).state_dict())

    def _attention_validation(self, index: int, rival: Logits | None = None) -> Logits | None:
        """Attention's inner answers. It gives up early if they fall behind the rival's."""
        found = None
        splits = inner_splits(self.job, self._folds[index], _ATTENTION_FOLDS)
        for number, (train, held) in enumerate(splits, 1):
            trained = self._descend(index, Fold(train, held[:0], held), number)
            parts = [*([found] if found else []), Logits(held, trained.test)]
            found = Logits(*map(np.concatenate, zip(*parts, strict=True)))
            if len(found.samples) >= _ENOUGH_BAGS:
                break
            if rival and len(found.samples) >= _TELLING_BAGS:
                bags, gain = _gains(self._objectives[index], found, rival)
                if len(bags) and gain(np.arange(len(bags))) < 0:
                    return None
        return found

    def _attention(self, index: int, validation: Logits | None) -> Pooled:
        fold = self.job.rounds[index]
        trained = self._descend(index, fold, 0)
        chosen = f"attention pooling, {trained.describe_choice()}"
        fit = Fit(Logits(fold.test, trained.test), validation, trained.curves, chosen)
        return Pooled("attention", fit, trained.weights)

    def _descend(self, index: int, fold: Fold, inner: int) -> TrainedNetwork:
        job, is_last = self.job, index == len(self._folds) - 1
        title = "Model" if is_last else f"Fold {index + 1} of {len(job.folds)}"
        title += f", trial {inner} of attention" if inner else ""
        dataset = BagDataset(job, self.bags, self._objectives[index])
        path = self.work / f"attention-{index}-{inner}.pt"
        return train_network(
            dataset, job.cohort.labels, fold, job.settings, self.compute, path, title, self.progress
        )


def _beats(judge: Objective, groups: Indices, ours: Logits | None, theirs: Logits) -> bool:
    """The standard error comes from resampling patients, or whatever the groups are."""
    if ours is None:
        return False
    bags, gain = _gains(judge, ours, theirs)
    if not len(bags) or (found := gain(np.arange(len(bags)))) <= _LEAST_GAIN:
        return False
    members = [np.flatnonzero(groups[bags] == each) for each in np.unique(groups[bags])]
    draws = np.random.default_rng(0).integers(len(members), size=(_RESAMPLES, len(members)))
    gains = [gain(np.concatenate([members[at] for at in draw])) for draw in draws]
    return bool(found > _MARGIN * np.std(gains))


def _gains(
    judge: Objective, ours: Logits, theirs: Logits
) -> tuple[Indices, Callable[[Indices], float]]:
    """The bags that both held out, and by how much our loss is lower on some rows of those."""
    bags, *places = np.intersect1d(ours.samples, theirs.samples, return_indices=True)
    both = ours.logits[places[0]], theirs.logits[places[1]]

    def gain(rows: Indices) -> float:
        new, old = (judge.held_out_loss(each[rows], bags[rows]) for each in both)
        return old - new

    return bags, gain
