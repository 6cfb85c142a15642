"""A model's scores or risks on labelled samples, beside the true outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import count
from wsikit.cohorts.outcomes import OutcomeColumns, as_label, from_labels
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.evaluation.predictions import Scored, noun_of, read_scored
from wsikit.results.aggregation import risk_group


@dataclass(frozen=True, eq=False, repr=False)
class Values(Scored):
    """`Predictions` for a regression or a survival model. The arrays have a row per sample."""

    samples: Sequence[Sample]
    outcome: OutcomeColumns
    values: np.ndarray
    """Scores, or risks: a higher one means an earlier event, and 0 is the training median."""
    units: np.ndarray
    cases: np.ndarray
    """One number for the samples that share a patient and an outcome."""
    unit: str = "patient"
    noun: str = "image"
    folds: np.ndarray | None = None
    clinical: np.ndarray | None = None
    """(samples, terms), from the columns that the user named."""

    classes = ()

    def __post_init__(self) -> None:
        if not np.isfinite(self.values).all():
            raise WsikitError("The model returned NaN or infinity, so nothing can be scored.")

    @classmethod
    def of(cls, cohort: Cohort, values: np.ndarray, **others: Any) -> "Values":
        assert cohort.outcome is not None
        values = np.asarray(values, np.float64)
        arrays = values, cohort.units, cohort.cases
        return cls(cohort.samples, cohort.outcome, *arrays, cohort.unit, noun_of(cohort), **others)

    @classmethod
    def read_csv(cls, path: Path, outcome: OutcomeColumns, unit: str, noun: str) -> "Values":
        rows, samples, units, folds = read_scored(path)
        if outcome.task == "survival":
            labels = (as_label(float(row["time"]), row["event"] == "1") for row in rows)
        else:
            labels = (as_label(float(row["label"])) for row in rows)
        samples = [replace(it, label=label) for it, label in zip(samples, labels, strict=True)]
        keys = [f"{own} {it.label}" for own, it in zip(units, samples, strict=True)]
        values = np.array([row["value"] for row in rows], float)
        cases = np.unique(keys, return_inverse=True)[1]
        return cls(samples, outcome, values, units, cases, unit, noun, folds)

    def __repr__(self) -> str:
        return f"<Values of {self.outcome.name} for {count(len(self), self.noun)}>"

    @property
    def task(self) -> str:
        return self.outcome.task

    @cached_property
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each true score or time, and False where it is censored."""
        return from_labels([sample.label for sample in self.samples])

    def by_case(self) -> "Values":
        """A row for each patient's outcome, with their mean value, as `classify` gives it."""
        _, first, index = np.unique(self.cases, return_index=True, return_inverse=True)
        pooled = self.select(first)
        named = [Sample(it.path, it.patient or it.name, it.label) for it in pooled.samples]
        values = np.bincount(index, self.values) / np.bincount(index)
        return replace(pooled, samples=named, values=values, noun=self.unit)

    def counted(self) -> "Values":
        """The rows that figures count. A patient dies once, however many slides they gave."""
        return self.by_case() if self.task == "survival" else self

    def _answers(self) -> dict[str, Sequence[object]]:
        numbers, observed = self.outcomes
        values = [float(f"{value:.7g}") for value in self.values]
        if self.task == "regression":
            return {"label": numbers.tolist(), "value": values}
        truth = {"time": numbers.tolist(), "event": observed.astype(int).tolist()}
        return truth | {"value": values, "predicted": list(map(risk_group, values))}
