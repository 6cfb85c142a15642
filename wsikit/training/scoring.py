"""From each fold's logits to calibrated answers, with nothing fitted on the rows that it scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wsikit.cohorts.clinical import clinical_table
from wsikit.cohorts.splits import Indices
from wsikit.evaluation.calibration import choose_uncertain_below, fit_temperature, with_temperature
from wsikit.evaluation.metrics import Answers
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.predictions import Predictions
from wsikit.models.card import Calibration, Outcome
from wsikit.planning.plan import TilePlan
from wsikit.results.aggregation import aggregate, judge_slide, mean_inside
from wsikit.results.patients import Pooling
from wsikit.results.rules import choose_rule, rule_for_images
from wsikit.training.job import Job
from wsikit.training.learners.rows import Rows
from wsikit.training.objectives import value_objective


class Logits(NamedTuple):
    samples: Indices
    logits: np.ndarray
    """(rows of those samples, classes), from a network that was not trained on them."""


@dataclass(frozen=True)
class Fit:
    """What one of a job's rounds yields."""

    test: Logits
    validation: Logits | None
    curves: dict[str, list[float]] = field(default_factory=dict)
    chosen: str = ""
    """What the validation answers decided, in words."""


@dataclass(frozen=True)
class Scorer:
    """Labels a sample as `classify` would, by the card's rule."""

    job: Job
    rows: Rows
    plans: Sequence[TilePlan] | None = None
    """`None` if each sample has one row, as with a slide-level head."""

    def score(self, fits: Sequence[Fit]) -> tuple[Answers, Calibration]:
        """The held-out predictions, in the cohort's order, and the last round's calibration."""
        if self.job.card.outcome:
            return self._values(fits), Calibration()
        calibrations = [self.calibrate(fit, fits) for fit in fits]
        parts = []
        for fold, (fit, fitted) in enumerate(zip(fits, calibrations, strict=True)):
            if len(samples := fit.test.samples):
                scores, top, confidence = self._aggregate(fit.test, fitted.temperature)
                unsure = confidence < (fitted.uncertain_below or 0)
                parts.append((samples, scores, top, unsure, np.full(len(samples), fold)))
        joined = list(map(np.concatenate, zip(*parts, strict=True)))
        samples, scores, top, unsure, folds = (each[np.argsort(joined[0])] for each in joined)
        abstains = any(each.uncertain_below is not None for each in calibrations)
        card = self.job.card
        predictions = Predictions.of(
            self.job.cohort.select(samples),
            scores,
            classes=card.classes,
            predicted=top,
            folds=folds if len(parts) > 1 else None,
            uncertain=unsure if abstains else None,
            pooling=Pooling.of(choose_rule(card), card.classes, card.positive_class),
        )
        return predictions, calibrations[-1]

    def calibrate(self, fit: Fit, fits: Sequence[Fit]) -> Calibration:
        if self.job.card.outcome or (held_out := _to_calibrate(fit, fits)) is None:
            return Calibration()
        labels = self.job.cohort.labels[held_out.samples]
        logits = self.rows.select(held_out.samples).means(held_out.logits)
        temperature, wanted = fit_temperature(logits, labels), self.job.settings.target_accuracy
        if wanted is None:
            return Calibration(temperature=temperature)
        _, top, confidence = self._aggregate(held_out, temperature)
        bar = choose_uncertain_below(confidence, top == labels, wanted)
        return Calibration(temperature=temperature, uncertain_below=bar)

    def outcome(self, fits: Sequence[Fit], index: int = -1) -> Outcome | None:
        """How one round's outputs become values. `None` for a model of classes."""
        job, fold = self.job, self.job.rounds[index]
        if job.card.outcome is None:
            return None
        held_out = _to_calibrate(fits[index], fits) or Logits(fold.test[:0], np.zeros((0, 1)))
        objective = value_objective(job.cohort, np.union1d(fold.train, fold.val))
        offset, scale = objective.to_value(self._means(held_out)[:, None], held_out.samples)
        outputs = np.percentile(held_out.logits, (2, 98)) if len(held_out.logits) else (-2, 2)
        span = tuple(float(offset + scale * each) for each in outputs)
        return job.card.outcome.model_copy(update={"offset": offset, "scale": scale, "span": span})

    def _values(self, fits: Sequence[Fit]) -> Values:
        cohort = self.job.cohort
        values, folds = np.zeros(len(cohort)), np.full(len(cohort), -1)
        for index, fit in enumerate(fits):
            if len(samples := fit.test.samples) and (outcome := self.outcome(fits, index)):
                values[samples], folds[samples] = outcome.value(self._means(fit.test)), index
        tested, clinical = np.flatnonzero(folds >= 0), clinical_table(cohort)
        return Values.of(
            cohort.select(tested),
            values[tested],
            folds=folds[tested] if folds.max() else None,
            clinical=None if clinical is None else clinical[tested],
        )

    def _means(self, held_out: Logits) -> np.ndarray:
        """Each sample's one output. A tile counts by its part inside the image."""
        rows, means = self.rows.select(held_out.samples), []
        for sample, start, size in zip(held_out.samples, rows.starts, rows.counts, strict=True):
            outputs = held_out.logits[start : start + size].astype(np.float64)
            if self.plans and len((plan := self.plans[sample]).grid) > 1:
                tiles = outputs.reshape(len(plan.grid), -1, 1).mean(axis=1)
                outputs = mean_inside(tiles, plan.grid, plan.source.region)
            means.append(outputs.mean())
        return np.array(means)

    def _aggregate(
        self, held_out: Logits, temperature: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sample's scores, its top class, and the score of that class."""
        card, rule = self.job.card, choose_rule(self.job.card)
        if self.plans:
            rule = rule_for_images(
                rule,
                are_single_tiles=all(len(plan.grid) == 1 for plan in self.plans),
                are_like_training=self.job.settings.rule is None,
                must_keep=False,
            )
        rows = self.rows.select(held_out.samples)
        probabilities = with_temperature(held_out.logits, temperature)
        scores = rows.means(probabilities)
        top = scores.argmax(axis=1)
        for index, sample in enumerate(held_out.samples):
            plan = self.plans[sample] if self.plans else None
            if rule.target is None and (plan is None or len(plan.grid) == 1):
                continue
            if plan is None:
                verdict = judge_slide(rule, card, scores[index])
            else:
                windows = probabilities[rows.starts[index] :][: rows.counts[index]]
                tiles = windows.reshape(len(plan.grid), -1, len(card.classes)).mean(axis=1)
                verdict = aggregate(
                    rule, card, tiles, plan.grid, plan.source.region, plan.source.mpp
                )
            scores[index], top[index] = verdict.scores, card.classes.index(verdict.top)
        return scores, top, scores[np.arange(len(top)), top]


def _to_calibrate(fit: Fit, fits: Sequence[Fit]) -> Logits | None:
    """The round's own validation answers, or else the other folds' test answers."""
    others = [each.test for each in fits if each is not fit and len(each.test.samples)]
    sources = [fit.validation] if fit.validation else others
    return Logits(*map(np.concatenate, zip(*sources, strict=True))) if sources else None
