"""What a survival report says beyond the C-index: risk groups and hazard ratios, by patient."""

import math
import warnings
from typing import Any

import numpy as np
from scipy import stats
from sklearn.preprocessing import StandardScaler

from wsikit.evaluation.outcomes.linear import cox
from wsikit.evaluation.outcomes.values import Values
from wsikit.results.aggregation import HIGH_RISK, LOW_RISK, risk_group

_NO_RIDGE, _SLIGHT_RIDGE = 1e-6, 0.01
# Beyond this the likelihood has no top, as when one group has no event.
_LARGEST_ERROR = 20

Json = dict[str, Any]


def risk_groups(patients: Values) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The times and events of each group that has a patient."""
    times, events = patients.outcomes
    groups = np.array(list(map(risk_group, patients.values)))
    found = {name: groups == name for name in (LOW_RISK, HIGH_RISK)}
    return {name: (times[own], events[own]) for name, own in found.items() if own.any()}


def kaplan_meier(times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """(4, steps) from time 0: the time, the share with no event, and its 95% interval or NaN."""
    curve = stats.ecdf(_censored(times, events)).sf
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # There is no interval at 0 or at 1.
        low, high = curve.confidence_interval(method="log-log")
    steps = curve.quantiles, curve.probabilities, low.probabilities, high.probabilities
    return np.column_stack([(0, 1, np.nan, np.nan), np.array(steps)])


def survival_figures(patients: Values) -> Json:
    groups, curves = risk_groups(patients), {}
    for name, (times, events) in groups.items():
        steps, shares = kaplan_meier(times, events)[:2]
        median = float(steps[shares <= 0.5 + 1e-9][0]) if shares[-1] <= 0.5 + 1e-9 else None
        curves[name] = {"patients": len(times), "events": int(events.sum()), "median": median}
    p = math.nan
    if len(groups) == 2:
        with np.errstate(all="ignore"):
            p = float(stats.logrank(*(_censored(*each) for each in groups.values())).pvalue)
    is_high = np.array(list(map(risk_group, patients.values))) == HIGH_RISK
    return {
        "events": int(patients.outcomes[1].sum()),
        "risk_groups": curves,
        "log_rank_p": None if math.isnan(p) else p,
        "hazard_ratio": hazard_ratio(patients, is_high * 1.0),
        "hazard_ratio_per_sd": hazard_ratio(patients, standardised(patients.values)),
    }


def standardised(values: np.ndarray) -> np.ndarray:
    return StandardScaler().fit_transform(values.reshape(len(values), -1)).reshape(values.shape)


def hazard_ratio(
    patients: Values, column: np.ndarray, others: np.ndarray | None = None
) -> Json | None:
    """For one more of `column`, adjusted for the `others`, with Wald's interval and test."""
    if not (np.ptp(column) and patients.outcomes[1].any()):
        return None
    table = column[:, None] if others is None else np.column_stack([column, standardised(others)])
    ridge = np.array([_NO_RIDGE, *[_SLIGHT_RIDGE] * (table.shape[1] - 1)])
    weight, error = (float(each[0]) for each in cox(table, *patients.outcomes, ridge))
    if not 0 < error < _LARGEST_ERROR:
        return None
    low, high = np.exp(stats.norm.interval(0.95, weight, error)).tolist()
    p = float(2 * stats.norm.sf(abs(weight) / error))
    return {"value": math.exp(weight), "interval": [low, high], "p": p}


def _censored(times: np.ndarray, events: np.ndarray) -> stats.CensoredData:
    return stats.CensoredData.right_censored(times, ~events)
