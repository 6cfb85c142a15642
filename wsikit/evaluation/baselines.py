"""A head that sees only mean colour and glass. A model that cannot beat it has shown nothing."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.files import map_files
from wsikit.cohorts.findings import Finding
from wsikit.cohorts.pictures.colours import colour_summary
from wsikit.evaluation.metrics import Answers, paired_difference, score
from wsikit.evaluation.outcomes.linear import Split, cross_validation, held_out_values
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.wording import DECISIVE, UNBEATEN, format_figure, in_a_sentence
from wsikit.interface.progress import Progress
from wsikit.slides.opening import open_slide

_REGION_PX, _SLIDE_PX = 64, 512


def colour_baseline(
    cohort: Cohort, splits: Sequence[Split] | None, progress: Progress, *, balanced: bool = False
) -> Answers | None:
    """Held-out answers for the tested samples, in the cohort's order.

    With no `splits` it is cross-validated by patient. One class, or feature files, have none.
    """
    if splits is None:
        splits = cross_validation(
            cohort.labels, cohort.groups, cohort.units, np.arange(len(cohort))
        )
    if len(cohort.classes) == 1 or not splits or cohort.features:
        return None
    colours, labels = _colours(cohort.slides, progress), cohort.labels
    if cohort.merged is not None:
        ends = np.cumsum(list(map(len, cohort.bags)))[:-1]
        colours = np.array([bag.mean(axis=0) for bag in np.split(colours, ends)])
    tested = np.sort(np.concatenate([test for _, test in splits]))
    if cohort.outcome:
        values = held_out_values(cohort.task, colours, cohort.outcomes, splits)
        return Values.of(cohort.select(tested), values[tested])
    probabilities = np.zeros((len(cohort), len(cohort.classes)))
    for train, test in splits:
        if len(taught := np.unique(labels[train])) == 1:
            probabilities[test, taught[0]] = 1
            continue
        head = LogisticRegression(C=10, class_weight="balanced" if balanced else None, max_iter=500)
        fitted = make_pipeline(StandardScaler(), head).fit(colours[train], labels[train])
        probabilities[np.ix_(test, taught)] = fitted.predict_proba(colours[test])
    return Predictions.of(cohort.select(tested), probabilities[tested], classes=cohort.classes)


def against_colour(
    ours: Answers, colour: Answers | None, positive: str | None
) -> tuple[dict[str, Any], list[Finding]]:
    """The baseline's figures, and a warning unless the model is surely better by one of them."""
    decisive = DECISIVE[ours.task]
    if colour is None:
        return dict.fromkeys(decisive), []
    figures = score(colour, positive if positive in colour.classes else None, 0).values
    gains = paired_difference(ours, colour)
    if any(gains[name].low > 1e-9 for name in decisive):
        return figures, []
    mine = score(ours, None, 0).values
    both = " and ".join(
        f"{in_a_sentence(name)} {format_figure(figures[name])} against the model's "
        + format_figure(mine[name])
        for name in decisive
    )
    message = (
        f"{UNBEATEN}. A head that sees only "
        f"mean colour and the share of glass scores {both}. These figures do not show that the "
        "model has learnt anything about the tissue."
    )
    return figures, [Finding("warning", message)]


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
