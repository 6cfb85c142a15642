"""What a report on scores or risks holds beside the figures that every task has."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wsikit.cohorts.findings import Finding
from wsikit.cohorts.outcomes import strata
from wsikit.evaluation.metrics import paired_difference, score
from wsikit.evaluation.outcomes.linear import Split, cross_validation, held_out_values, holding_out
from wsikit.evaluation.outcomes.survival import Json, hazard_ratio, survival_figures, z_scores
from wsikit.evaluation.predictions import PredictedValues
from wsikit.evaluation.report.wording import DECISIVE, NAMES

_CHANCE = {"c_index": 0.5, "spearman": 0.0}
# The training median should part similar patients about in half.
_LOPSIDED_SHARE = 0.9


def outcome_figures(answers: PredictedValues) -> Json:
    """Return the outcome's columns, the score of a constant guess, and any survival figures."""
    figures: Json = {"outcome": list(answers.outcome.headings)}
    if answers.task == "survival":
        figures["baseline"] = {"c_index": _CHANCE["c_index"]}
        return figures | survival_figures(answers.by_case())
    truths, _ = answers.outcomes
    mean = truths.mean()
    guess = replace(answers, values=np.full(len(answers), mean))
    figures["baseline"] = {"value": float(mean)} | score(guess, resamples=0).values
    return figures


def clinical_gain(answers: PredictedValues) -> Json | None:
    """Return what the model adds to the clinical columns, or `None` if none were named.

    It compares two cross-validated linear models of those columns, with and without the model's
    value as one more.
    """
    rows = answers.counted()
    if rows.clinical is None:
        return None
    splits = _splits(rows)
    clinical_values = held_out_values(rows.task, rows.clinical, rows.outcomes, splits)
    # A value that is right only when it is turned round is no gain.
    with_model = np.column_stack([rows.clinical, rows.values])
    combined_values = held_out_values(
        rows.task, with_model, rows.outcomes, splits, last_must_rise=True
    )
    clinical = replace(rows, values=clinical_values)
    combined = replace(rows, values=combined_values)

    figure = DECISIVE[rows.task][-1]
    estimates = {
        "clinical": score(clinical).overall[figure],
        "combined": score(combined).overall[figure],
        "gain": paired_difference(combined, clinical)[figure],
    }
    gain: Json = {"columns": list(rows.outcome.clinical), "figure": figure}
    gain |= {key: estimate.value_or_none for key, estimate in estimates.items()}
    gain["intervals"] = {key: estimate.interval for key, estimate in estimates.items()}
    if rows.task == "survival":
        gain["hazard_ratio_per_sd"] = hazard_ratio(rows, z_scores(rows.values), rows.clinical)
    return gain


def cautions(metrics: Json) -> Iterator[Finding]:
    """Yield a warning for a model that is no better than chance, off the scale, or lopsided."""
    figure = DECISIVE[metrics["task"]][0]
    interval = metrics["intervals"][figure]
    chance = _CHANCE[figure]
    if interval is None or interval[0] <= chance:
        message = (
            f"The model does not beat chance: its {NAMES[figure]} is not surely over {chance:g}."
        )
        yield Finding("warning", message)
    elif metrics["task"] == "regression" and (metrics["r2"] or 0) < 0:
        yield Finding(
            "warning",
            "The values are in the right order but off the scale: always answering this data's "
            "mean is closer. Check that the scores are in the unit that the model learnt.",
        )
    if metrics["task"] != "survival":
        return
    sizes = {name: group["patients"] for name, group in metrics["risk_groups"].items()}
    largest = max(sizes, key=lambda name: sizes[name])
    share = sizes[largest] / sum(sizes.values())
    if share > _LOPSIDED_SHARE:
        yield Finding(
            "warning",
            f"The training median puts {share:.0%} of the patients at {largest}. "
            "Either they differ from those trained on, or their slides do, as with another "
            "stain or scanner. The C-index uses only the order of the risks, and is not affected.",
        )


def _splits(rows: PredictedValues) -> list[Split]:
    """Return the model's own folds, or else new folds of the scored data."""
    if rows.folds is not None:
        return [holding_out(rows.folds == fold) for fold in np.unique(rows.folds)]
    truths, observed = rows.outcomes
    return cross_validation(strata(truths, observed, rows.units), rows.units, np.arange(len(rows)))
