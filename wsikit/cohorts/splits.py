"""Stratified splits and folds that never cut a group. Pure functions of labels and groups."""

import numpy as np
from numpy.typing import NDArray

from wsikit.errors import UsageError, WsikitError

_TRIES = 50

Indices = NDArray[np.intp]


def assign_folds(labels: Indices, groups: Indices, folds: int, seed: int = 0) -> Indices:
    """Each sample's fold, from 0. With as many folds as groups, each group is a fold.

    No fold is empty, and a class that has two groups or more is never wholly in one fold.
    """
    counts, group_of = _count(labels, groups)
    if not 2 <= folds <= len(counts):
        raise UsageError(f"Folds must number from 2 to {len(counts)}, the groups, not {folds}.")
    if folds == len(counts):
        return group_of
    rng = np.random.default_rng(seed)
    needed = np.minimum((counts > 0).sum(axis=0), 2)
    for attempt in range(_TRIES):
        parts = _deal(counts, np.full(folds, 1 / folds), rng, attempt)
        reached = sum(counts[parts == part].any(axis=0).astype(int) for part in range(folds))
        if np.all(reached >= needed):
            return parts[group_of]
    raise WsikitError(f"No {folds} folds leave every class in every training part. Use more folds.")


def hold_out(labels: Indices, groups: Indices, fraction: float, seed: int = 0) -> NDArray[np.bool_]:
    """Marks about `fraction` of the samples, in whole groups. Every class keeps a group.

    A class that can spare a group is among the marked, though that may exceed the fraction.
    Nothing is marked only if no group can be spared.
    """
    if not 0 < fraction < 1:
        raise UsageError(f"A held-out fraction must lie between 0 and 1, not {fraction}.")
    counts, group_of = _count(labels, groups)
    present = counts > 0
    rng = np.random.default_rng(seed)
    held = _deal(counts, np.array([1 - fraction, fraction]), rng, 0) == 1
    by_size = np.argsort(counts.sum(axis=1) + rng.random(len(counts)))
    for label in range(counts.shape[1]):
        if not present[~held, label].any():
            held[by_size[present[by_size, label]][-1]] = False
    for label in range(counts.shape[1]):
        if not present[held, label].any():
            last = present[~held].sum(axis=0) == 1
            spare = present[:, label] & ~held & ~present[:, last].any(axis=1)
            held[by_size[spare[by_size]][:1]] = True
    return held[group_of]


def _count(labels: Indices, groups: Indices) -> tuple[np.ndarray, Indices]:
    """Samples by group and class, and each sample's row in that table."""
    group_ids, group_of = np.unique(groups, return_inverse=True)
    label_ids, label_of = np.unique(labels, return_inverse=True)
    counts = np.zeros((len(group_ids), len(label_ids)))
    np.add.at(counts, (group_of, label_of), 1)
    return counts, group_of


def _deal(
    counts: np.ndarray, shares: np.ndarray, rng: np.random.Generator, attempt: int
) -> Indices:
    """Give each group, the weightiest first, to the part that most lacks its classes.

    This greedily minimises the squared gap between each part's share of a class and its target.
    The order is blurred by the seed, and more so at each further attempt.
    """
    weights = counts / counts.sum(axis=0)
    blur = rng.lognormal(0, 0.3 * (1 + attempt), len(counts))
    held = np.zeros((len(shares), counts.shape[1]))
    sizes = np.zeros(len(shares))
    parts = np.empty(len(counts), np.intp)
    for dealt, group in enumerate(np.argsort(-weights.max(axis=1) * blur)):
        weight = weights[group]
        cost = ((held + weight / 2) @ weight + 1e-9 * weight.sum() * sizes / len(counts)) / shares
        empty = sizes == 0
        if empty.sum() == len(counts) - dealt:
            cost[~empty] = np.inf
        part = parts[group] = cost.argmin()
        held[part] += weight
        sizes[part] += 1
    return parts
