"""Tissue types that nobody has named: k-means on tiles' features."""

from dataclasses import dataclass

import numpy as np

from wsikit.errors import UsageError
from wsikit.teaching.head import standardised

MAX_CLUSTERS = 64
_AXES = 48
_STARTS = 4


@dataclass(frozen=True)
class Centres:
    """The clusters of a sample of tiles, the largest first."""

    moments: np.ndarray
    """Two rows with the sample's mean and variance, which is all that standardising needs."""
    axes: np.ndarray
    centres: np.ndarray

    def nearest(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cluster, and its squared distance from that cluster's centre."""
        rows = standardised(features, self.moments) @ self.axes
        distances = 1 - 2 * rows @ self.centres.T + np.square(self.centres).sum(1)
        return distances.argmin(1), distances.min(1)


def cluster_names(count: int) -> list[str]:
    if not 2 <= count <= MAX_CLUSTERS:
        raise UsageError(f"The number of clusters must be from 2 to {MAX_CLUSTERS}.")
    return [f"cluster {number}" for number in range(1, count + 1)]


def fit_centres(sample: np.ndarray, count: int, seed: int = 0) -> Centres:
    from sklearn.cluster import KMeans
    from sklearn.utils.extmath import randomized_svd

    moments = sample.mean(0) + np.outer([-1, 1], sample.std(0)).astype(np.float32)
    rows = standardised(sample, moments)
    if (distinct := len(np.unique(rows[:, :_AXES].round(4), axis=0))) < count:
        raise UsageError(f"{distinct} different tiles are too few for {count} clusters.")
    axes = randomized_svd(rows, min(_AXES, *rows.shape), random_state=seed)[2].T
    means = KMeans(count, n_init=_STARTS, random_state=seed).fit(rows @ axes)
    order = np.argsort(-np.bincount(means.labels_, minlength=count), kind="stable")
    return Centres(moments, axes, means.cluster_centers_[order])
