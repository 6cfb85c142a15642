"""What a report on scores or risks holds beside the figures that every task has."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from wsikit.cohorts.findings import Finding
from wsikit.cohorts.outcomes import strata
from wsikit.evaluation.metrics import paired_difference, score
from wsikit.evaluation.outcomes.linear import cross_validation, held_out_values
from wsikit.evaluation.outcomes.survival import Json, hazard_ratio, standardised, survival_figures
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.report.wording import DECISIVE, NAMES

_CHANCE = {"c_index": 0.5, "spearman": 0.0}


def outcome_figures(values: Values) -> Json:
    named = {"outcome": list(values.outcome.headings)}
    if values.task == "survival":
        return named | {"baseline": {"c_index": 0.5}} | survival_figures(values.by_case())
    guess = replace(values, values=np.full(len(values), mean := values.outcomes[0].mean()))
    return named | {"baseline": {"value": float(mean)} | score(guess, None, 0).values}


def clinical_gain(values: Values) -> Json | None:
    """Linear models of the clinical columns, with and without the model's value as one more.

    Both are cross-validated: in the model's own folds, or else in five folds of the scored data.
    """
    rows = values.counted()
    if rows.clinical is None:
        return None
    everything = np.arange(len(rows))
    if rows.folds is None:
        splits = cross_validation(strata(*rows.outcomes, rows.units), rows.units, everything)
    else:
        folds = rows.folds
        splits = [(everything[folds != k], everything[folds == k]) for k in np.unique(folds)]
    fitted = partial(held_out_values, rows.task, outcomes=rows.outcomes, splits=splits)
    alone = replace(rows, values=fitted(rows.clinical))
    # A value that is right only when it is turned round is no gain.
    both = np.column_stack([rows.clinical, rows.values])
    combined = replace(rows, values=fitted(both, last_rises=True))
    name = DECISIVE[rows.task][-1]
    estimates = {
        "clinical": score(alone).overall[name],
        "combined": score(combined).overall[name],
        "gain": paired_difference(combined, alone)[name],
    }
    found: Json = {"columns": list(rows.outcome.clinical), "figure": name}
    found |= {key: None if math.isnan(it.value) else it.value for key, it in estimates.items()}
    found["intervals"] = {key: it.interval for key, it in estimates.items()}
    if rows.task == "survival":
        found["hazard_ratio_per_sd"] = hazard_ratio(rows, standardised(rows.values), rows.clinical)
    return found


def cautions(metrics: Json) -> Iterator[Finding]:
    name = DECISIVE[metrics["task"]][0]
    low, chance = (metrics["intervals"][name] or [None])[0], _CHANCE[name]
    if low is None or low <= chance:
        message = (
            f"The model does not beat chance: its {NAMES[name]} is not surely over {chance:g}."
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
    if (share := max(sizes.values()) / sum(sizes.values())) > 0.9:
        yield Finding(
            "warning",
            f"The training median puts {share:.0%} of the patients at {max(sizes, key=sizes.get)}. "  # type: ignore[arg-type]
            "Either they differ from those trained on, or their slides do, as with another "
            "stain or scanner. The C-index uses only the order of the risks, and is not affected.",
        )
