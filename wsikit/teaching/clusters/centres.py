"""Tissue types that nobody has named: k-means on tiles' features."""

from dataclasses import dataclass

import numpy as np

from wsikit.errors import UsageError
from wsikit.teaching.head import standardised

MAX_CLUSTERS = 64
_PRINCIPAL_AXES = 48
_STARTS = 4
_DISTINCT_DECIMALS = 4


@dataclass(frozen=True)
class Centres:
    """The clusters of a sample of tiles, the largest first."""

    moments: np.ndarray
    """Two rows that have the sample's mean and variance, which is all that standardising needs."""
    axes: np.ndarray
    """The principal axes (width, axes) along which distances are measured."""
    centres: np.ndarray
    """The centres (clusters, axes)."""

    def nearest(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's cluster, and its squared distance from that cluster's centre."""
        rows = standardised(features, self.moments) @ self.axes
        # |row - centre|², for a standardised row, whose length is 1.
        distances = 1 - 2 * rows @ self.centres.T + np.square(self.centres).sum(axis=1)
        return distances.argmin(axis=1), distances.min(axis=1)


def cluster_names(count: int) -> list[str]:
    """Return `cluster 1` and so on, or raise if there cannot be this many clusters."""
    if not 2 <= count <= MAX_CLUSTERS:
        raise UsageError(f"The number of clusters must be from 2 to {MAX_CLUSTERS}.")
    return [f"cluster {number}" for number in range(1, count + 1)]


def fit_centres(sample: np.ndarray, count: int, seed: int = 0) -> Centres:
    """Find `count` clusters in the features (tiles, width) of a sample of tiles."""
    from sklearn.cluster import KMeans
    from sklearn.utils.extmath import randomized_svd

    spread = np.outer([-1, 1], sample.std(axis=0)).astype(np.float32)
    moments = sample.mean(axis=0) + spread
    rows = standardised(sample, moments)
    rounded = rows[:, :_PRINCIPAL_AXES].round(_DISTINCT_DECIMALS)
    distinct = len(np.unique(rounded, axis=0))
    if distinct < count:
        raise UsageError(f"{distinct} different tiles are too few for {count} clusters.")
    _, _, components = randomized_svd(rows, min(_PRINCIPAL_AXES, *rows.shape), random_state=seed)
    axes = components.T
    k_means = KMeans(count, n_init=_STARTS, random_state=seed).fit(rows @ axes)
    sizes = np.bincount(k_means.labels_, minlength=count)
    largest_first = np.argsort(-sizes, kind="stable")
    return Centres(moments, axes, k_means.cluster_centers_[largest_first])
