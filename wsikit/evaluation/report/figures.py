"""Everything that metrics.json holds, with its keys. `None` means undefined."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from wsikit.evaluation.calibration import accuracy_by_coverage
from wsikit.evaluation.metrics import (
    Answers,
    Estimate,
    Scores,
    confusion_matrix,
    resamplable,
    score,
)
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.predictions import Predictions, members_by_key
from wsikit.evaluation.report.outcomes import outcome_figures

_COVERAGES = (1.0, 0.9, 0.8, 0.7, 0.5)

Json = dict[str, Any]


class Figures(BaseModel, Mapping[str, Any]):
    """The figures of some predictions. As a mapping, it holds plain data with the file's keys."""

    model_config = ConfigDict(frozen=True, extra="allow")

    accuracy: float | None = None
    balanced_accuracy: float | None = None
    auroc: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    ppv: float | None = None
    npv: float | None = None
    f1: float | None = None
    average_precision: float | None = None
    macro_f1: float | None = None
    kappa: float | None = None
    mcc: float | None = None
    brier: float | None = None
    log_loss: float | None = None
    calibration_error: float | None = None
    spearman: float | None = None
    pearson: float | None = None
    r2: float | None = None
    mae: float | None = None
    rmse: float | None = None
    c_index: float | None = None
    intervals: dict[str, list[float] | None]
    samples: int
    units: int | None = None
    per_class: dict[str, "Figures"] = {}

    def __getitem__(self, key: str) -> Any:
        return self.model_dump(include={key}, exclude_unset=True)[key]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.model_dump(exclude_unset=True))

    def __len__(self) -> int:
        return len(self.model_fields_set)

    __eq__ = Mapping.__eq__


class Metrics(Figures):
    """What metrics.json holds, by attribute or by key. docs/evaluation.md describes each.

    Examples
    --------
    >>> metrics = wsikit.evaluate("tiles.csv", "tiny-model", "report").metrics
    >>> metrics.samples, metrics.per_class["tumor"].samples
    (48, 24)
    >>> metrics["auroc"] == metrics.auroc == dict(metrics)["auroc"]
    True
    """

    task: str = "classification"
    sample: str
    unit: str
    classes: list[str]
    positive_class: str | None = None
    held_out: bool | None = None
    caveat: str | None = None
    abstention: dict[str, float | None] | None = None
    folds: list[Figures] = []
    subgroups: dict[str, dict[str, Figures]] = {}
    by_patient: "Metrics | None" = None
    by_site: "Metrics | None" = None
    baselines: dict[str, dict[str, float | None]] = {}
    about: dict[str, str] = {}
    findings: list[Json] = []


def assess(
    predictions: Answers,
    positive: str | None = None,
    subgroups: Mapping[str, Sequence[str]] | None = None,
) -> Json:
    """`subgroups` gives, under each heading, every sample's value."""
    predictions = resamplable(predictions)[0]
    metrics = {
        **_summary(predictions, positive),
        "task": predictions.task,
        "sample": predictions.noun,
        "unit": predictions.unit,
        "classes": list(predictions.classes),
        "positive_class": positive,
    }
    if isinstance(predictions, Values):
        metrics |= outcome_figures(predictions)
    else:
        metrics |= _class_figures(predictions, positive)
    if predictions.folds is not None:
        folds = list(_parts(predictions, positive, predictions.folds).values())
        metrics["folds"] = folds
        metrics["across_folds"] = _spread(folds) | {
            "per_class": {
                name: _spread([fold["per_class"][name] for fold in folds])
                for name in predictions.classes
            }
        }
    if subgroups:
        metrics["subgroups"] = {
            heading: _parts(predictions, positive, np.array([each or "(blank)" for each in values]))
            for heading, values in subgroups.items()
        }
    return metrics


def _class_figures(predictions: Predictions, positive: str | None) -> Json:
    supports = np.bincount(predictions.labels, minlength=len(predictions.classes))
    guess = replace(
        predictions,
        probabilities=np.tile(supports / supports.sum(), (len(predictions), 1)),
        predicted=np.full(len(predictions), supports.argmax()),
    )
    metrics: Json = {
        "confusion_matrix": confusion_matrix(predictions).tolist(),
        "baseline": {
            "class": predictions.classes[supports.argmax()],
            **score(guess, positive, 0).values,
        },
        "coverage": _coverage(predictions),
    }
    if predictions.uncertain is not None:
        answered = predictions.correct[~predictions.uncertain]
        metrics["abstention"] = {
            "coverage": len(answered) / len(predictions),
            "accuracy": float(answered.mean()) if len(answered) else None,
        }
    return metrics


def _summary(predictions: Answers, positive: str | None) -> Json:
    scores = score(predictions, positive)
    labels = predictions.labels if isinstance(predictions, Predictions) else np.zeros(0, int)
    supports = np.bincount(labels, minlength=len(predictions.classes)).tolist()
    return {
        **_with_intervals(scores.overall),
        "samples": len(predictions),
        "units": len(np.unique(predictions.units)),
        "per_class": {
            name: {"samples": support, **_with_intervals(figures)}
            for (name, figures), support in zip(scores.per_class.items(), supports, strict=True)
        },
    }


def _parts(predictions: Answers, positive: str | None, keys: np.ndarray) -> dict[str, Json]:
    parts = {}
    for members in members_by_key(keys):
        parts[str(keys[members[0]])] = _summary(predictions.select(members), positive)
    return parts


def _with_intervals(figures: dict[str, Estimate]) -> Json:
    intervals = {name: each.interval for name, each in figures.items()}
    return {**Scores(figures, {}).values, "intervals": intervals}


def _spread(folds: list[Json]) -> Json:
    """Mean and sample deviation, over the folds in which a figure is defined."""
    spread = {}
    for name in folds[0]["intervals"]:
        values = [fold[name] for fold in folds if fold[name] is not None]
        spread[name] = {
            "mean": float(np.mean(values)) if values else None,
            "deviation": float(np.std(values, ddof=1)) if len(values) > 1 else None,
            "folds": len(values),
        }
    return spread


def _coverage(predictions: Predictions) -> list[Json]:
    bars, coverage, accuracy = accuracy_by_coverage(predictions.confidence, predictions.correct)
    return [
        {
            "coverage": float(coverage[i]),
            "accuracy": float(accuracy[i]),
            "confidence": float(bars[i]),
        }
        for i in np.unique(np.searchsorted(coverage, _COVERAGES))[::-1]
    ]
