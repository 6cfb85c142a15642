"""The linear head that a few examples give: a new one, or a change to another model's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wsikit.models.head import Head

_PENALTY = 0.1
_CHANGE_PENALTIES = 1.0, 0.2, 0.04, 0.008
_OBEYED = 0.9
_CORRECTIONS_SHARE = 0.5
# Corrections that are this like a whole class mean that all of it is wrong.
_ALIKE = 0.9


class Examples(NamedTuple):
    features: np.ndarray
    """float32 (rows, width)."""
    targets: np.ndarray
    """float32 (rows, classes): the user's class as a 1, or else a model's probabilities."""

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(*(np.concatenate(each) for each in zip(*parts, strict=True)))

    def select(self, rows: np.ndarray) -> "Examples":
        return Examples(self.features[rows], self.targets[rows])


def fit_head(examples: Examples) -> Head | None:
    """Each class counts the same, however much of it was painted. It takes two classes."""
    known = np.any(examples.targets, axis=0)
    if known.sum() < 2:
        return None
    weights = np.zeros((len(known), examples.features.shape[1] + 1), np.float32)
    shown = Examples(examples.features, examples.targets[:, known])
    weights[known] = _fit(shown, _even_shares(shown), [_PENALTY])[0]
    return Head(weights, _unmarked(known))


def correct_head(
    start: Head | None, corrections: Examples, anchors: Examples, before: np.ndarray
) -> Head | None:
    """The least change to `start` that follows the corrections and keeps the anchors' answers.

    The anchors are other tiles with the model's own probabilities, and stand in for its training
    data. `before` is the class that it gave each corrected tile. With no `start`, the model had
    other features, and the head is learnt from its answers.
    """
    if start is not None and not len(corrections.targets):
        return start
    anchors = anchors.select(~_share_a_mistake(anchors, corrections, before))
    both = Examples.joined([corrections, anchors])
    known = np.isin(np.arange(both.targets.shape[1]), both.targets.argmax(1))
    known |= start.known if start else False
    if known.sum() < 2:
        return None
    parts = (corrections, _CORRECTIONS_SHARE), (anchors, 1 - _CORRECTIONS_SHARE)
    shares = np.concatenate([_even_shares(part) * share for part, share in parts])
    targets = both.targets[:, known] / both.targets[:, known].sum(1, keepdims=True)
    weights = np.zeros((len(known), both.features.shape[1] + 1), np.float32)
    offsets = start.logits(both.features)[:, known] if start else None
    heads, wanted = [], corrections.targets.argmax(1)
    for change in _fit(Examples(both.features, targets), shares, _CHANGE_PENALTIES, offsets):
        weights[known] = change
        heads.append(Head(weights + (start.weights if start else 0), _unmarked(known)))
    obeyed = np.array(
        [np.sum(it.probabilities(corrections.features).argmax(1) == wanted) for it in heads]
    )
    return heads[np.argmax(obeyed >= _OBEYED * obeyed.max())]


def standardised(features: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Rows of length 1, in which each of `like`'s columns has the same say."""
    variance = like.var(0)
    rows = (features - like.mean(0)) / np.sqrt(variance + 1e-3 * variance.mean() + 1e-12)
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows) + 1e-12)[:, None]


def _share_a_mistake(anchors: Examples, corrections: Examples, before: np.ndarray) -> np.ndarray:
    """Marks the anchors that would teach again what the user has just corrected.

    They have the same wrong class, and are more like the tiles that were taken from that class
    than like the rest of it.
    """
    said, wanted = anchors.targets.argmax(1), corrections.targets.argmax(1)
    suspect = np.zeros(len(said), bool)
    if not len(said):
        return suspect
    rows, marked = (standardised(it.features, anchors.features) for it in (anchors, corrections))
    for old, new in {pair for pair in zip(before, wanted, strict=True) if pair[0] != pair[1]}:
        if (members := said == old).any():
            wrong = marked[(before == old) & (wanted == new)].mean(0)
            confirmed = marked[wanted == old]
            right = (confirmed if len(confirmed) else rows[members]).mean(0)
            likeness = rows @ (_unit(wrong) - _unit(right))
            suspect |= members & ((likeness > 0) | (_unit(wrong) @ _unit(right) > _ALIKE))
    return suspect


def _unmarked(marks: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(~marks).tolist())


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-12)


def _even_shares(examples: Examples) -> np.ndarray:
    labels = examples.targets.argmax(1)
    shares = 1 / np.bincount(labels)[labels]
    return shares / max(shares.sum(), 1)


def _fit(
    examples: Examples,
    shares: np.ndarray,
    penalties: Sequence[float],
    offsets: np.ndarray | None = None,
) -> np.ndarray:
    import torch

    from wsikit.training.learners.logistic import Regressions

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float32)

    features, targets = map(tensor, examples)
    start = None if offsets is None else tensor(offsets)
    regressions = Regressions(features, targets, targets.shape[1], start)
    return regressions.fit(tensor(shares / shares.sum())[None], penalties, rough=True)[0].numpy()
