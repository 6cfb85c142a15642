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
from wsikit.evaluation.predictions import Scored, StoredRows, as_written, noun_of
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
        """Return the values for a cohort's samples."""
        assert cohort.outcome is not None
        return cls(
            samples=cohort.samples,
            outcome=cohort.outcome,
            values=np.asarray(values, np.float64),
            units=cohort.units,
            cases=cohort.cases,
            unit=cohort.unit,
            noun=noun_of(cohort),
            **others,
        )

    @classmethod
    def read_csv(cls, path: Path, outcome: OutcomeColumns, unit: str, noun: str) -> "Values":
        """Read what `write_csv` wrote. It does not hold the clinical columns."""
        stored = StoredRows.read(path)
        samples, case_names = [], []
        for row, sample, unit_number in zip(stored.rows, stored.samples, stored.units, strict=True):
            if outcome.task == "survival":
                label = as_label(float(row["time"]), row["event"] == "1")
            else:
                label = as_label(float(row["label"]))
            samples.append(replace(sample, label=label))
            case_names.append(f"{unit_number} {label}")
        values = np.array([row["value"] for row in stored.rows], float)
        _, cases = np.unique(case_names, return_inverse=True)
        return cls(samples, outcome, values, stored.units, cases, unit, noun, stored.folds)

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
        """Return a row for each patient's outcome, with their mean value as `classify` gives it."""
        _, first_rows, case_of_row = np.unique(self.cases, return_index=True, return_inverse=True)
        firsts = self.select(first_rows)
        patients = [
            Sample(sample.path, sample.patient or sample.name, sample.label)
            for sample in firsts.samples
        ]
        means = np.bincount(case_of_row, self.values) / np.bincount(case_of_row)
        return replace(firsts, samples=patients, values=means, noun=self.unit)

    def counted(self) -> "Values":
        """Return the rows that figures count. A patient dies once, whatever their slides."""
        return self.by_case() if self.task == "survival" else self

    def _answer_columns(self) -> dict[str, Sequence[object]]:
        truths, observed = self.outcomes
        values = as_written(self.values)
        if self.task == "regression":
            return {"label": truths.tolist(), "value": values}
        return {
            "time": truths.tolist(),
            "event": observed.astype(int).tolist(),
            "value": values,
            "predicted": [risk_group(value) for value in values],
        }
