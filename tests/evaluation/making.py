"""Predictions made by hand."""

from pathlib import Path

import numpy as np
from scipy.special import softmax

from wsikit.cohorts.samples import Sample
from wsikit.evaluation.predictions import Predictions


def predictions_of(labels, probabilities, units=None, **fields):
    """A flat `probabilities` is that of the second of two classes."""
    probabilities = np.asarray(probabilities, float)
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    units = np.arange(len(labels)) if units is None else np.asarray(units)
    defaults = {
        "samples": [
            Sample(Path(f"{n}.png"), f"{n}.png", patient=f"P{u}") for n, u in enumerate(units)
        ],
        "classes": tuple("abcdefgh"[: probabilities.shape[1]]),
        "predicted": probabilities.argmax(axis=1),
    }
    return Predictions(
        labels=np.asarray(labels), probabilities=probabilities, units=units, **defaults | fields
    )


def calibrated(size, classes=3, seed=0):
    """Labels, and the probabilities that they were drawn with."""
    random = np.random.default_rng(seed)
    logits = 2 * random.standard_normal((size, classes))
    return (logits + random.gumbel(size=logits.shape)).argmax(axis=1), softmax(logits, axis=1)
