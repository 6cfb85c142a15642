"""A model's answers on labelled samples, beside the truth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.readers.columns import REGION
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.results.patients import Pooling
from wsikit.spreadsheet import write_csv


def members_by_key(keys: np.ndarray) -> list[np.ndarray]:
    """The indices of each distinct key, in the keys' sorted order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.unique(keys[order], return_index=True)[1][1:])


@dataclass(frozen=True, eq=False)
class Predictions:
    """The arrays have a row per sample. `labels` and `predicted` index `classes`."""

    samples: Sequence[Sample]
    classes: tuple[str, ...]
    labels: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray
    units: np.ndarray
    """The independent cases, which intervals resample."""
    unit: str = "patient"
    noun: str = "image"
    """What a sample is: an `image`, a `tile`, a `slide` or a `patient`."""
    folds: np.ndarray | None = None
    """Counted from 0 here, and from 1 in every file."""
    uncertain: np.ndarray | None = None
    """Where the model abstains. Such a sample is still scored by its `predicted`."""
    pooling: Pooling | None = None
    """How `classify` would pool a patient's slides, in terms of `classes`."""
    areas: np.ndarray | None = None
    """Of each tissue class, if the samples are whole slides."""

    def __post_init__(self) -> None:
        if self.probabilities.shape != (len(self.samples), len(self.classes)):
            raise ValueError(f"probabilities of shape {self.probabilities.shape} fit no samples")
        if not np.isfinite(self.probabilities).all():
            raise WsikitError("The model returned NaN or infinity, so nothing can be scored.")

    @classmethod
    def of(
        cls,
        cohort: Cohort,
        probabilities: np.ndarray,
        *,
        classes: Sequence[str] | None = None,
        predicted: np.ndarray | None = None,
        folds: np.ndarray | None = None,
        uncertain: np.ndarray | None = None,
        pooling: Pooling | None = None,
        areas: np.ndarray | None = None,
    ) -> "Predictions":
        """`classes` name the columns, and default to the cohort's. `predicted` to the top one."""
        names = tuple(cohort.classes if classes is None else classes)
        tiles = all(sample.region for sample in cohort.samples)
        return cls(
            samples=cohort.samples,
            classes=names,
            labels=np.array([names.index(name) for name in cohort.classes])[cohort.labels],
            probabilities=np.asarray(probabilities, np.float64),
            predicted=np.argmax(probabilities, axis=1) if predicted is None else predicted,
            units=cohort.units,
            unit=cohort.unit,
            noun="slide" if cohort.has_sections else "tile" if tiles else "image",
            folds=folds,
            uncertain=uncertain,
            pooling=pooling,
            areas=areas,
        )

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class."""
        return self.probabilities[np.arange(len(self)), self.predicted]

    def select(self, indices: np.ndarray) -> "Predictions":
        arrays: dict[str, Any] = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, samples=[self.samples[i] for i in indices], **arrays)

    def write_csv(self, path: Path) -> None:
        columns: dict[str, Sequence[object]] = {
            "patient" if self.noun == "patient" else "path": [each.name for each in self.samples],
            "label": [self.classes[index] for index in self.labels],
            "predicted": [self.classes[index] for index in self.predicted],
        }
        for name, values in zip(self.classes, self.probabilities.T, strict=True):
            columns[f"prob_{name}"] = [float(f"{value:.7g}") for value in values]
        if self.folds is not None:
            columns["fold"] = (self.folds + 1).tolist()
        if self.uncertain is not None:
            columns["uncertain"] = self.uncertain.astype(int).tolist()
        for role in ("patient", "slide", "site"):
            if any(getattr(sample, role) for sample in self.samples):
                columns[role] = [getattr(sample, role) for sample in self.samples]
        if len({sample.source for sample in self.samples}) > 1:
            columns["source"] = [sample.source for sample in self.samples]
        if any(sample.region for sample in self.samples):
            for index, edge in enumerate(REGION):
                columns[edge] = [each.region and each.region[index] for each in self.samples]
        write_csv(path, list(columns), zip(*columns.values(), strict=True))
