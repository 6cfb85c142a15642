"""The figures of values for many resamples of patients at once, as weighted sums.

No library weights these by resample, and calling one 2,000 times for each takes minutes.
"""

import numpy as np
from scipy.sparse import csr_array

from wsikit.evaluation.outcomes.values import Values

_PAIRS_AT_ONCE = 2**22

Draws = dict[str, np.ndarray]


class ValueSums:
    def __init__(self, values: Values) -> None:
        self._rows = values.counted()
        self._units = np.unique(self._rows.units, return_inverse=True)[1]
        self.size = self._units.max() + 1

    def figures(self, weights: np.ndarray, _target: int | None) -> tuple[Draws, Draws]:
        """From how often each unit counts, (units, draws). There are no figures per class."""
        weights, values = weights[self._units], self._rows.values
        truths, observed = self._rows.outcomes
        if self._rows.task == "survival":
            return {"c_index": _concordance(truths, observed, values, weights)}, {}
        shares, errors = weights / weights.sum(0), values - truths
        ranks = _ranks(truths, weights), _ranks(values, weights)
        columns = [(each - each[0])[:, None] for each in (truths, values)]
        squared = errors**2 @ shares
        return {
            "spearman": _correlation(*ranks, shares),
            "pearson": _correlation(columns[0], columns[1], shares),
            "r2": 1 - squared / _spread(columns[0], shares)[1],
            "mae": np.abs(errors) @ shares,
            "rmse": np.sqrt(squared),
        }, {}


def _concordance(
    times: np.ndarray, events: np.ndarray, risks: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Harrell's C: of the pairs whose order is known, the share with the higher risk first.

    An event comes before a censoring at the same time. Two events at one time are no pair, and
    equal risks count half.
    """
    right, pairs = np.zeros((2, weights.shape[1]))
    earlier = np.flatnonzero(events)
    for rows in np.array_split(earlier, len(earlier) * len(times) // _PAIRS_AT_ONCE + 1):
        known = (times[rows, None] < times) | ((times[rows, None] == times) & ~events)
        credit = known * (np.sign(risks[rows, None] - risks) + 1) / 2
        right += (weights[rows] * (credit @ weights)).sum(0)
        pairs += (weights[rows] * (known @ weights)).sum(0)
    return right / pairs


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's rank in each resample. Ties share the middle one."""
    index = np.unique(values, return_inverse=True)[1]
    tied = csr_array((np.ones(len(index)), (index, np.arange(len(index))))) @ weights
    return (tied.cumsum(0) - tied / 2)[index]


def _spread(values: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values less their mean, and their variance, which is NaN if they are all alike."""
    centred = values - (shares * values).sum(0)
    variance = (shares * centred**2).sum(0)
    return centred, np.where(variance > 1e-20 * (shares * values**2).sum(0), variance, np.nan)


def _correlation(first: np.ndarray, second: np.ndarray, shares: np.ndarray) -> np.ndarray:
    (first, across), (second, up) = _spread(first, shares), _spread(second, shares)
    return (shares * first * second).sum(0) / np.sqrt(across * up)
