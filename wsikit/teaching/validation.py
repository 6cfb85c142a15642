"""A taught model's score on held-out patients, and whether that is enough to call it validated."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from wsikit.files.documents import Record
from wsikit.models.history import LEAST_PATIENTS, LEAST_RECALL


class ClassScore(Record):
    """How one class's examples were classed."""

    recall: float
    """The share that were found, as a mean over the patients, so that each counts the same."""
    units: int
    """How many patients or slides it was tested on."""


class Score(Record):
    """How the marked tiles were classed by heads that had not seen their patient or slide."""

    accuracy: float
    balanced_accuracy: float
    """The mean over the classes, so that a large outline does not decide it."""
    samples: int
    units: int
    unit: str
    untested: tuple[str, ...] = ()
    """The classes that no patient could be tested on, as no other had examples of them."""
    interval: tuple[float, float] | None = None
    """The balanced accuracy's 95% interval, which counts patients or slides and not tiles."""
    by_class: dict[str, ClassScore] = Field(default_factory=dict)


def class_scores(
    classes: Sequence[str], hits: np.ndarray, totals: np.ndarray
) -> dict[str, ClassScore]:
    """Return the score of each class that was tested, from counts of (patients, classes)."""
    scores = {}
    for index, name in enumerate(classes):
        tested = totals[:, index] > 0
        if tested.any():
            recalls = hits[tested, index] / totals[tested, index]
            scores[name] = ClassScore(recall=recalls.mean(), units=len(recalls))
    return scores


def shortfalls(score: Score | None, classes: Sequence[str]) -> list[str]:
    """Return a sentence for each reason why a model of these classes is not validated."""
    if score is None:
        return [
            "Its accuracy on other patients is unknown. To test it, mark every class on the "
            f"slides of {LEAST_PATIENTS} or more patients."
        ]
    scarce = []
    poor = []
    for name in classes:
        of_class = score.by_class.get(name)
        if of_class is None or of_class.units < LEAST_PATIENTS:
            scarce.append(name)
        if of_class is not None and of_class.recall < LEAST_RECALL:
            poor.append(f"{int(100 * of_class.recall)}% of {name}")

    reasons = []
    if score.unit != "patient":
        reasons.append("Its slides may be of one patient, so name each slide's patient.")
    if poor:
        reasons.append(f"It found only {', '.join(poor)}, and each class needs {LEAST_RECALL:.0%}.")
    if scarce:
        reasons.append(f"Fewer than {LEAST_PATIENTS} patients tested {', '.join(scarce)}.")
    return reasons
