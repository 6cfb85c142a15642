"""Linear models of an outcome on a few columns: least squares for a score, and Cox's for a time."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.optimize import minimize
from scipy.stats import rankdata
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from wsikit.cohorts.cohort import Indices
from wsikit.cohorts.splits import assign_folds
from wsikit.errors import WsikitError

_FOLDS = 5
# Worth about one patient. Without it, a category that has no event has no finite weight.
_RIDGE = 1.0

Split = tuple[Indices, Indices]
"""The samples to train on, and those to test."""


def cross_validation(labels: Indices, *groupings: Indices) -> list[Split]:
    """By the first grouping that has enough groups."""
    everything = np.arange(len(labels))
    for groups in groupings:
        with suppress(WsikitError):
            folds = min(_FOLDS, len(np.unique(groups)))
            fold_of = assign_folds(labels, groups, folds)
            return [(everything[fold_of != k], everything[fold_of == k]) for k in range(folds)]
    return []


def held_out_values(
    task: str,
    table: np.ndarray,
    outcomes: tuple[np.ndarray, np.ndarray],
    splits: Sequence[Split],
    *,
    last_rises: bool = False,
) -> np.ndarray:
    """Each tested row's score or risk. A risk of 0 is its training part's mean, so folds pool.

    With `last_rises`, the last column is left out of a fit that would use it backwards.
    """
    values = np.zeros(len(table))
    for train, test in splits:
        scaled = StandardScaler().fit(table[train]).transform(table)
        numbers, observed = (each[train] for each in outcomes)
        weights = _weights(task, scaled[train], numbers, observed)
        if last_rises and weights[-1] < 0:
            weights = np.append(_weights(task, scaled[train, :-1], numbers, observed), 0)
        values[test] = scaled[test] @ weights + (numbers.mean() if task == "regression" else 0)
    return values


def _weights(task: str, table: np.ndarray, numbers: np.ndarray, observed: np.ndarray) -> np.ndarray:
    if task == "regression":
        return Ridge(_RIDGE).fit(table, numbers).coef_
    if not observed.any():
        return np.zeros(table.shape[1])
    return cox(table, numbers, observed, np.full(table.shape[1], _RIDGE))[0]


def cox(
    table: np.ndarray, times: np.ndarray, events: np.ndarray, ridge: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's log hazard ratio and its standard error, with Efron's method for ties.

    `ridge` holds an L2 penalty for each column, which statsmodels' own fit does not take with
    standard errors.
    """
    from statsmodels.duration.hazard_regression import PHReg

    model = PHReg(rankdata(times, "dense"), table, events.astype(int), ties="efron")

    def curvature(weights: np.ndarray) -> np.ndarray:
        return np.diag(ridge) - model.hessian(weights)

    with np.errstate(all="ignore"):
        found = minimize(
            lambda weights: ridge @ weights**2 / 2 - model.loglike(weights),
            np.zeros(table.shape[1]),
            jac=lambda weights: ridge * weights - model.score(weights),
            hess=curvature,
            method="trust-exact",
            options={"max_trust_radius": 2, "maxiter": 20},
        )
    return found.x, np.sqrt(np.abs(np.diag(np.linalg.pinv(found.hess))))
