import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from wsikit.training.learners.logistic import Regressions

PENALTIES = (0.1, 0.001)


def problem(rows=300, width=40):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=rows)
    hidden = rng.normal(size=(rows, 6)) + rng.normal(size=(3, 6))[labels]
    features = hidden @ rng.normal(size=(6, width)) + 0.3 * rng.normal(size=(rows, width))
    return features * rng.uniform(0.5, 3, width) + 5, labels


def fit(features, labels, masks):
    regressions = Regressions(torch.tensor(features).float(), torch.tensor(labels), 3)
    shares = torch.tensor(masks / masks.sum(1, keepdims=True)).float()
    return regressions.fit(shares, PENALTIES).numpy()


def answers(head, features):
    return softmax(features @ head[:, :-1].T + head[:, -1], axis=1)


def test_every_fit_is_that_of_scikit_learn_on_its_own_rows():
    features, labels = problem()
    masks = np.array([np.arange(300) < 200, np.arange(300) % 3 > 0])
    for mask, heads in zip(masks, fit(features, labels, masks), strict=True):
        variance = features[mask].var(axis=0)
        standard = (features - features[mask].mean(0)) / np.sqrt(variance + variance.mean() / 1000)
        for penalty, head in zip(PENALTIES, heads, strict=True):
            theirs = LogisticRegression(C=1 / penalty / mask.sum(), tol=1e-9, max_iter=5000)
            expected = theirs.fit(standard[mask], labels[mask]).predict_proba(standard)
            assert answers(head, features) == pytest.approx(expected, abs=0.01)


def test_held_out_rows_have_no_bearing_on_a_fit():
    features, labels = problem()
    mask = np.arange(300) < 200
    changed = np.where(mask[:, None], features, 3 * features[::-1] - 4)
    first = fit(features, labels, mask[None])[0, 0]
    second = fit(changed, np.where(mask, labels, 0), mask[None])[0, 0]
    assert answers(first, features) == pytest.approx(answers(second, features), abs=0.01)


def test_a_constant_feature_and_an_absent_class_leave_a_fit_finite():
    features, labels = problem()
    features[:, 0] = 0
    heads = fit(features, labels, (labels < 2)[None])
    assert answers(heads[0, 1], features)[labels < 2, 2].max() < 0.01


def test_a_row_of_several_classes_is_shared_among_them_as_the_fit_itself_would():
    features, labels = problem()
    targets = np.eye(3, dtype=bool)[labels]
    everything = np.ones((1, 300))
    targets[(np.arange(300) >= 60) & (labels < 2)] = True, True, False
    found = answers(fit(features, targets, everything)[0, 0], features)
    shares = found * targets / (found * targets).sum(1, keepdims=True)
    variance = features.var(axis=0)
    standard = (features - features.mean(0)) / np.sqrt(variance + variance.mean() / 1000)
    theirs = LogisticRegression(C=1 / PENALTIES[0] / 300, tol=1e-9, max_iter=5000)
    theirs.fit(standard.repeat(3, axis=0), np.tile([0, 1, 2], 300), shares.ravel())
    assert found == pytest.approx(theirs.predict_proba(standard), abs=0.01)
