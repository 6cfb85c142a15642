"""An audited cohort in words and counts, for `wsikit check`."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.slides import resolution

_ROWS_SHOWN = 40


def readiness(cohort: Cohort, mpp: float | None = None) -> Iterator[Finding]:
    """What would stop only some uses of the data. `mpp` serves the files that state none."""
    if mpp is not None:
        resolution.from_user(mpp)
    unknown = [
        sample.name
        for sample, fact in zip(cohort.samples, cohort.facts, strict=True)
        if not (sample.mpp or fact.mpp or mpp)
    ]
    if names := tuple(dict.fromkeys(unknown)):
        files = len({sample.name for sample in cohort.samples})
        message = (
            f"No resolution is stated by {len(names):,} of {count(files, 'file')}. A model that "
            "works in µm/px needs --mpp or an mpp column."
        )
        yield (
            Finding("note", message) if len(names) == files else Finding("warning", message, names)
        )
    pairs = zip(cohort.samples, cohort.facts, strict=True)
    if odd := {f"{each.name} ({fact.colour})": 0 for each, fact in pairs if fact.colour != "rgb"}:
        message = (
            f"Found {count(len(odd), 'file')} not in brightfield colour. Only a model trained "
            "with --photographs takes them."
        )
        yield Finding("warning", message, tuple(odd))
    if any(sample.annotation for sample in cohort.samples) or not len(cohort):
        return
    if len(cohort.classes) < 2:
        yield Finding("warning", "There is one class: a model can be tested on it, not trained.")
    elif not cohort.has_split and (lonely := cohort.lonely_classes()):
        message = (
            f"Found {count(len(lonely), 'class')} from one {cohort.group_unit} only: a model can "
            "be tested on this data, not trained."
        )
        yield Finding("warning", message, tuple(lonely))


def describe(cohort: Cohort, mpp: float | None = None) -> str:
    """Counts by class, split, site and patient, and the sizes and resolutions found."""
    if not len(cohort):
        return ""
    samples = cohort.samples
    frame = pd.DataFrame(
        {
            "class": [sample.label or "(outlines)" for sample in samples],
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
        sample.mpp or (fact.mpp and fact.mpp[0]) or mpp
        for sample, fact in zip(samples, cohort.facts, strict=True)
    ]
    classes = f"{count(len(cohort.classes), 'class')}, " if cohort.classes else ""
    blocks = [
        f"{count(len(cohort), 'input')}, {classes}"
        f"{count(frame['unit'].nunique(), cohort.unit.replace('image', 'distinct image'))}\n"
        f"Size in px: {_commonest(['{} × {}'.format(*fact.size_px) for fact in cohort.facts])}\n"
        f"µm/px: {_commonest([f'{each:.4g}' if each else 'unknown' for each in resolutions])}",
        by_class.reset_index().to_string(index=False),
    ]
    for role in frame.columns[2:]:
        table = pd.crosstab(frame[role], frame["class"].rename(None)).rename_axis(columns=role)
        blocks.append(table.rename_axis(index=None).to_string(max_rows=_ROWS_SHOWN))
    return "\n\n".join(blocks)


def list_findings(findings: Sequence[Finding], everything: bool = False) -> str:
    """Notes, then warnings, then errors. An error always lists all its files."""
    blocks = []
    for level in ("note", "warning", "error"):
        for finding in (each for each in findings if each.level == level):
            items = list(finding.items)
            if len(items) > _ROWS_SHOWN and not everything and level != "error":
                items[_ROWS_SHOWN:] = [f"and {len(items) - _ROWS_SHOWN:,} more; --all lists them"]
            blocks.append("\n  ".join([f"{level.capitalize()}: {finding.message}", *items]))
    return "\n\n".join(blocks)


def _commonest(values: Sequence[str]) -> str:
    counts = Counter(values)
    shown = ", ".join(f"{value} ({times:,})" for value, times in counts.most_common(4))
    return shown + (f", and {count(len(counts) - 4, 'other')}" if len(counts) > 4 else "")
