from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.samples import Sample
from wsikit.cohorts.splits import assign_folds, hold_out, plan_folds
from wsikit.errors import UsageError, WsikitError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@st.composite
def labelled_groups(draw):
    """Up to 4 classes of 3 patients or more each, in any overlap and size."""
    rows = [
        (label, patient)
        for label in range(draw(st.integers(2, 4)))
        for patient in draw(st.sets(st.integers(0, 11), min_size=3))
        for _ in range(draw(st.sampled_from([1, 2, 30])))
    ]
    return np.array(rows).T


def cohort_of(labels, groups, splits=None):
    samples = [
        Sample(Path(f"{n}.png"), f"{n}.png", str(label), f"P{group}", split=splits and splits[n])
        for n, (label, group) in enumerate(zip(labels, groups, strict=True))
    ]
    return Cohort(samples, [], np.array(groups), np.array(groups), [])


@seeded
@given(labelled_groups(), st.integers(3, 12), st.integers(0, 9))
def test_folds_never_share_a_patient_and_test_every_sample_once(data, folds, seed):
    labels, groups = data
    folds = min(folds, len(set(groups)))
    planned = plan_folds(cohort_of(labels, groups), folds, seed=seed)
    assert sorted(np.concatenate([fold.test for fold in planned])) == list(range(len(labels)))
    for fold in planned:
        assert len(fold.test)
        assert len(fold.train) + len(fold.test) == len(labels)
        assert not set(groups[fold.train]) & set(groups[fold.test])
        assert set(labels[fold.train]) == set(labels)


@seeded
@given(labelled_groups(), st.floats(0.05, 0.9), st.integers(0, 9))
def test_a_held_out_part_shares_no_patient_and_takes_no_class_away(data, fraction, seed):
    labels, groups = data
    held = hold_out(labels, groups, fraction, seed)
    assert held.any()
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels)


@pytest.mark.parametrize("folds", [None, 5])
def test_parts_keep_the_balance_of_classes_and_share_no_patient(folds):
    groups = np.repeat(np.arange(200), np.random.default_rng(0).integers(1, 6, 200))
    labels = (groups % 5 == 0).astype(int)
    for fold in plan_folds(cohort_of(labels, groups), folds, val_fraction=0.25):
        parts = fold.train, fold.val, fold.test
        assert sum(len(set(groups[part])) for part in parts) == 200
        for part, share in zip(parts, (0.6, 0.2, 0.2), strict=True):
            assert len(part) / len(labels) == pytest.approx(share, abs=0.02)
            assert labels[part].mean() == pytest.approx(labels.mean(), abs=0.02)


def test_the_seed_and_nothing_else_decides_the_folds():
    labels = np.arange(60) % 2
    groups = np.arange(60)
    first, again, other = (assign_folds(labels, groups, 5, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_as_many_folds_as_patients_holds_each_out_in_turn():
    cohort = cohort_of([0, 1, 0, 1, 0], [0, 0, 1, 2, 2])
    assert [fold.test.tolist() for fold in plan_folds(cohort, 3)] == [[0, 1], [2], [3, 4]]
    with pytest.raises(UsageError, match="Pass folds=3"):
        plan_folds(cohort, 4)


def test_a_class_with_fewer_patients_than_folds_runs_unless_it_has_one():
    assert len(plan_folds(cohort_of([0] * 8 + [1, 1], range(10)), 5)) == 5
    with pytest.raises(WsikitError, match="'1' comes from one patient only"):
        plan_folds(cohort_of([0] * 8 + [1, 1], [*range(9), 8]), 5)


def test_a_given_split_is_used_as_it_is():
    cohort = cohort_of([0, 1, 0, 1, 0], range(5), ["train", "train", "val", "test", "test"])
    (fold,) = plan_folds(cohort, val_fraction=0.5)
    assert [part.tolist() for part in (fold.train, fold.val, fold.test)] == [[0, 1], [2], [3, 4]]
    with pytest.raises(UsageError, match="its own split"):
        plan_folds(cohort, 2)


def test_with_no_test_part_the_given_validation_part_is_scored_and_never_tuned_on():
    cohort = cohort_of([0, 1] * 3, range(6), ["train"] * 4 + ["val"] * 2)
    (fold,) = plan_folds(cohort, val_fraction=0.5)
    assert fold.test.tolist() == [4, 5]
    assert sorted([*fold.train, *fold.val]) == [0, 1, 2, 3]


def test_a_given_split_that_trains_on_one_class_is_refused():
    with pytest.raises(WsikitError, match="'1' is not in the training part"):
        plan_folds(cohort_of([0, 0, 1], range(3), ["train", "train", "test"]))


def test_training_only_samples_are_never_scored_and_sit_out_their_patients_fold():
    cohort = cohort_of([0, 1, 0, 1, 0, 1], [0, 0, 1, 1, 0, 2])
    first, second = plan_folds(cohort, 2, train_only=np.arange(6) > 3)
    assert (first.test.tolist(), first.train.tolist()) == ([0, 1], [2, 3, 5])
    assert (second.test.tolist(), second.train.tolist()) == ([2, 3], [0, 1, 4, 5])
