"""One label for each patient, from the labels of their slides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsikit.models.card import UNCERTAIN
from wsikit.pipeline.summary import Row
from wsikit.results.header import Header
from wsikit.results.rules import Rule
from wsikit.spreadsheet import write_csv


@dataclass(frozen=True)
class Patient:
    name: str
    label: str | None
    """`None` if a slide that failed or waits could have changed it, or if none has tissue."""
    slides: Counter[str]
    """How many slides have each label, or each status that gives none."""

    @property
    def slide_labels(self) -> str:
        return ", ".join(f"{count} {label}" for label, count in self.slides.most_common())


def label_patients(rows: Sequence[Row], marker: dict[str, Any]) -> tuple[list[Patient], str]:
    """The patients, those with no label first, and a sentence on how slides were pooled."""
    by_patient = defaultdict(list)
    for row in rows:
        if row.patient is not None:
            by_patient[row.patient].append(row)
    rule = Rule.parse(marker["rule"])
    by_area = rule.name == "largest-area"
    decisive = None if by_area else rule.target or marker["positive_class"]
    patients = []
    for name, own in sorted(by_patient.items()):
        headers = [row.header for row in own if row.header and row.label]
        if decisive and any(header.label == decisive for header in headers):
            label = decisive
        elif not headers or any(row.went_wrong or row.status == "waiting" for row in own):
            label = None
        elif len({header.rule for header in headers}) > 1:
            label = UNCERTAIN
        elif by_area:
            label = _most_area(headers, marker["non_tissue_classes"])
        else:
            label = _vote(headers, decisive is not None)
        patients.append(Patient(name, label, Counter(row.label or row.status for row in own)))
    if by_area:
        how = "A patient's label is the tissue class with most area over their slides."
    elif decisive:
        how = f"A patient is {decisive} if any slide is. Otherwise their slides vote."
    else:
        how = "A patient's slides vote, and a tie is uncertain."
    return sorted(patients, key=lambda patient: patient.label is not None), how


def write_patients(path: Path, patients: Sequence[Patient]) -> None:
    lines = ((each.name, each.label, each.slides.total(), each.slide_labels) for each in patients)
    write_csv(path, ["patient", "label", "slides", "slide_labels"], lines)


def _most_area(headers: Sequence[Header], non_tissue: Sequence[str]) -> str:
    if len({header.area_unit for header in headers}) > 1:
        return _vote(headers, doubt_counts=False)
    classes = (name for name in headers[0].classes if name not in non_tissue)
    return max(classes, key=lambda name: sum(header.areas[name] for header in headers))


def _vote(headers: Sequence[Header], doubt_counts: bool) -> str:
    """Where one positive slide would decide, one uncertain slide leaves the patient uncertain."""
    votes = Counter(str(header.label) for header in headers)
    (label, most), *others = votes.most_common(2)
    tied = others and others[0][1] == most
    return UNCERTAIN if tied or (doubt_counts and UNCERTAIN in votes) else label
