"""An audited cohort in words and counts, for `wsikit check`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wsikit.cohorts.audit import audit
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import ClassMap, spellings
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.tables import Data
from wsikit.cohorts.samples import Sample
from wsikit.cohorts.splits import require_learnable
from wsikit.errors import WsikitError
from wsikit.interface.keywords import public
from wsikit.interface.messages import Message, Option, template_of
from wsikit.interface.progress import SILENT, Progress
from wsikit.slides import resolution
from wsikit.slides.opening import open_slide
from wsikit.tiling.annotations import Annotations, read_annotations

_ROWS_SHOWN, _MISSING_SHOWN = 40, 10
_LEVELS = "note", "warning", "error"


@dataclass(frozen=True, repr=False)
class Audit:
    """What `check` found. It shows itself as `wsikit check` prints it."""

    samples: list[Sample]
    """Those that training and evaluation would use."""
    counts: str
    findings: list[Finding]
    is_whole: bool
    """Whether it prints long lists whole."""

    @property
    def ok(self) -> bool:
        """Whether `train` and `evaluate` would take the data."""
        return all(finding.level != "error" for finding in self.findings)

    def __repr__(self) -> str:
        blocks = [self.counts] if self.counts else []
        for finding in sorted(self.findings, key=lambda each: _LEVELS.index(each.level)):
            items = finding.items[: None if self.is_whole else _shown(finding)]
            if left := len(finding.items) - len(items):
                items += (f"and {left:,} more",)
            heading = f"{finding.level.capitalize()}: {template_of(finding.message)}"
            blocks.append("\n  ".join([heading, *map(template_of, items)]))
        return Message("\n\n".join(blocks))


@public
def check(
    data: Data,
    *,
    mpp: float | None = None,
    all: bool = False,
    progress: Progress = SILENT,
    data_options: DataOptions | None = None,
    **keywords: Annotated[Any, DataOptions],
) -> Audit:
    """Audit labelled data as `train` and `evaluate` do, and report its faults without raising.

    Parameters
    ----------
    data : path-like, DataFrame, or a list of them
        Folders of class folders, or tables.
    mpp : float, optional
        The µm/px of the files that state none.
    all : bool
        Print long lists of files whole.
    data_options, **keywords
        How to read the data: a `wsikit.DataOptions`, or its fields, such as `label_column`.

    Returns
    -------
    Audit

    Examples
    --------
    >>> audit = wsikit.check("tiles.csv", map={"tumor": "cancer"})
    >>> audit.ok, sorted({sample.label for sample in audit.samples})
    (True, ['cancer', 'stroma'])
    """
    if mpp is not None:
        resolution.from_user(mpp)
    options = DataOptions.taken_from(keywords, data_options)
    cohort = audit(data, options, progress)
    outlines = _outline_findings(cohort, options.class_map, progress)
    findings = [*cohort.findings, *outlines, *_readiness(cohort, mpp)]
    if not all and any(len(it.items) > _shown(it) for it in findings):
        findings.append(
            Finding(
                "note", f"Long lists are cut short, and {Option('all', True)} shows them whole."
            )
        )
    return Audit(cohort.samples, _counts(cohort, mpp), findings, all)


def _shown(finding: Finding) -> int:
    """Missing files nearly always share one cause. Any other error's items each need mending."""
    if finding.code == "missing file":
        return _MISSING_SHOWN
    return len(finding.items) if finding.level == "error" else _ROWS_SHOWN


def _outline_findings(cohort: Cohort, class_map: ClassMap, progress: Progress) -> Iterator[Finding]:
    """The files that cannot label their slides, and the classes that the others draw."""
    outlined = [sample for sample in cohort.samples if sample.annotation]
    faults = []
    drawn = []
    left_out: list[str] = []
    for done, sample in enumerate(outlined, start=1):
        try:
            annotations = _annotations(sample)
            drawn.append(_classes(sample, annotations))
            left_out += annotations.notes + annotations.class_notes
        except WsikitError as error:
            faults.append(str(error))
        progress.advance("Checking outlines", done, len(outlined))
    if faults:
        message = f"Found {count(len(faults), 'annotation file')} that cannot be used."
        yield Finding("error", message, tuple(faults))
    if left_out:
        yield Finding("note", "Some shapes in the annotation files label no tile.", tuple(left_out))
    spelled = spellings(name for names in drawn for name in names)
    slides = Counter(name for names in drawn for name in {spelled[each] for each in names})
    lines = []
    for name in sorted(slides, key=str.casefold):
        new = class_map.apply(name)
        fate = "" if new == name else f", read as '{new}'" if new else ", ignored"
        lines.append(f"{name}: on {count(slides[name], 'slide')}{fate}")
    if lines:
        yield Finding("note", f"The outlines have {count(len(lines), 'class')}.", tuple(lines))


def _annotations(sample: Sample) -> Annotations:
    assert sample.annotation is not None
    with open_slide(sample.path) as slide:
        return read_annotations(sample.annotation, slide)


def _classes(sample: Sample, annotations: Annotations) -> list[str]:
    if sample.label is not None and not annotations.names_classes:
        annotations.require_alike(sample.label)
        return [sample.label]
    # A Region* with nothing in it is a slide that was reviewed and found clear, for --outside.
    if annotations.areas and not annotations.classes:
        raise WsikitError(
            f"No outline in {sample.annotation} has a class, nor has its row a label."
        )
    return annotations.classes


def _readiness(cohort: Cohort, mpp: float | None) -> Iterator[Finding]:
    """What would stop only some uses of the data. `mpp` serves the files that state none."""
    unknown = [
        sample.name
        for sample, fact in zip(cohort.samples, cohort.facts, strict=True)
        if not (sample.mpp or fact.mpp or mpp or fact.features)
    ]
    if names := tuple(dict.fromkeys(unknown)):
        files = len({sample.name for sample in cohort.samples})
        message = (
            f"No resolution is stated by {len(names):,} of {count(files, 'file')}. A model that "
            f"works in µm/px needs {Option('mpp')} or an mpp column."
        )
        yield (
            Finding("note", message) if len(names) == files else Finding("warning", message, names)
        )
    pairs = zip(cohort.samples, cohort.facts, strict=True)
    if odd := {f"{each.name} ({fact.colour})": 0 for each, fact in pairs if fact.colour != "rgb"}:
        message = (
            f"Found {count(len(odd), 'file')} not in brightfield colour. Only a model trained "
            f"with {Option('photographs', True)} takes them."
        )
        yield Finding("warning", message, tuple(odd))
    if any(sample.annotation for sample in cohort.samples) or not len(cohort):
        return
    if cohort.outcome:
        try:
            require_learnable(cohort)
        except WsikitError as error:
            yield Finding("warning", str(error))
    elif len(cohort.classes) < 2:
        yield Finding("warning", "There is one class: a model can be tested on it, not trained.")
    elif not cohort.has_split and (lonely := cohort.lonely_classes()):
        message = (
            f"Found {count(len(lonely), 'class')} from one {cohort.group_unit} only: a model can "
            "be tested on this data, not trained."
        )
        yield Finding("warning", message, tuple(lonely))


def _counts(cohort: Cohort, mpp: float | None) -> str:
    """Counts by class, split, site and patient, and the sizes and resolutions found."""
    if not len(cohort):
        return ""
    samples = cohort.samples
    frame = pd.DataFrame(
        {
            "class": _kinds(cohort),
            "unit": cohort.units,
            **{
                role: [getattr(sample, role) or "(blank)" for sample in samples]
                for role in ("split", "site", "patient")
                if any(getattr(sample, role) for sample in samples)
            },
        }
    )
    units = f"{cohort.unit}s" if cohort.unit != "image" else "distinct"
    by_class = frame.groupby("class")["unit"].agg(**{"inputs": "size", units: "nunique"})
    resolutions = [
        fact.mpp_across(sample.mpp, mpp) for sample, fact in zip(samples, cohort.facts, strict=True)
    ]
    classes = f"{count(len(cohort.classes), 'class')}, " if cohort.classes else ""
    sizes = (
        f"Size in px: {_commonest(['{} × {}'.format(*fact.size_px) for fact in cohort.facts])}\n"
        f"µm/px: {_commonest([f'{each:.4g}' if each else 'unknown' for each in resolutions])}"
    )
    if files := [fact.features for fact in cohort.facts if fact.features]:
        tiles = [each.tiles for each in files]
        sizes = f"Tiles: {min(tiles):,} to {max(tiles):,} in a file, with {cohort.features}"
    blocks = [
        f"{count(len(cohort), 'input')}, {classes}"
        f"{count(frame['unit'].nunique(), cohort.unit.replace('image', 'distinct image'))}\n"
        + sizes,
        _outcomes(cohort) if cohort.outcome else by_class.reset_index().to_string(index=False),
    ]
    for role in frame.columns[2:]:
        if role == "patient" and cohort.outcome:
            continue  # A patient has one outcome, or few.
        table = pd.crosstab(frame[role], frame["class"].rename(None)).rename_axis(columns=role)
        blocks.append(table.rename_axis(index=None).to_string(max_rows=_ROWS_SHOWN))
    return "\n\n".join(blocks)


def _kinds(cohort: Cohort) -> list[str]:
    if cohort.task == "survival":
        return ["event" if each else "censored" for each in cohort.outcomes[1]]
    return ["inputs" if cohort.outcome else it.label or "(outlines)" for it in cohort.samples]


def _outcomes(cohort: Cohort) -> str:
    """Each patient's outcome counts once."""
    assert cohort.outcome is not None
    first = np.unique(cohort.cases, return_index=True)[1]
    numbers, observed = (each[first] for each in cohort.outcomes)
    spread = f"from {numbers.min():.4g} to {numbers.max():.4g}, median {np.median(numbers):.4g}"
    events = f"\n{count(observed.sum(), 'event')}, {np.sum(~observed):,} censored"
    return f"{cohort.outcome.headings[0]}: {spread}{events * (cohort.task == 'survival')}"


def _commonest(values: Sequence[str]) -> str:
    counts = Counter(values)
    shown = ", ".join(f"{value} ({times:,})" for value, times in counts.most_common(4))
    return shown + (f", and {count(len(counts) - 4, 'other')}" if len(counts) > 4 else "")
