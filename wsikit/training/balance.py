"""Remedies for classes of unequal size (Buda, Maki and Mazurowski, Neural Networks 2018)."""

import numpy as np

from wsikit.cohorts.splits import Indices


def resample(labels: Indices, remedy: str, rng: np.random.Generator) -> Indices:
    """Shuffled indices into `labels`. Oversampling keeps every one, and repeats some."""
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    if remedy in ("oversample", "undersample"):
        size = (max if remedy == "oversample" else min)(map(len, members))
        members = [np.resize(each, size) for each in members]
    return rng.permutation(np.concatenate(members))


def loss_weights(labels: Indices, remedy: str) -> np.ndarray:
    """A weight for each of `labels`, with a mean of 1."""
    if remedy != "weights":
        return np.ones(len(labels))
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.mean()
