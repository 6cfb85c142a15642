"""Figures of merit, with intervals from resampling patients.

A resample only changes how often each patient counts. So everything is first summed per patient,
and all resamples are then a few matrix products. That is the cluster bootstrap (Field and Welsh,
J R Stat Soc B 69:369, 2007). A share has its exact interval instead, and a figure that has an
interval of each kind gets the one that spans both. NaN means undefined.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_array

from wsikit.cohorts.findings import Finding
from wsikit.errors import UsageError
from wsikit.evaluation.handfuls import SHARES, UnitCounts, scarcest, value_intervals
from wsikit.evaluation.intervals import NO_INTERVAL, Interval, bootstrap_interval
from wsikit.evaluation.outcomes.resampling import Draws, ValueSums
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.predictions import Predictions

RESAMPLES = 2000
CONFIDENCE_BINS = 10
PER_CLASS = ("sensitivity", "specificity", "ppv", "npv", "f1", "auroc", "average_precision")
_LEAST_TO_RESAMPLE = 5
_CELLS_AT_ONCE = 2_000_000

Answers = Predictions | Values
A = TypeVar("A", bound=Answers)
"""A model's, in any task."""


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float = math.nan
    high: float = math.nan

    @property
    def interval(self) -> list[float] | None:
        return None if math.isnan(self.low) else [self.low, self.high]


@dataclass(frozen=True)
class Scores:
    overall: dict[str, Estimate]
    per_class: dict[str, dict[str, Estimate]]
    """Each class against the rest."""

    @property
    def values(self) -> dict[str, float | None]:
        return {
            name: None if math.isnan(it.value) else it.value for name, it in self.overall.items()
        }


def score(predictions: Answers, positive: str | None = None, resamples: int = RESAMPLES) -> Scores:
    """Overall sensitivity, specificity, PPV, NPV, F1 and average precision are those of `positive`.

    Without one they are means over the classes that have samples, as AUROC always is. With no
    `resamples` there are no intervals.
    """
    units = len(np.unique(predictions.units))
    draws, class_draws = _draw(predictions, positive, resamples)
    counted = _counted(predictions, positive, draws) if resamples else {}
    counts = UnitCounts(predictions) if resamples and isinstance(predictions, Predictions) else None

    per_class = {}
    for index, label in enumerate(predictions.classes):
        columns = {name: class_draws[name][:, index] for name in PER_CLASS}
        of_class = counts.class_intervals([index], _as_seen(columns)) if counts else {}
        per_class[label] = _estimates(columns, of_class, units)
    return Scores(_estimates(draws, counted, units), per_class)


def paired_difference(
    first: Answers, second: Answers, positive: str | None = None, resamples: int = RESAMPLES
) -> dict[str, Estimate]:
    """Each overall figure of `first` minus that of `second`, both on the same resamples."""
    cases = [
        [(sample.path, sample.region, sample.label) for sample in each.samples]
        for each in (first, second)
    ]
    if cases[0] != cases[1] or not np.array_equal(first.units, second.units):
        raise UsageError("A paired comparison needs the same samples, in the same order.")
    first, second = resamplable(first)[0], resamplable(second)[0]
    ours = _draw(first, positive, resamples)[0]
    theirs = _draw(second, positive, resamples)[0]
    counted: dict[str, Interval] = {}
    if isinstance(first, Predictions) and isinstance(second, Predictions):
        counted = UnitCounts(first).gain_intervals(UnitCounts(second), _index_of(positive, first))
    differences = {name: ours[name] - theirs[name] for name in ours}
    estimates = _estimates(differences, counted, scarcest(first))

    # Where resampling says nothing, each model's own interval still bounds the difference.
    our_figures = _estimates(ours, _counted(first, positive, ours), units=0)
    their_figures = _estimates(theirs, _counted(second, positive, theirs), units=0)
    for name, estimate in estimates.items():
        if estimate.interval is None:
            estimates[name] = _unpaired_difference(our_figures[name], their_figures[name])
    return estimates


def resamplable(predictions: A) -> tuple[A, list[Finding]]:
    """The predictions with the units that intervals will resample, and what limits those."""
    units, unit, noun = len(np.unique(predictions.units)), predictions.unit, predictions.noun
    if units == 1 and len(predictions) > 1:
        message = (
            f"Everything scored is of one {unit}, so the intervals resample {noun}s. They do not "
            f"show how the figures would vary from one {unit} to the next."
        )
        singly = replace(predictions, units=np.arange(len(predictions)), unit=noun)
        return singly, [Finding("warning", message)]
    return predictions, []


def confusion_matrix(predictions: Predictions) -> np.ndarray:
    """Counts, with a row per true class and a column per predicted class."""
    size = len(predictions.classes)
    cells = predictions.labels * size + predictions.predicted
    return np.bincount(cells, minlength=size**2).reshape(size, size)


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return np.minimum((confidence * CONFIDENCE_BINS).astype(int), CONFIDENCE_BINS - 1)


def _unpaired_difference(first: Estimate, second: Estimate) -> Estimate:
    """Square and add the two margins on each side (Newcombe, Stat Med 17:873, 1998)."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above)


def _counted(predictions: Answers, positive: str | None, draws: Draws) -> dict[str, Interval]:
    """Return the intervals of the overall figures that follow from the counts alone."""
    if isinstance(predictions, Values):
        return value_intervals(predictions, _as_seen(draws))
    target = _index_of(positive, predictions)
    return UnitCounts(predictions).overall_intervals(target, _as_seen(draws))


def _index_of(positive: str | None, predictions: Answers) -> int | None:
    return None if positive is None else predictions.classes.index(positive)


def _as_seen(draws: Draws) -> dict[str, float]:
    """The first draw is the data as it is."""
    return {name: float(column[0]) for name, column in draws.items()}


def _estimates(draws: Draws, counted: dict[str, Interval], units: int) -> dict[str, Estimate]:
    """Join each figure's interval from the counts with that from resampling so many units."""
    estimates = {}
    for name, value in _as_seen(draws).items():
        low, high = counted.get(name, NO_INTERVAL)
        if name not in SHARES or name not in counted:
            resampled_low, resampled_high = _resampled(draws[name], units)
            low = float(np.fmin(low, resampled_low))
            high = float(np.fmax(high, resampled_high))
        estimates[name] = Estimate(value) if math.isnan(value) else Estimate(value, low, high)
    return estimates


def _resampled(draws: np.ndarray, units: int) -> Interval:
    defined = draws[1:][~np.isnan(draws[1:])]
    if units < _LEAST_TO_RESAMPLE or 2 * len(defined) < len(draws):
        return NO_INTERVAL
    return bootstrap_interval(defined, units)


def _draw(predictions: Answers, positive: str | None, resamples: int) -> tuple[Draws, Draws]:
    """Overall figures (1 + resamples,) and per-class ones (1 + resamples, classes)."""
    sums = ValueSums(predictions) if isinstance(predictions, Values) else _UnitSums(predictions)
    target = _index_of(positive, predictions)
    step = max(_CELLS_AT_ONCE // max(len(predictions), len(predictions.classes) ** 2), 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        parts = [sums.figures(weights, target) for weights in _weights(sums.size, resamples, step)]
    overall, per_class = (
        {name: np.concatenate([part[name] for part in kind]) for name in kind[0]}
        for kind in zip(*parts, strict=True)
    )
    return overall, per_class


def _weights(units: int, resamples: int, step: int) -> Iterator[np.ndarray]:
    """How often each unit counts, (units, draws): once each, and then as resampled."""
    yield np.ones((units, 1))
    rng = np.random.default_rng(0)
    for start in range(0, resamples if units >= _LEAST_TO_RESAMPLE else 0, step):
        draws = min(step, resamples - start)
        picks = rng.integers(units, size=(draws, units)) * draws + np.arange(draws)[:, None]
        yield np.bincount(picks.ravel(), minlength=units * draws).reshape(units, draws) * 1.0


class _UnitSums:
    """Sparse tables with a column per unit, which weights turn into a resample's counts."""

    def __init__(self, predictions: Predictions) -> None:
        labels, probabilities = predictions.labels, predictions.probabilities
        self._units = np.unique(predictions.units, return_inverse=True)[1]
        self.size = self._units.max() + 1
        self._classes = classes = len(predictions.classes)
        self._confusion = self._table(labels * classes + predictions.predicted, classes**2)
        truth = labels[:, None] == np.arange(classes)
        squared = ((probabilities - truth) ** 2).sum(axis=1) / (2 if classes == 2 else 1)
        surprise = -np.log(probabilities[truth].clip(1e-15))
        self._losses = np.array([np.bincount(self._units, each) for each in (squared, surprise)])
        gaps = predictions.confidence - predictions.correct
        self._gaps = self._table(confidence_bins(predictions.confidence), CONFIDENCE_BINS, gaps)
        self._rankings = list(map(self._ranking, probabilities.T, truth.T))

    def _table(self, rows: np.ndarray, height: int, values: np.ndarray | None = None) -> csr_array:
        values = np.ones(len(rows)) if values is None else values.astype(float)
        table = csr_array((values, (rows, self._units)), shape=(height, self.size))
        table.eliminate_zeros()
        return table

    def _ranking(self, scores: np.ndarray, is_class: np.ndarray) -> tuple[csr_array, ...]:
        """At each score that the class has, from the top: its samples, the other samples since
        the last such score, and those of them that tie. The last row takes what lies below."""
        steps = np.append(np.unique(-scores[is_class]), np.inf)
        rows = np.searchsorted(steps, -scores)
        tied = ~is_class & (steps[rows] == -scores)
        return tuple(self._table(rows, len(steps), each) for each in (is_class, ~is_class, tied))

    def figures(self, weights: np.ndarray, target: int | None) -> tuple[Draws, Draws]:
        confusion = (self._confusion @ weights).T.reshape(-1, self._classes, self._classes)
        hits, true, said = confusion.diagonal(0, 1, 2), confusion.sum(2), confusion.sum(1)
        total = true.sum(1)
        rejections = total[:, None] - true - said + hits
        areas = np.array([_areas(*(table @ weights for table in each)) for each in self._rankings])
        per_class = {
            "sensitivity": hits / true,
            "specificity": rejections / (total[:, None] - true),
            "ppv": hits / said,
            "npv": rejections / (total[:, None] - said),
            "f1": 2 * hits / (true + said),
            "auroc": areas[:, 0].T,
            "average_precision": areas[:, 1].T,
        }
        present = true > 0
        if_several = np.where(present.sum(1) > 1, 1, np.nan)
        means = {
            name: np.where(present, values, 0).sum(1) / present.sum(1) * if_several
            for name, values in per_class.items()
        }
        headline = means if target is None else {n: v[:, target] for n, v in per_class.items()}
        chance = (true * said).sum(1)
        beyond_chance = (hits.sum(1) * total - chance) * if_several
        spreads = (total**2 - (true**2).sum(1)) * (total**2 - (said**2).sum(1))
        brier, log_loss = self._losses @ weights / total
        overall = {
            "accuracy": hits.sum(1) / total,
            "balanced_accuracy": means["sensitivity"],
            "auroc": means["auroc"],
            **{name: headline[name] for name in PER_CLASS if name != "auroc"},
            "macro_f1": means["f1"],
            "kappa": beyond_chance / (total**2 - chance),
            "mcc": beyond_chance / np.sqrt(spreads),
            "brier": brier,
            "log_loss": log_loss,
            "calibration_error": np.abs(self._gaps @ weights).sum(0) / total,
        }
        return overall, per_class


def _areas(ours: np.ndarray, others: np.ndarray, tied: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """AUROC, with ties counted half, and average precision, from counts (scores, draws)."""
    found, false_alarms = ours.cumsum(0), others.cumsum(0)
    positives, negatives = found[-1], false_alarms[-1]
    outranked = np.einsum("sd,sd->d", ours, false_alarms - tied / 2)
    precise = np.einsum("sd,sd->d", ours, found / np.maximum(found + false_alarms, 1))
    return 1 - outranked / (positives * negatives), precise / positives * (negatives / negatives)
