"""What a survival report says beyond the C-index: risk groups and hazard ratios, by patient."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import stats
from sklearn.preprocessing import StandardScaler

from wsikit.evaluation.outcomes.linear import cox
from wsikit.evaluation.predictions import PredictedValues
from wsikit.results.aggregation import HIGH_RISK, LOW_RISK, risk_group

# The column of interest is as good as unpenalised. Those that it is adjusted for are held a little,
# so that a rare category with no event cannot spoil the fit.
_NEGLIGIBLE_RIDGE = 1e-6
_ADJUSTMENT_RIDGE = 0.01
# Beyond this standard error the likelihood has no maximum, as when one group has no event.
_MAX_STANDARD_ERROR = 20
# A product of shares that is exactly a half may be rounded to just above it.
_HALF = 0.5 + 1e-9

Json = dict[str, Any]
FollowUp = tuple[np.ndarray, np.ndarray]
"""Some patients' times, and whether each ended in an event."""


def survival_figures(patients: PredictedValues) -> Json:
    """Return the risk groups' sizes and medians, their log-rank test and the hazard ratios."""
    groups = risk_groups(patients)
    summaries = {}
    for name, (times, events) in groups.items():
        summaries[name] = {
            "patients": len(times),
            "events": int(events.sum()),
            "median": _median_time(times, events),
        }
    _, events = patients.outcomes
    is_high_risk = _group_names(patients) == HIGH_RISK
    return {
        "events": int(events.sum()),
        "risk_groups": summaries,
        "log_rank_p": _log_rank_p(groups.values()) if len(groups) == 2 else None,
        "hazard_ratio": hazard_ratio(patients, is_high_risk.astype(float)),
        "hazard_ratio_per_sd": hazard_ratio(patients, z_scores(patients.values)),
    }


def risk_groups(patients: PredictedValues) -> dict[str, FollowUp]:
    """Return the times and events of each risk group that has a patient."""
    times, events = patients.outcomes
    group_names = _group_names(patients)
    groups = {}
    for name in (LOW_RISK, HIGH_RISK):
        is_member = group_names == name
        if is_member.any():
            groups[name] = times[is_member], events[is_member]
    return groups


def kaplan_meier(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return the survival curve of Kaplan and Meier (1958) from time 0, as an array (4, steps).

    Its rows are the time, the share with no event, and the two ends of that share's 95% log-log
    interval, which are NaN where there is none.
    """
    curve = stats.ecdf(_censored(times, events)).sf
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # There is no interval at 0 or at 1.
        low, high = curve.confidence_interval(method="log-log")
    start = 0, 1, np.nan, np.nan
    steps = curve.quantiles, curve.probabilities, low.probabilities, high.probabilities
    return np.column_stack([start, np.array(steps)])


def hazard_ratio(
    patients: PredictedValues, column: np.ndarray, adjusted_for: np.ndarray | None = None
) -> Json | None:
    """Return the hazard ratio for one more of `column`, with Wald's interval and test.

    It is `None` if the column does not vary, or if the events are too few to give it a bound.
    """
    times, events = patients.outcomes
    if not np.ptp(column) or not events.any():
        return None
    table = column[:, None]
    if adjusted_for is not None:
        table = np.column_stack([column, z_scores(adjusted_for)])
    ridge = np.full(table.shape[1], _ADJUSTMENT_RIDGE)
    ridge[0] = _NEGLIGIBLE_RIDGE
    log_ratios, errors = cox(table, times, events, ridge)
    log_ratio = float(log_ratios[0])
    error = float(errors[0])
    if not 0 < error < _MAX_STANDARD_ERROR:
        return None
    interval = np.exp(stats.norm.interval(0.95, log_ratio, error)).tolist()
    p = float(2 * stats.norm.sf(abs(log_ratio) / error))
    return {"value": math.exp(log_ratio), "interval": interval, "p": p}


def z_scores(values: np.ndarray) -> np.ndarray:
    """Return one column, or each column of a table, with a mean of 0 and a deviation of 1."""
    columns = values.reshape(len(values), -1)
    return StandardScaler().fit_transform(columns).reshape(values.shape)


def _group_names(patients: PredictedValues) -> np.ndarray:
    return np.array([risk_group(risk) for risk in patients.values])


def _median_time(times: np.ndarray, events: np.ndarray) -> float | None:
    """Return when the survival curve first falls to a half, or `None` if it never does."""
    steps, shares, _, _ = kaplan_meier(times, events)
    later_steps = steps[shares <= _HALF]
    return float(later_steps[0]) if len(later_steps) else None


def _log_rank_p(groups: Iterable[FollowUp]) -> float | None:
    """Return the p-value of the log-rank test between two groups (Mantel, 1966)."""
    first, second = groups
    with np.errstate(all="ignore"):
        p = float(stats.logrank(_censored(*first), _censored(*second)).pvalue)
    return None if math.isnan(p) else p


def _censored(times: np.ndarray, events: np.ndarray) -> stats.CensoredData:
    return stats.CensoredData.right_censored(times, ~events)
