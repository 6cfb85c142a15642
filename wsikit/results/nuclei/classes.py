"""Give every nucleus one of a user's classes, from the few that the user has clicked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsikit.results.maps.tissue_map import Mark
from wsikit.results.nuclei.density import neighbour_counts, neighbourhood_means
from wsikit.results.nuclei.table import (
    AREA,
    GRADE_OF_LABEL,
    HAEMATOXYLIN,
    LENGTH,
    SECOND_STAIN,
    UNCLASSED,
    WIDTH,
    Nuclei,
)

FEWEST_EXAMPLES = 3
"""How many examples each of two classes needs before the other nuclei get a class."""
MOST_CLASSES = 8

_NEIGHBOURHOOD_UM = 16
_SMALLEST_MEASURE = 0.1
_SAMPLED_ROWS = 100_000


def with_taught_classes(nuclei: Nuclei, marks: Sequence[Mark]) -> Nuclei:
    """Return the nuclei with the classes that marks teach. An example keeps its own class."""
    label_of_row: dict[int, str] = {}
    for mark in marks:
        if mark.label is not None and mark.label not in GRADE_OF_LABEL:
            marked = nuclei.marked_rows(mark)
            counted = marked[nuclei.select(marked).is_counted]
            label_of_row |= dict.fromkeys(counted.tolist(), mark.label)
    if not label_of_row:
        return nuclei
    names = tuple(dict.fromkeys(label_of_row.values()))
    rows = np.array(list(label_of_row))
    labels = np.array([names.index(label) for label in label_of_row.values()], np.int8)

    is_measured = np.isfinite(nuclei.measures[rows, AREA])
    examples_of_class = np.bincount(labels[is_measured], minlength=len(names))
    if np.count_nonzero(examples_of_class >= FEWEST_EXAMPLES) >= 2:
        classes = _predicted(nuclei, rows[is_measured], labels[is_measured])
    else:
        classes = np.full(len(nuclei), UNCLASSED, np.int8)
    classes[rows] = labels
    is_example = np.zeros(len(nuclei), bool)
    is_example[rows] = True
    return replace(nuclei, class_names=names, classes=classes, is_example=is_example)


def _predicted(nuclei: Nuclei, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each nucleus's class by logistic regression. One that was added by hand has none."""
    from sklearn.linear_model import LogisticRegression

    features = _features(nuclei)
    is_unmeasured = np.isnan(features[:, 0])
    features[is_unmeasured] = 0
    sample = features[:: len(features) // _SAMPLED_ROWS + 1]
    mean = sample.mean(axis=0)
    spread = sample.std(axis=0) + np.finfo(np.float32).eps
    features -= mean
    features /= spread
    # How often a class was clicked says nothing of how common it is.
    classifier = LogisticRegression(class_weight="balanced").fit(features[rows], labels)
    classes = classifier.predict(features).astype(np.int8)
    classes[is_unmeasured] = UNCLASSED
    return classes


def _features(nuclei: Nuclei) -> np.ndarray:
    """Return float32 (N, features): each nucleus's size, shape and stain, and its neighbours'.

    In DAB the stains are left out. A class that was learnt from them would have the positive
    share of its examples, and not that of the slide.
    """
    measures = nuclei.measures
    log_area = np.log(measures[:, AREA].clip(_SMALLEST_MEASURE))
    log_length = np.log(measures[:, LENGTH].clip(_SMALLEST_MEASURE))
    log_width = np.log(measures[:, WIDTH].clip(_SMALLEST_MEASURE))
    traits = [log_area, log_length - log_width]
    if not nuclei.is_dab:
        traits += [measures[:, HAEMATOXYLIN], measures[:, SECOND_STAIN]]
    local_means = [neighbourhood_means(nuclei, trait, _NEIGHBOURHOOD_UM) for trait in traits]
    crowding = np.log1p(neighbour_counts(nuclei, _NEIGHBOURHOOD_UM))
    return np.column_stack([*traits, *local_means, crowding])
