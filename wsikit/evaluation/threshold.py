"""Fit the threshold of a slide rule on validation slides, and keep it in a copy of the model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import count
from wsikit.cohorts.splits import assign_folds
from wsikit.errors import UsageError
from wsikit.evaluation.calibration import choose_threshold
from wsikit.evaluation.leakage import fingerprint_training_data
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.protocol import Protocol
from wsikit.evaluation.report.figures import Metrics
from wsikit.evaluation.verdicts import verdicts
from wsikit.interface.messages import Option
from wsikit.models.folder import (
    MODEL_FOLDER,
    TRAINED_PATIENTS,
    WEIGHTS_FILE,
    copy_model,
    model_folder,
)
from wsikit.models.history import ModelFigures
from wsikit.models.model import Model
from wsikit.results.rules import Rule
from wsikit.results.table import TileTable

_FOLDS = 5


def require_fittable(protocol: Protocol, models: Sequence[Model], folder: Path) -> None:
    if len(models) > 1:
        raise UsageError("A threshold is kept in one model's card, so an ensemble cannot have one.")
    taken = any((folder / name).exists() for name in (MODEL_FOLDER, WEIGHTS_FILE, TRAINED_PATIENTS))
    if folder.is_file() or model_folder(folder) or taken:
        raise UsageError(
            f"{Option('fit_threshold', folder)} is a file or a model. Name a new folder."
        )
    _validation_slides(protocol)


def fit(protocol: Protocol, tables: Sequence[TileTable]) -> tuple[Protocol, Predictions, str]:
    """The protocol with its fitted rule, the predictions, and the method in words.

    No slide is scored with a threshold that its own patient helped to fit.
    """
    cohort, positive, fitting = protocol.cohort, protocol.is_target, _validation_slides(protocol)
    measures = np.array([verdict.measure for verdict in verdicts(tables, protocol.rule)])
    rule = replace(protocol.rule, threshold=_rounded(measures[fitting], positive[fitting]))
    scored = np.flatnonzero(fitting if fitting.all() else ~fitting)
    protocol = replace(protocol, rule=rule, cohort=cohort.select(scored))
    predictions = protocol.predictions(verdicts([tables[at] for at in scored.tolist()], rule))
    method = (
        "The highest sensitivity plus specificity on "
        f"{count(fitting.sum(), f'validation {predictions.noun}')}."
    )
    if not fitting.all():
        return protocol, predictions, f"{method} None of them is in the figures."

    folds = assign_folds(positive, cohort.units, min(_FOLDS, len(set(cohort.units))))
    over = np.empty(len(cohort), bool)
    for inside in (folds == fold for fold in np.unique(folds)):
        over[inside] = measures[inside] > _rounded(measures[~inside], positive[~inside])
    target = predictions.classes.index(protocol.matching.find(str(rule.target)))
    predictions = replace(predictions, predicted=np.where(over, target, 1 - target), folds=folds)
    return protocol, predictions, f"{method} For the figures, each fold's was fitted on the others."


def save_with_rule(
    model: Model, folder: Path, asked: Protocol, rule: Rule, metrics: Metrics, mpp: float | None
) -> None:
    """`asked` is what `fit` was given. Its validation slides count as trained on from now on."""
    names = "sensitivity", "specificity", "auroc", "samples", "held_out"
    record = {name: metrics[name] for name in names}
    record["method"] = metrics["about"]["Threshold"]
    figures = model.card.figures.merged(ModelFigures(slide_threshold=record))
    card = model.card.model_copy(update={"rule": str(rule), "figures": figures})
    fitted_on = asked.cohort.select(np.flatnonzero(_validation_slides(asked)))
    trained_on = fingerprint_training_data(card, fitted_on, [model], mpp)
    copy_model(model, folder / MODEL_FOLDER, card=card, trained_on=trained_on)


def is_validation(cohort: Cohort) -> np.ndarray:
    """Marks the slides to fit on: those of the `val` split, or all if there is no split."""
    return np.array([each.split in (None, "val") for each in cohort.samples])


def _validation_slides(protocol: Protocol) -> np.ndarray:
    cohort, positive = protocol.cohort, protocol.is_target
    fitting = is_validation(cohort)
    needed = 2 if fitting.all() else 1
    if min(len(set(cohort.units[fitting & (positive == side)])) for side in (0, 1)) < needed:
        raise UsageError(
            f"A threshold needs validation data from {count(needed, cohort.unit)} or more with "
            f"{protocol.rule.target}, and as many without. In a split, only 'val' rows count."
        )
    return fitting


def _rounded(measures: np.ndarray, positive: np.ndarray) -> float:
    """The threshold with three digits, or as many more as it takes to part the same slides."""
    exact = choose_threshold(measures, positive)
    candidates = (float(f"{exact:.{digits}g}") for digits in range(3, 18))
    return next(each for each in candidates if np.array_equal(measures > each, measures > exact))
