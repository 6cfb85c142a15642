"""The parts that train, validate and test: stratified, and never cutting a group."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsikit.cohorts.cohort import Cohort, Indices
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option

_TRIES = 50


@dataclass(frozen=True)
class Fold:
    """Indices into the cohort's samples. No group is in two of the parts."""

    train: Indices
    val: Indices
    test: Indices


def plan_folds(
    cohort: Cohort,
    folds: int | None = None,
    *,
    test_fraction: float = 0.2,
    val_fraction: float = 0.0,
    seed: int = 0,
    train_only: NDArray[np.bool_] | None = None,
) -> list[Fold]:
    """The data's own split or folds, or else `folds` folds, or else one split with `test_fraction`.

    `val` is the data's own, or `val_fraction` of the training part; it is empty if that is 0.
    Data that has only `train` and `val` is scored on its `val`. Samples marked `train_only` are
    never scored, and are left out of a fold that validates or tests on their group.
    """
    labels, groups = cohort.labels, cohort.groups
    require_learnable(cohort)
    scored = np.flatnonzero(np.ones(len(cohort), bool) if train_only is None else ~train_only)
    given = np.array([sample.split or "train" for sample in cohort.samples])[scored]
    val = scored[:0]
    if cohort.has_folds:
        tests = _given_folds(cohort, scored, folds)
    elif cohort.has_split:
        if folds is not None:
            raise UsageError(
                f"The data has its own split. Leave out {Option('folds')}, or remove the split."
            )
        tests = [scored[given == ("test" if "test" in given else "val")]]
        if "test" in given:
            val = scored[given == "val"]
    else:
        if lonely := cohort.lonely_classes():
            raise WsikitError(
                f"The class '{lonely[0]}' comes from one {cohort.group_unit} only, so it cannot "
                f"be both learnt and tested. Add data, pass {Option('ignore', lonely[0])}, or "
                f"train with {Option('unscored', True)}, which tests nothing."
            )
        if folds is None:
            tests = [scored[hold_out(labels[scored], groups[scored], test_fraction, seed)]]
        else:
            if folds > (limit := len(np.unique(groups[scored]))):
                raise UsageError(
                    f"{folds} folds need as many {cohort.group_unit}s, and there are {limit}. "
                    f"Pass {Option('folds', limit)} to hold each out in turn."
                )
            fold_of = assign_folds(labels[scored], groups[scored], folds, seed)
            tests = [scored[fold_of == fold] for fold in range(folds)]
    return [_around(cohort, scored, test, val, val_fraction, seed) for test in tests]


def _given_folds(cohort: Cohort, scored: Indices, folds: int | None) -> list[Indices]:
    """Return the test part of each of the data's own folds, in the order of their names."""
    if cohort.has_split:
        raise UsageError(
            f"The data has both a split and folds. Leave out {Option('fold_column')}, or "
            f"cross-validate in the training part with {Option('where', 'split=train')}."
        )
    members = defaultdict(list)
    for index in scored:
        sample = cohort.samples[index]
        if sample.fold is None:
            raise UsageError(
                f"{sample.source} has no column of folds. Add it, or give that data as "
                f"{Option('extra')}."
            )
        members[sample.fold].append(index)
    if len(members) < 2:
        raise UsageError("The column of folds holds one fold, and cross-validation needs two.")
    if folds not in (None, len(members)):
        raise UsageError(
            f"The data has {len(members)} folds of its own. Leave out {Option('folds')}."
        )
    return [np.array(members[name], np.intp) for name in sorted(members, key=_by_number)]


def _by_number(name: str) -> tuple[list[int], str]:
    """Return a key that sorts `fold 2` before `fold 10`."""
    return [int(digits) for digits in re.findall(r"[0-9]{1,9}", name)], name


def require_learnable(cohort: Cohort, train: Indices | None = None) -> None:
    """Refuse data, or a training part of it, whose labels hold no contrast."""
    if cohort.outcome is None:
        if len(cohort.classes) < 2:
            raise WsikitError(f"Training needs two classes or more, not only {cohort.classes}.")
        return
    numbers, observed = (each if train is None else each[train] for each in cohort.outcomes)
    if not observed.any() or (observed.all() and numbers.min() == numbers.max()):
        part = "The data" if train is None else "A training part"
        fault = f"one '{cohort.outcome.headings[0]}' throughout" if observed.any() else "no event"
        raise WsikitError(f"{part} has {fault}, so there is nothing to learn. Add patients.")


def _around(
    cohort: Cohort, scored: Indices, test: Indices, val: Indices, val_fraction: float, seed: int
) -> Fold:
    labels, groups = cohort.labels, cohort.groups
    too_few = f"There are too few {cohort.group_unit}s to set some aside for"
    if not len(test):
        raise WsikitError(f"{too_few} testing. Add data, or pass {Option('folds')}.")
    if val_fraction and not len(val):
        rest = np.setdiff1d(scored, test)
        val = rest[hold_out(labels[rest], groups[rest], val_fraction, seed)] if len(rest) else rest
        if not len(val):
            raise WsikitError(f"{too_few} validation. Add data, or train with no validation part.")
    train = np.flatnonzero(~np.isin(groups, groups[np.concatenate([val, test])]))
    if len(absent := np.setdiff1d(np.arange(len(cohort.classes)), labels[train])):
        name = cohort.classes[absent[0]]
        raise WsikitError(
            f"The class '{name}' is not in the training part. Move some there, or pass "
            f"{Option('ignore', name)}."
        )
    require_learnable(cohort, train)
    return Fold(train, val, test)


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
