"""Make probabilities mean what they say, and choose thresholds. Fit these on held-out answers."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from wsikit.errors import UsageError

_TEMPERATURES = 0.05, 100.0
_MIN_ANSWERS = 10


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits (N, classes) with the least log loss (Guo et al., ICML 2017).

    Log-probabilities serve as logits. Targets are softened by 1 / (N + 2), as in Platt scaling,
    so that a small set with no mistakes does not make the model certain.
    """
    size, classes = logits.shape
    logits = np.maximum(np.asarray(logits, np.float64), -1e3)
    doubt = 1 / (size + 2)
    targets = np.where(labels[:, None] == np.arange(classes), 1 - doubt, doubt / (classes - 1))

    def loss(log_temperature: float) -> float:
        return -(targets * log_softmax(logits / np.exp(log_temperature), axis=1)).sum() / size

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x))


def with_temperature(logits: np.ndarray, temperature: float) -> np.ndarray:
    """The calibrated probabilities."""
    return softmax(np.asarray(logits, np.float64) / temperature, axis=1)


def accuracy_by_coverage(
    confidence: np.ndarray, correct: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each distinct confidence, from the top: it, the share at or above it, their accuracy."""
    order = np.argsort(-confidence, kind="stable")
    last = np.flatnonzero(np.diff(confidence[order], append=-1))
    answers = last + 1
    return confidence[order][last], answers / len(order), correct[order].cumsum()[last] / answers


def choose_uncertain_below(confidence: np.ndarray, correct: np.ndarray, accuracy: float) -> float:
    """The lowest bar above which answers reach `accuracy`: 0 if all do, 1 if fewer than ten do."""
    if not 0 < accuracy <= 1:
        raise UsageError(f"The accuracy to reach must lie between 0 and 1, not {accuracy}.")
    bars, coverage, reached = accuracy_by_coverage(confidence, correct)
    if reached[-1] >= accuracy:
        return 0.0
    good = np.flatnonzero((reached >= accuracy) & (coverage * len(correct) > _MIN_ANSWERS - 0.5))
    return float(bars[good[-1] : good[-1] + 2].mean()) if len(good) else 1.0


def choose_threshold(measures: np.ndarray, positive: np.ndarray) -> float:
    """The threshold on `measures` with the highest sensitivity plus specificity (Youden, 1950).

    Above it is positive. It lies midway in the widest of the gaps that do best.
    """
    values = np.unique(measures)
    if len(values) == 1:
        return float(values[0])
    missed, rejected = (
        np.searchsorted(np.sort(part), values[:-1], side="right") / len(part)
        for part in (measures[positive], measures[~positive])
    )
    best = np.lexsort((np.diff(values), (rejected - missed).round(12)))[-1]
    return float(values[best : best + 2].mean())
