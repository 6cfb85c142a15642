"""One label for each patient, from the labels of their slides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsikit.cohorts.labels import label_key, spellings
from wsikit.files.spreadsheet import write_csv
from wsikit.models.card import UNCERTAIN
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.summary import Row, significant
from wsikit.results.patients import Pooling
from wsikit.results.rules import Rule


@dataclass(frozen=True)
class Patient:
    name: str
    label: str | None
    """`None` if a slide that failed or waits could have changed it, or if none has tissue."""
    slides: Counter[str]
    """How many slides have each label, or each outcome that gives none."""
    value: float | None = None
    """A score or a risk. It is `None` unless every slide has run."""

    @property
    def slide_labels(self) -> str:
        return ", ".join(f"{count} {label}" for label, count in self.slides.most_common())


def label_patients(rows: Sequence[Row], marker: Marker) -> tuple[list[Patient], str]:
    """The patients, those with no label first, and a sentence on how slides were pooled."""
    by_patient = defaultdict(list)
    for row in rows:
        if row.patient is not None:
            by_patient[label_key(row.patient)].append(row)
    patients, is_bagged = [], any(row.header and row.header.bag for row in rows)
    for _, own in sorted(by_patient.items()):
        typed = [str(row.patient) for row in own]
        slides = Counter(row.answer for row in own)
        if is_bagged:
            label, value = _as_bag(own, marker)
        else:
            label, value = (
                _value(own, marker) if marker.gives_value else (_label(own, marker), None)
            )
        patients.append(Patient(spellings(typed)[typed[0]], label, slides, value))
    how = _pooling(str(marker.rule), marker).describe()
    how = "A patient's value is the mean of their slides'." if marker.gives_value else how
    how = (
        "The model answers for the tiles of all a patient's slides together." if is_bagged else how
    )
    return sorted(patients, key=lambda it: (it.label, it.value) != (None, None)), how


def write_patients(path: Path, patients: Sequence[Patient], marker: Marker) -> None:
    columns = ["patient", "label", "slides", "slide_labels", *["value"] * marker.gives_value]
    lines = (
        (it.name, it.label, it.slides.total(), it.slide_labels, significant(it.value))[
            : len(columns)
        ]
        for it in patients
    )
    write_csv(path, columns, lines)


def _as_bag(rows: Sequence[Row], marker: Marker) -> tuple[str | None, float | None]:
    """A slide that is lacking could move the answer either way."""
    from wsikit.results.store import Result, as_one_bag

    done = [Result(row.result, row.header) for row in rows if row.result and row.header]
    done = [each for each in done if each.header.bag]
    if not done or any(row.went_wrong or row.status == "waiting" for row in rows):
        return None, None
    verdict = done[0].header.verdict if len(done) == 1 else as_one_bag(done).judge(marker.rule)
    return (verdict.label, verdict.value) if verdict else (None, None)


def _value(rows: Sequence[Row], marker: Marker) -> tuple[str | None, float | None]:
    verdicts = [row.header.verdict for row in rows if row.header and row.header.verdict]
    if not verdicts or any(row.went_wrong or row.status == "waiting" for row in rows):
        return None, None
    pooled = _pooling(str(marker.rule), marker).pool(marker.classes, verdicts)
    return pooled.label, pooled.value


def _label(rows: Sequence[Row], marker: Marker) -> str | None:
    headers = [row.header for row in rows if row.header and row.label]
    if not headers:
        return None
    rules = {str(header.rule) for header in headers}
    pooling = _pooling(min(rules) if len(rules) == 1 else str(marker.rule), marker)
    classes, areas = headers[0].classes, None
    if pooling.by_area and len({header.area_unit for header in headers}) == 1:
        areas = np.array([[header.areas[name] for name in classes] for header in headers])
        areas = areas * ~np.isin(classes, marker.non_tissue_classes)
    label = pooling.pool(classes, [each.verdict for each in headers if each.verdict], areas).label
    if label in pooling.decisive:
        return label
    if any(row.went_wrong or row.status == "waiting" for row in rows):
        return None
    is_assessed = not any(header.is_unfamiliar for header in headers)
    return label if len(rules) == 1 and is_assessed else UNCERTAIN


def _pooling(rule: str, marker: Marker) -> Pooling:
    return Pooling.of(Rule.parse(rule), marker.classes, marker.positive_class)
