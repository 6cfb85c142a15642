"""A model's answers on labelled samples, beside the truth."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import count
from wsikit.cohorts.readers.columns import REGION
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.files.spreadsheet import unescape, write_csv
from wsikit.results.patients import Pooling
from wsikit.slides.geometry import Box
from wsikit.slides.remote.paths import as_path

if TYPE_CHECKING:
    import pandas as pd


def members_by_key(keys: np.ndarray) -> list[np.ndarray]:
    """The indices of each distinct key, in the keys' sorted order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.unique(keys[order], return_index=True)[1][1:])


def noun_of(cohort: Cohort) -> str:
    if cohort.merged is not None:
        return "patient"
    tiles = all(sample.region for sample in cohort.samples)
    return "slide" if cohort.has_sections else "tile" if tiles else "image"


def read_scored(
    path: Path,
) -> tuple[list[dict[str, str]], list[Sample], np.ndarray, np.ndarray | None]:
    """The rows of a predictions.csv, with their samples, units and folds."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = [{key: unescape(it) for key, it in row.items()} for row in csv.DictReader(file)]
    samples = []
    for row in rows:
        ids = (row.get(role) or None for role in ("label", "patient", "slide", "site"))
        box = Box(*(float(row[edge]) for edge in REGION)) if row.get(REGION[0]) else None
        sample = Sample(as_path(row["path"]), row["path"], *ids)  # type: ignore[arg-type]
        samples.append(replace(sample, region=box, source=row.get("source", "")))
    cases = [each.patient or each.slide or each.name for each in samples]
    folds = np.array([int(row["fold"]) - 1 for row in rows]) if "fold" in rows[0] else None
    return rows, samples, np.unique(cases, return_inverse=True)[1], folds


class Scored(ABC):
    """What the answers of every task share, and all that intervals and reports need of them."""

    samples: Sequence[Sample]
    classes: tuple[str, ...]
    units: np.ndarray
    unit: str
    noun: str
    folds: np.ndarray | None
    uncertain: np.ndarray | None = None

    @property
    def task(self) -> str:
        return "classification"

    @abstractmethod
    def _answers(self) -> dict[str, Sequence[object]]:
        """The columns that hold the truth and the model's answer."""

    def __len__(self) -> int:
        return len(self.samples)

    def select(self, indices: np.ndarray) -> Self:
        arrays: dict[str, Any] = {
            name: value[indices]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, samples=[self.samples[i] for i in indices], **arrays)  # type: ignore[type-var]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each sample, with the columns of predictions.csv.

        Examples
        --------
        >>> predictions = wsikit.evaluate("tiles.csv", "tiny-model", "report").predictions
        >>> list(predictions.to_frame().columns)
        ['path', 'label', 'predicted', 'prob_glass', ..., 'patient']
        """
        import pandas as pd

        return pd.DataFrame(self._columns())

    def write_csv(self, path: Path) -> None:
        columns = self._columns()
        write_csv(path, list(columns), zip(*columns.values(), strict=True))

    @property
    def _has_ids(self) -> bool:
        """A patient's bag has, and its path is that of its first slide."""
        return any(sample.patient for sample in self.samples)

    def _columns(self) -> dict[str, Sequence[object]]:
        first = "patient" if self.noun == "patient" and not self._has_ids else "path"
        columns = {first: [each.name for each in self.samples], **self._answers()}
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
        return columns


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Scored):
    """A model's answers beside the truth. `to_frame` gives them as a table.

    The arrays have a row per sample. `labels` and `predicted` index `classes`.
    """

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
        **others: Any,
    ) -> "Predictions":
        """`classes` name the columns, and default to the cohort's. `predicted` to the top one."""
        names = tuple(cohort.classes if classes is None else classes)
        return cls(
            samples=cohort.samples,
            classes=names,
            labels=np.array([names.index(name) for name in cohort.classes])[cohort.labels],
            probabilities=np.asarray(probabilities, np.float64),
            predicted=np.argmax(probabilities, axis=1) if predicted is None else predicted,
            units=cohort.units,
            unit=cohort.unit,
            noun=noun_of(cohort),
            **others,
        )

    @classmethod
    def read_csv(cls, path: Path, classes: Sequence[str], unit: str, noun: str) -> "Predictions":
        """What `write_csv` wrote. The file does not say which images are copies of each other."""
        rows, samples, units, folds = read_scored(path)
        flags = [row["uncertain"] == "1" for row in rows if "uncertain" in row]
        return cls(
            samples,
            tuple(classes),
            labels=np.array([classes.index(row["label"]) for row in rows]),
            probabilities=np.array([[row[f"prob_{it}"] for it in classes] for row in rows], float),
            predicted=np.array([classes.index(row["predicted"]) for row in rows]),
            units=units,
            unit=unit,
            noun=noun,
            folds=folds,
            uncertain=np.array(flags) if flags else None,
        )

    def __repr__(self) -> str:
        return f"<Predictions of {', '.join(self.classes)} for {count(len(self), self.noun)}>"

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class."""
        return self.probabilities[np.arange(len(self)), self.predicted]

    def _answers(self) -> dict[str, Sequence[object]]:
        columns: dict[str, Sequence[object]] = {
            "label": [self.classes[index] for index in self.labels],
            "predicted": [self.classes[index] for index in self.predicted],
        }
        for name, values in zip(self.classes, self.probabilities.T, strict=True):
            columns[f"prob_{name}"] = [float(f"{value:.7g}") for value in values]
        return columns
