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
"""The default penalties. They reach further than for classes: an outcome is mostly noise."""


class ValueRegressions(Regressions):
    """Regressions with one output, on `features` (views × rows, D), standardised in place.

    Each fit takes its objective from the samples that it gives any weight to.
    """

    _row_curvature = 0.7

    def __init__(self, features: Tensor, cohort: Cohort, rows: Rows) -> None:
        # With one class that every row has, each fit starts from an output of 0.
        super().__init__(features, features.new_ones(len(features), 1), classes=1)
        self._cohort = cohort
        self._rows = rows

    def fit(self, shares: Tensor, penalties: Sequence[float], rough: bool = False) -> Tensor:
        is_trained = shares[:, self._rows.starts].numpy() > 0
        objectives = [value_objective(self._cohort, np.flatnonzero(mask)) for mask in is_trained]
        self._expected = objectives[0].expected
        self._targets = self._by_row([objective.targets for objective in objectives])[:, None]
        self._exposures = self._by_row([objective.exposures for objective in objectives])[:, None]
        weights = self._by_row([objective.weights for objective in objectives])
        shares = shares.to(weights) * weights
        return super().fit(shares / shares.sum(1, keepdim=True), penalties, rough)

    def _by_row(self, by_sample: list[np.ndarray]) -> Tensor:
        """Return each fit's values for the samples, repeated for their rows in every view."""
        views = len(self) // len(self._rows)
        by_row = np.array([self._rows.spread(values) for values in by_sample])
        return torch.tensor(by_row).to(self._table).repeat(1, views)

    def _loss_derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        expected, derivative = self._expected(logits, self._exposures)
        return expected - self._targets, derivative

    def _felt_change(self, change: Tensor, row_curvatures: Tensor) -> Tensor:
        return change.clone()
