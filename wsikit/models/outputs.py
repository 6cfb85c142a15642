"""The names of what a network gives for each window."""

from collections.abc import Sequence

import numpy as np

ANSWER = "answer"
"""A network's main output: probabilities, a value, a slide-level head's rows, or features."""
CELL_LOGITS = "cell_logits"
"""What a dense model gives in its place: (windows, side, side, contexts, classes).

A cell's logits are the sum over the contexts, once each has been blurred over the slide.
"""
NUCLEUS_MAPS = "nucleus_maps"
"""What a model of nuclei gives in its place: (windows, rows, cols, channels), for 2 × 2 pixels."""
UNFAMILIARITY = "unfamiliarity"
"""The tissue check's probability that the tissue is not of the model's organ."""

Outputs = dict[str, np.ndarray]
"""Arrays by name. The first axis of each runs over the same windows, or the same tiles."""


def join_outputs(parts: Sequence[Outputs]) -> Outputs:
    """Return the outputs of several batches, end to end."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
