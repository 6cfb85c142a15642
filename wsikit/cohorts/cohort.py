"""Labelled samples that have been audited."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wsikit.cohorts.files import FileFacts
from wsikit.cohorts.findings import Finding
from wsikit.cohorts.labels import label_key, spellings
from wsikit.cohorts.outcomes import OutcomeColumns, from_labels, strata
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.tables import heading_key
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, suggest
from wsikit.models.card import TileFeatures

Indices = NDArray[np.intp]
_FEW_MIXED = 0.1


@dataclass(frozen=True, eq=False)
class Cohort:
    """`samples`, `facts`, `units` and `groups` run in parallel."""

    samples: list[Sample]
    facts: list[FileFacts]
    units: Indices
    """The independent cases, which intervals resample: a patient with all copies of their files."""
    groups: Indices
    """What a split keeps together: the units, or whole sites."""
    findings: list[Finding]
    by_site: bool = False
    read_with: tuple[str, ...] = ()
    """The options without which the same data would give other labels or groups."""
    outcome: OutcomeColumns | None = None
    """With one, the labels are scores or times, and there are no classes."""
    headings: tuple[tuple[str, str], ...] = ()
    """The columns of files, patients and slides that the user named, by their roles."""
    merged: "Cohort | None" = None
    """After `by_patient`, the cohort of single slides. Each sample here is a patient's first."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def task(self) -> str:
        return self.outcome.task if self.outcome else "classification"

    @cached_property
    def outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each score or time, and False where it is censored."""
        return from_labels([sample.label for sample in self.samples])

    @cached_property
    def cases(self) -> Indices:
        """One number for the samples that share a patient and a label, in order of appearance."""
        first: dict[object, int] = {}
        pairs = zip(self.units.tolist(), self.samples, strict=True)
        keys = ((unit, label_key(each.patient or ""), each.label) for unit, each in pairs)
        return np.array([first.setdefault(key, len(first)) for key in keys], np.intp)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        if self.outcome:
            return ()
        names = {sample.label for sample in self.samples if sample.label is not None}
        return tuple(sorted(names, key=str.casefold))

    @cached_property
    def labels(self) -> Indices:
        """Indices into `classes`; -1 for a slide that has only an annotation. Or else strata."""
        if self.outcome:
            return strata(*self.outcomes, self.units)
        index: dict[str | None, int] = {name: i for i, name in enumerate(self.classes)}
        return np.array([index.get(sample.label, -1) for sample in self.samples], np.intp)

    @cached_property
    def unit(self) -> str:
        """What a unit is, as a noun: `patient`, `slide` or `image`."""
        if any(sample.patient for sample in self.samples):
            return "patient"
        slides = any(sample.slide for sample in self.samples)
        return "slide" if slides or any(fact.is_whole_slide for fact in self.facts) else "image"

    @property
    def group_unit(self) -> str:
        return "site" if self.by_site else self.unit

    @property
    def has_split(self) -> bool:
        return any(sample.split in ("val", "test") for sample in self.samples)

    @property
    def has_folds(self) -> bool:
        return any(sample.fold for sample in self.samples)

    @cached_property
    def has_sections(self) -> bool:
        """Whether any sample is a whole slide, and not a region of one."""
        pairs = zip(self.samples, self.facts, strict=True)
        return any(fact.is_whole_slide and sample.region is None for sample, fact in pairs)

    @cached_property
    def features(self) -> TileFeatures | None:
        """If the samples are feature files, the most that one says of itself."""
        kinds = (fact.features.kind for fact in self.facts if fact.features)
        return max(kinds, key=lambda it: (bool(it.encoder), bool(it.tile_um)), default=None)

    @cached_property
    def mixed_patients(self) -> dict[object, str]:
        """The names of those whose slides have different labels."""
        first: dict[object, Sample] = {}
        pairs = ((first.setdefault(_patient_key(each), each), each) for each in self.samples)
        return {_patient_key(a): str(a.patient) for a, b in pairs if a.label != b.label}

    def by_patient(self) -> "Cohort":
        """One sample for all of a patient's slides, where they have one label.

        If patients' slides often differ, the labels describe slides, and none are merged: a bag's
        size would then tell its label.
        """
        several = sum(size > 1 for size in Counter(map(_patient_key, self.samples)).values())
        if not several or len(self.mixed_patients) > _FEW_MIXED * several:
            return self
        firsts = np.array([own[0] for own in self._by_key.values()], np.intp)
        return replace(self.select(firsts), merged=self)

    def _bag_key(self, sample: Sample) -> object:
        key = _patient_key(sample)
        return (sample.path, sample.region) if key in self.mixed_patients else key

    @cached_property
    def bags(self) -> list[list[int]]:
        """For each sample, the indices of its slides in `merged`, or else its own."""
        if self.merged is None:
            return [[index] for index in range(len(self))]
        return [self.merged._by_key[self.merged._bag_key(each)] for each in self.samples]

    @property
    def slides(self) -> "Cohort":
        """Every file that the samples stand for."""
        if self.merged is None:
            return self
        return self.merged.select(np.array([at for bag in self.bags for at in bag], np.intp))

    @cached_property
    def _by_key(self) -> dict[object, list[int]]:
        members: dict[object, list[int]] = {}
        for index, sample in enumerate(self.samples):
            members.setdefault(self._bag_key(sample), []).append(index)
        return members

    def lonely_classes(self) -> list[str]:
        """The classes that come from a single group."""
        pairs = np.unique(np.column_stack([self.labels, self.groups]), axis=0)
        return [name for i, name in enumerate(self.classes) if np.sum(pairs[:, 0] == i) == 1]

    def select(self, indices: Indices, samples: Sequence[Sample] | None = None) -> "Cohort":
        """Some of the samples. `samples` puts others in their places, such as tiles of them."""
        return replace(
            self,
            samples=[self.samples[i] for i in indices] if samples is None else list(samples),
            facts=[self.facts[i] for i in indices],
            units=self.units[indices],
            groups=self.groups[indices],
        )

    def column(self, heading: str, columns: Columns | None = None) -> list[str]:
        """Each sample's text in the named column, with `40x` and `40X` in one spelling."""
        texts = self._cells(heading, columns or Columns())
        spelled = spellings(texts)
        return [spelled[text] for text in texts]

    def _cells(self, heading: str, columns: Columns) -> list[str]:
        key = heading_key(heading)
        others = list(dict.fromkeys(name for sample in self.samples for name in sample.extra))
        for name in others:
            if heading_key(name) == key:
                return [sample.extra.get(name, "") for sample in self.samples]
        roles = [
            role
            for role in ("patient", "slide", "site", "split", "mpp", "source")
            if any(getattr(sample, role) for sample in self.samples)
        ]
        for role in roles:
            if key == role or (
                role != "source" and key in map(heading_key, columns.headings(role))
            ):
                return [str(getattr(sample, role) or "") for sample in self.samples]
        raise UsageError(f"The data has no column '{heading}'. {suggest(key, roles + others)}")


def _patient_key(sample: Sample) -> object:
    """Two tables may each number their patients from 1, so a bag keeps to one table."""
    if sample.patient is None:
        return sample.path, sample.region, sample.annotation
    return label_key(sample.patient), sample.source
