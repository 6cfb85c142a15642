"""A probe's regressions for a score or a risk: the logistic ones with another loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wsikit.cohorts.cohort import Cohort
from wsikit.training.learners.logistic import Regressions
from wsikit.training.learners.rows import Rows
from wsikit.training.objectives import value_objective

PENALTIES = (0.01, 0.05, 0.2, 1.0, 4.0, 16.0, 64.0)
"""They reach further than those for classes, because an outcome is mostly noise."""


class ValueRegressions(Regressions):
    """Each fit takes its objective from the samples that it gives any weight to."""

    _curvature = 0.7

    def __init__(self, features: Tensor, cohort: Cohort, rows: Rows) -> None:
        """`features` (views × rows, D) is standardised in place."""
        super().__init__(features, features.new_ones(len(features), 1), 1)
        self._cohort, self._rows = cohort, rows

    def fit(self, shares: Tensor, penalties: Sequence[float], rough: bool = False) -> Tensor:
        trained = shares[:, self._rows.starts].numpy() > 0
        objectives = [value_objective(self._cohort, np.flatnonzero(each)) for each in trained]
        self._expected, views = objectives[0].expected, len(self) // len(self._rows)
        weights, self._targets, self._exposures = (
            torch.tensor(np.array([self._rows.spread(getattr(it, name)) for it in objectives]))
            .to(self._table)
            .repeat(1, views)[:, None]
            for name in ("weights", "targets", "exposures")
        )
        shares = shares.to(weights) * weights[:, 0]
        return super().fit(shares / shares.sum(1, keepdim=True), penalties, rough)

    def _errors(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        expected, derivative = self._expected(logits, self._exposures)
        return expected - self._targets, derivative

    def _centred(self, change: Tensor, probabilities: Tensor) -> Tensor:
        return change.clone()
