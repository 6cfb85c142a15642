"""Divide a cohort into the parts that train, validate and test."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.splits import Indices, assign_folds, hold_out
from wsikit.errors import UsageError, WsikitError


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
    """The data's own split, or else `folds` folds, or else one split with `test_fraction`.

    `val` is the data's own, or `val_fraction` of the training part; it is empty if that is 0.
    Data that has only `train` and `val` is scored on its `val`. Samples marked `train_only` are
    never scored, and are left out of a fold that validates or tests on their group.
    """
    labels, groups = cohort.labels, cohort.groups
    if len(cohort.classes) < 2:
        raise WsikitError(f"Training needs two classes or more, not only {cohort.classes}.")
    scored = np.flatnonzero(np.ones(len(cohort), bool) if train_only is None else ~train_only)
    given = np.array([sample.split or "train" for sample in cohort.samples])[scored]
    val = scored[:0]
    if cohort.has_split:
        if folds is not None:
            raise UsageError("The data has its own split. Leave out --folds, or remove the split.")
        tests = [scored[given == ("test" if "test" in given else "val")]]
        if "test" in given:
            val = scored[given == "val"]
    else:
        if lonely := cohort.lonely_classes():
            raise WsikitError(
                f"The class '{lonely[0]}' comes from one {cohort.group_unit} only, so it cannot "
                f"be both learnt and tested. Add data, or pass --ignore '{lonely[0]}'."
            )
        if folds is None:
            tests = [scored[hold_out(labels[scored], groups[scored], test_fraction, seed)]]
        else:
            if folds > (limit := len(np.unique(groups[scored]))):
                raise UsageError(
                    f"{folds} folds need as many {cohort.group_unit}s, and there are {limit}. "
                    f"Pass --folds {limit} to hold each out in turn."
                )
            fold_of = assign_folds(labels[scored], groups[scored], folds, seed)
            tests = [scored[fold_of == fold] for fold in range(folds)]
    return [_around(cohort, scored, test, val, val_fraction, seed) for test in tests]


def _around(
    cohort: Cohort, scored: Indices, test: Indices, val: Indices, val_fraction: float, seed: int
) -> Fold:
    labels, groups = cohort.labels, cohort.groups
    too_few = f"There are too few {cohort.group_unit}s to set some aside for"
    if not len(test):
        raise WsikitError(f"{too_few} testing. Add data, or pass --folds.")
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
            f"--ignore '{name}'."
        )
    return Fold(train, val, test)
