"""From a slide-level head's outputs for each tile to one answer. It needs no torch."""

import numpy as np
from scipy.special import logsumexp, softmax

from wsikit.models.card import ModelCard

# A tile with one standard deviation more evidence than another gets e² times its weight.
_SHARPNESS = 2


def summarise_bag(outputs: np.ndarray, card: ModelCard) -> np.ndarray:
    """A few rows that pool as all these tiles' do, also together with other slides' rows."""
    assert card.slide_head is not None
    outputs = outputs.astype(np.float64)
    if top := card.slide_head.top:
        return np.sort(outputs, axis=0)[-top:]
    return np.array([[logsumexp(outputs[:, 0]), *(softmax(outputs[:, 0]) @ outputs[:, 1:])]])


def bag_answer(outputs: np.ndarray, card: ModelCard) -> np.ndarray:
    """The calibrated probabilities (classes,), or else the one value."""
    pooled = summarise_bag(outputs, card)[:, 1:].mean(axis=0)
    if card.outcome:
        return card.outcome.value(pooled[:1] - pooled[1:].sum())  # Top-k has a high and a low.
    return softmax(pooled / card.calibration.temperature)


def tile_weights(outputs: np.ndarray, card: ModelCard) -> np.ndarray:
    """float32 (tiles,), summing to 1: the attention, or else what each tile says for the answer."""
    assert card.slide_head is not None
    outputs = outputs.astype(np.float64)
    if card.slide_head.pooling == "attention":
        return softmax(outputs[:, 0]).astype(np.float32)
    columns = outputs[:, 1:] - outputs[:, 1:].mean(axis=0)
    if card.slide_head.pooling == "top-k":
        evidence = columns.max(axis=1)
    elif card.outcome:
        evidence = columns[:, 0]
    else:
        named = card.positive_class
        shown = card.classes.index(named) if named else bag_answer(outputs, card).argmax()
        evidence = columns[:, shown] - columns.mean(axis=1)
    return softmax(_SHARPNESS * evidence / (evidence.std() or 1)).astype(np.float32)


def patient_summary(outputs: np.ndarray, card: ModelCard) -> list[list[float]] | None:
    """What a slide's result keeps, if the model pools a patient's slides as one bag."""
    is_pooled = card.slide_head and card.slide_head.by_patient
    return summarise_bag(outputs, card).tolist() if is_pooled else None
