"""A head that sees only mean colour and glass. A model that cannot beat it has shown nothing."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wsikit.cohorts.cohort import Cohort, Indices
from wsikit.cohorts.colours import colour_summary
from wsikit.cohorts.files import map_files
from wsikit.cohorts.findings import Finding
from wsikit.cohorts.splits import assign_folds
from wsikit.errors import WsikitError
from wsikit.evaluation.metrics import paired_difference, score
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.wording import NAMES, UNBEATEN, format_figure
from wsikit.progress import Progress
from wsikit.slides.opening import open_slide

_FOLDS = 5
_REGION_PX, _SLIDE_PX = 64, 512
_DECISIVE = "accuracy", "auroc"

Split = tuple[Indices, Indices]
"""The samples to train on, and those to test."""


def colour_baseline(
    cohort: Cohort, splits: Sequence[Split] | None, progress: Progress, *, balanced: bool = False
) -> Predictions | None:
    """Held-out answers for the tested samples, in the cohort's order.

    With no `splits` it is cross-validated by patient. One class alone has no baseline.
    """
    splits = _cross_validation(cohort) if splits is None else splits
    if len(cohort.classes) < 2 or not splits:
        return None
    colours, labels = _colours(cohort, progress), cohort.labels
    probabilities = np.zeros((len(cohort), len(cohort.classes)))
    for train, test in splits:
        if len(taught := np.unique(labels[train])) == 1:
            probabilities[test, taught[0]] = 1
            continue
        head = LogisticRegression(C=10, class_weight="balanced" if balanced else None, max_iter=500)
        fitted = make_pipeline(StandardScaler(), head).fit(colours[train], labels[train])
        probabilities[np.ix_(test, taught)] = fitted.predict_proba(colours[test])
    tested = np.sort(np.concatenate([test for _, test in splits]))
    return Predictions.of(cohort.select(tested), probabilities[tested], classes=cohort.classes)


def against_colour(
    ours: Predictions, colour: Predictions | None, positive: str | None
) -> tuple[dict[str, Any], list[Finding]]:
    """The baseline's figures, and a warning unless the model is surely better by one of them."""
    if colour is None:
        return dict.fromkeys(_DECISIVE), []
    target = positive if positive in colour.classes else None
    theirs = score(colour, target, 0).overall
    figures = {name: None if math.isnan(it.value) else it.value for name, it in theirs.items()}
    gains = paired_difference(ours, colour)
    if any(np.fmin(gains[name].value, gains[name].low) > 1e-9 for name in _DECISIVE):
        return figures, []
    mine = score(ours, None, 0).overall
    both = " and ".join(
        f"{NAMES[name].replace('Acc', 'acc')} {format_figure(figures[name])} against the model's "
        + format_figure(mine[name].value)
        for name in _DECISIVE
    )
    message = (
        f"{UNBEATEN}. A head that sees only "
        f"mean colour and the share of glass scores {both}. These figures do not show that the "
        "model has learnt anything about the tissue."
    )
    return figures, [Finding("warning", message)]


def _cross_validation(cohort: Cohort) -> list[Split]:
    everything = np.arange(len(cohort))
    for groups in (cohort.groups, cohort.units, everything):
        with suppress(WsikitError):  # There are too few groups.
            folds = min(_FOLDS, len(np.unique(groups)))
            fold_of = assign_folds(cohort.labels, groups, folds)
            return [(everything[fold_of != k], everything[fold_of == k]) for k in range(folds)]
    return []


def _colours(cohort: Cohort, progress: Progress) -> np.ndarray:
    """The audit has seen every whole image. Slides and regions are read here."""
    colours = [
        None if sample.region else fact.colours
        for sample, fact in zip(cohort.samples, cohort.facts, strict=True)
    ]

    def read(indices: list[int]) -> None:
        with open_slide(cohort.samples[indices[0]].path) as slide:
            for at in indices:
                region = cohort.samples[at].region
                box = region or slide.bounds
                size_px = box.fitted(_REGION_PX if region else _SLIDE_PX)
                colours[at] = colour_summary(slide.overview(box, size_px)[0])

    unread = (at for at, each in enumerate(colours) if each is None)
    by_file = [list(own) for _, own in groupby(unread, lambda at: cohort.samples[at].path)]
    list(map_files(read, by_file, "Colour baseline", progress))
    return np.array(colours)
