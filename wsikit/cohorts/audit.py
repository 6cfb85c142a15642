"""Audit labelled data before any compute: missing files, copies, and leaks across a split."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from wsikit.cohorts.clinical import clinical_findings, clinical_table
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.files import FileFacts, inspect_files
from wsikit.cohorts.findings import Finding, count, refuse_errors
from wsikit.cohorts.groups import Keys, connect, copy_sets, patient_keys, slide_keys
from wsikit.cohorts.mixed_features import mixed_features
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.pitfalls import tcga_normals, tcga_patient, unused_folds, unused_splits
from wsikit.cohorts.readers.columns import RECORDED_ROLES, Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.cohorts.readers.outcomes import outcome_columns
from wsikit.cohorts.readers.tables import Data
from wsikit.cohorts.samples import Sample
from wsikit.cohorts.sites import scanner_findings, site_findings
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress


def load_cohort(
    data: Data,
    options: DataOptions | Columns | None = None,
    progress: Progress = SILENT,
) -> Cohort:
    """Read and audit the data, tell `progress` the notes and warnings, and refuse any error."""
    cohort = audit(data, options, progress)
    for finding in cohort.findings:
        if finding.level != "error":
            progress.note(str(finding))
    refuse_errors(cohort.findings)
    return cohort


def audit(
    data: Data,
    options: DataOptions | Columns | None = None,
    progress: Progress = SILENT,
) -> Cohort:
    """Return the usable samples, with every fault of the data among the findings.

    `options` may be `Columns`, which add the task and headings of a model that is to be scored.
    """
    columns = options if isinstance(options, Columns) else Columns(options or DataOptions())
    options = columns.options
    samples, findings = read_labelled(data, columns)
    outcome = outcome_columns(samples, columns) if samples else None
    findings += [*tcga_normals(samples), *unused_splits(samples), *unused_folds(samples)]
    samples, facts = _readable(samples, options, findings, progress)
    findings += mixed_features(samples, facts)
    copies = copy_sets(samples, facts)
    links: dict[str, Keys] = {
        "are of one patient": patient_keys(samples),
        "have one patient's TCGA barcode": _barcode_keys(samples),
        "are of one slide": slide_keys(samples),
        "are a slide and a tile of it": source_keys(samples),
        "are of one image, or copies of it": copies.tolist(),
    }
    conflicting = _report_copies(samples, copies, findings)
    kept = np.flatnonzero(~conflicting)
    samples, facts = [samples[i] for i in kept], [facts[i] for i in kept]
    links = {reason: [keys[i] for i in kept.tolist()] for reason, keys in links.items()}
    units = groups = connect(*links.values())
    if by_site := options.group_by == "site":
        links["are of one site"] = [sample.site for sample in samples]
        groups = connect(*links.values())
        findings += _site_group_findings(samples, groups)
    findings += _leaks(samples, links, "split")
    findings += _leaks(samples, links, "fold")
    findings += patient_findings(samples, facts, units)
    if not samples:
        findings.append(Finding("error", "No labelled file is left to work with."))
    cohort = Cohort(samples, facts, units, groups, findings, by_site, options.decisive, outcome)
    named = ((role, options.heading(role)) for role in RECORDED_ROLES)
    cohort = replace(cohort, headings=tuple((role, name) for role, name in named if name))
    if samples:
        clinical_table(cohort)  # So that a bad column is refused before any work.
        findings += clinical_findings(cohort)
    return replace(cohort, findings=[*findings, *site_findings(cohort), *scanner_findings(cohort)])


def _barcode_keys(samples: list[Sample]) -> list[str | None]:
    """Return the TCGA barcodes that the table divides among several patients, and else `None`."""
    barcodes = list(map(tcga_patient, samples))
    patients = defaultdict(set)
    for barcode, patient in zip(barcodes, patient_keys(samples), strict=True):
        patients[barcode].add(patient)
    return [barcode if len(patients[barcode]) > 1 else None for barcode in barcodes]


def source_keys(samples: list[Sample]) -> list[Path | None]:
    """Ties the tiles that `tile` wrote to their slide, if one file in the data has its name."""
    named: dict[str, set[Path]] = defaultdict(set)
    for sample in samples:
        named[sample.path.name].add(sample.path)
    sources = [it.extra.get("source", "") if "source_x" in it.extra else "" for it in samples]
    found = {text: named[PureWindowsPath(text).name] for text in set(sources)}
    slides = {text: next(iter(paths)) for text, paths in found.items() if len(paths) == 1}
    cut = set(slides.values())
    pairs = zip(samples, sources, strict=True)
    return [each.path if each.path in cut else slides.get(text) for each, text in pairs]


def _readable(
    samples: list[Sample], options: DataOptions, findings: list[Finding], progress: Progress
) -> tuple[list[Sample], list[FileFacts]]:
    paths = [path for path in dict.fromkeys(sample.path for sample in samples) if path.exists()]
    found = inspect_files(paths, progress)
    kept, facts = [], []
    faults: dict[str, dict[str, None]] = defaultdict(dict)
    for sample in samples:
        fact = found.get(sample.path)
        if fact is None:
            faults["missing file"][sample.name] = None
        elif isinstance(fact, str):
            faults["unreadable file"][fact] = None
        elif sample.annotation is not None and not sample.annotation.is_file():
            faults["missing annotation"][str(sample.annotation)] = None
        elif fact.features and sample.region:
            faults["feature file with a region"][sample.title] = None
        elif (box := sample.region) and not (
            -box.width < box.x < fact.size_px[0] and -box.height < box.y < fact.size_px[1]
        ):
            faults["off-slide region"][sample.title] = None
        else:
            kept.append(sample)
            facts.append(fact)
    for fault, names in faults.items():
        what = count(len(names), fault)
        if options.skip_unreadable:
            findings.append(Finding("warning", f"Left out {what}.", tuple(names), code=fault))
            continue
        mend = "Mend them"
        if fault == "missing file":
            place = f"Paths are relative to the table; {Option('slides')} names a folder to search"
            if folder := options.features or options.slides:
                place = f"They were looked for by name in {folder}"
            mend = f"{place}. Mend them"
        message = f"Found {what}. {mend}, or pass {Option('skip_unreadable', True)}."
        findings.append(Finding("error", message, tuple(names), code=fault))
    return kept, facts


def _report_copies(
    samples: list[Sample], copies: np.ndarray, findings: list[Finding]
) -> np.ndarray:
    """Marks the copies whose labels disagree."""
    same: dict[object, list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        same[copies[index], sample.region, sample.annotation].append(index)
    conflicting = np.zeros(len(samples), bool)
    conflicts, repeats = [], []
    for members in (members for members in same.values() if len(members) > 1):
        if len({samples[i].label for i in members}) > 1:
            conflicting[members] = True
            conflicts.append(
                " = ".join(f"{samples[i].title} ({samples[i].label})" for i in members)
            )
        else:
            repeats.append(" = ".join(samples[i].title for i in members))
    if conflicts:
        message = (
            f"Left out {count(conflicting.sum(), 'image')}: "
            f"{count(len(conflicts), 'set')} of copies with different labels."
        )
        findings.append(Finding("warning", message, tuple(conflicts)))
    if repeats:
        message = f"Found {count(len(repeats), 'set')} of copies. No split will separate a set."
        findings.append(Finding("note", message, tuple(repeats)))
    return conflicting


def _leaks(samples: list[Sample], links: dict[str, Keys], role: str) -> Iterator[Finding]:
    """Report what belongs together and lies in two parts. `role` is `split` or `fold`."""
    leaks = []
    for reason, keys in links.items():
        sides: dict[object, dict[str, Sample]] = defaultdict(dict)
        for key, sample in zip(keys, samples, strict=True):
            part = getattr(sample, role)
            if key is not None and part is not None:
                sides[key].setdefault(part, sample)
        leaks += [
            f"{' and '.join(f'{one.title} ({split})' for split, one in side.items())} {reason}"
            for side in sides.values()
            if len(side) > 1
        ]
    if leaks:
        message = "The given split leaks. Move these to one side, or remove the split."
        if role == "fold":
            message = (
                "The given folds leak. Move these to one fold, or leave out "
                f"{Option('fold_column')}."
            )
        yield Finding("error", message, tuple(leaks))


def patient_findings(
    samples: list[Sample], facts: Sequence[FileFacts], units: np.ndarray
) -> Iterator[Finding]:
    blank = tuple(dict.fromkeys(sample.name for sample in samples if sample.patient is None))
    if samples and not any(sample.patient for sample in samples):
        slides = any(s.slide for s in samples) or any(fact.is_whole_slide for fact in facts)
        yield Finding(
            "warning",
            f"There is no patient column, so each {'slide' if slides else 'image'} counts as a "
            "patient. If patients gave several, the figures may be too high and the intervals "
            "too narrow.",
        )
    elif blank:
        yield Finding(
            "warning",
            f"The patient is blank for {count(len(blank), 'file')}. Each is its own group, or "
            "its slide's, so the figures may be too high.",
            blank,
        )
    doubtful = tuple(dict.fromkeys(sample.name for sample in samples if sample.patient == "NA"))
    if len(doubtful) > 1:
        message = (
            f"The patient of {count(len(doubtful), 'file')} is 'NA', which counts as one person. "
            "If it means that they are not known, empty those cells."
        )
        yield Finding("warning", message, doubtful)
    keys, names = patient_keys(samples), [sample.patient for sample in samples]
    if joined := _sharing(units.tolist(), keys, names):
        message = (
            "Some patients share a file, a slide, a TCGA barcode or copies of an image, and "
            "count as one."
        )
        yield Finding("warning", message, joined)
    if alike := _sharing([key and _bare_id(key) for key in keys], units.tolist(), names):
        message = (
            "Some patient ids differ only in leading zeros or punctuation, and count as different "
            "people. If they are one, spell them alike, or the figures may be too high."
        )
        yield Finding("warning", message, alike)


def _bare_id(key: str) -> tuple[str, ...]:
    """The same for `p-007` and `p7`. A spreadsheet drops the zeros of a number."""
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\W\d_]+", key))


def _site_group_findings(samples: list[Sample], groups: np.ndarray) -> Iterator[Finding]:
    sites = [sample.site for sample in samples]
    if blank := tuple(sample.title for sample in samples if sample.site is None):
        message = (
            "Grouping by site needs a site in every row. Fill it in, or pass "
            f"{Option('site_column')}."
        )
        yield Finding("error", message, blank)
    if joined := _sharing(groups.tolist(), sites, sites):
        yield Finding(
            "warning", "Some sites share a patient or an image, and count as one.", joined
        )


def _sharing(groups: Keys, keys: Keys, names: Sequence[str | None]) -> tuple[str, ...]:
    """For each group that holds several keys, their names."""
    held: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
    for group, key, name in zip(groups, keys, names, strict=True):
        if name is not None:
            held[group].setdefault(key, name)
    return tuple(" + ".join(some.values()) for some in held.values() if len(some) > 1)
