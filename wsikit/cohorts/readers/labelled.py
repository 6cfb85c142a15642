"""Read labelled data, from class folders or tables, without opening any image."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import ClassMap, label_key, may_mean_missing, spellings
from wsikit.cohorts.readers.class_folders import FOLDER, read_folder
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.feature_folders import FeatureIndex, file_index
from wsikit.cohorts.readers.filters import keep_where
from wsikit.cohorts.readers.outcomes import advice_on_numbers, outcome_columns, with_outcomes
from wsikit.cohorts.readers.paths import FileIndex
from wsikit.cohorts.readers.patients import join_patients, open_patient_table, patients_from_names
from wsikit.cohorts.readers.rows import open_listing, to_samples
from wsikit.cohorts.readers.tables import Data, Table, is_table, paths_and_tables
from wsikit.cohorts.samples import Sample, split_name
from wsikit.errors import UsageError, WsikitError, suggest

MAX_CLASSES = 1000


def read_labelled(
    data: Data, columns: Columns | None = None, class_map: ClassMap | None = None
) -> tuple[list[Sample], list[Finding]]:
    """The samples that have a label or an annotation, and an account of every row left out."""
    columns = columns or Columns()
    samples: list[Sample] = []
    findings: list[Finding] = []
    index = file_index(columns)
    sources = paths_and_tables(data)
    for number, path in enumerate(sources):
        if path in sources[:number]:
            continue
        if isinstance(path, Table) or is_table(path):
            samples += to_samples(open_listing(path, columns), columns, index)
        elif path.is_dir():
            found = read_folder(path, columns, findings)
            samples += index.redirect(found) if isinstance(index, FeatureIndex) else found
        else:
            raise UsageError(f"{path} has no label. Pass a folder of class folders, or a table.")
    if not samples:
        raise UsageError("No data was given. Pass a folder of class folders, or a table.")
    if not any(not isinstance(path, Table) and path.is_dir() for path in sources):
        findings += _files_with_no_row(samples, index)
    if columns.patient_pattern:
        samples = patients_from_names(samples, columns.patient_pattern)
    if columns.patient_table is not None:
        table = open_patient_table(columns.patient_table, columns)
        samples = join_patients(samples, table, columns, findings)
    _require_columns(samples, columns)
    samples = keep_where(samples, columns, findings)
    class_map = class_map or ClassMap()
    if outcome := outcome_columns(samples, columns):
        samples = with_outcomes(samples, outcome, class_map, findings)
    else:
        _require_labels(samples)
        labels = (it.label for it in samples if it.label and not class_map.names(it.label))
        findings += advice_on_numbers(labels, columns.task)
        samples = _settle_labels(samples, class_map, findings)
    sites = spellings(sample.site for sample in samples if sample.site)
    samples = [replace(sample, site=sites.get(sample.site or "")) for sample in samples]
    return _drop_repeated_rows(_settle_splits(samples, findings), findings), findings


def _files_with_no_row(samples: list[Sample], index: FileIndex | None) -> list[Finding]:
    """Looks in the slide folder, or else beside the listed files for others of their kind."""
    listed = {sample.path for sample in samples}
    if index is not None:
        files = index.files
    else:
        suffixes = {path.suffix.lower() for path in listed} - {""}
        files = [
            file
            for folder in sorted({path.parent for path in listed})
            for file in sorted(folder.glob("[!.]*"))
            if file.suffix.lower() in suffixes
        ]
    base = index.folder if index else Path(samples[0].source).absolute().parent
    unlisted = tuple(
        (file.relative_to(base) if file.is_relative_to(base) else file).as_posix()
        for file in files
        if file not in listed
    )
    message = f"No row for {count(len(unlisted), 'file')} found with the listed ones."
    return [Finding("note", message, unlisted)] if unlisted else []


def _require_columns(samples: list[Sample], columns: Columns) -> None:
    headings = list(dict.fromkeys(heading for sample in samples for heading in sample.extra))
    for role in ("label", "patient", "slide", "site", "split"):
        named = getattr(columns, role)
        if named and not any(getattr(sample, role) for sample in samples):
            advice = suggest(named, headings) if headings else ""
            raise UsageError(
                f"{samples[0].source} has no filled column '{named}'. {advice}".strip()
            )


def _require_labels(samples: list[Sample]) -> None:
    labelled = {sample.source for sample in samples if sample.label or sample.annotation}
    for sample in samples:
        if sample.source in labelled:
            continue
        if Path(sample.source).is_dir():
            raise UsageError(
                f"{sample.source} has no class folders. Make one per class, or pass a table."
            )
        others = (
            f" Its other columns: {', '.join(list(sample.extra)[:40])}." if sample.extra else ""
        )
        raise UsageError(
            f"{sample.source} has no labels. Pass --label-column, or --patients if they are in "
            f"a patient table.{others}"
        )


def _settle_labels(
    samples: list[Sample], class_map: ClassMap, findings: list[Finding]
) -> list[Sample]:
    """Apply the map, give each class one spelling, and leave out what has no label."""
    kept, blank = [], []
    ignored: Counter[str] = Counter()
    doubtful: Counter[str] = Counter()
    names = {
        name for sample in samples for name in (sample.label, sample.extra.get(FOLDER)) if name
    }
    if len(names) > MAX_CLASSES:
        raise WsikitError(
            f"{samples[0].source} has {len(names):,} different labels, such as '{min(names)}', and "
            f"the limit is {MAX_CLASSES:,}. Is that the right column, or the right folder? "
            "For a score, pass --task regression."
        )
    mapped = {name: class_map.apply(name) for name in names if class_map.names(name)}
    for sample in samples:
        name = sample.extra.get(FOLDER) if sample.extra.get(FOLDER) in mapped else sample.label
        if name is None:
            if sample.annotation is None:
                blank.append(sample.title)
            else:
                kept.append(sample)
        elif name not in mapped:
            doubtful[name] += may_mean_missing(name)
            kept.append(sample)
        elif mapped[name] is None:
            ignored[name] += 1
        else:
            kept.append(replace(sample, label=mapped[name]))

    findings += [
        Finding(
            "error",
            f"The label '{name}' of {count(rows, 'row')} may mean that there is none. Pass "
            f"--ignore '{name}' to leave them out, or --map '{name}=NAME' to keep them as a class.",
        )
        for name, rows in doubtful.items()
        if rows
    ]
    findings += [
        Finding("note", f"Left out {count(rows, 'row')} labelled '{name}', as asked.")
        for name, rows in ignored.items()
    ]
    if not any(sample.annotation for sample in samples):
        findings += [Finding("warning", sentence) for sentence in class_map.unused(names)]
    if blank:
        message = f"Left out {count(len(blank), 'input')} with no label."
        findings.append(Finding("warning", message, tuple(blank)))
    labels = spellings(sample.label for sample in kept if sample.label)
    if respelled := tuple(f"'{old}' as '{new}'" for old, new in labels.items() if old != new):
        findings.append(Finding("note", "Read other spellings as one class.", respelled))
    return [replace(sample, label=labels.get(sample.label or "")) for sample in kept]


def _settle_splits(samples: list[Sample], findings: list[Finding]) -> list[Sample]:
    """A source with no split trains, when another source has one."""
    divided = {sample.source for sample in samples if sample.split}
    if not divided:
        return samples
    names = {text: split_name(text) for text in {sample.split or "" for sample in samples}}
    settled = [
        replace(sample, split=names[sample.split or ""] if sample.source in divided else "train")
        for sample in samples
    ]
    unknown = tuple(
        f"{old.title} has '{old.split or ''}'"
        for old, new in zip(samples, settled, strict=True)
        if new.split is None
    )
    if unknown:
        rows = count(len(unknown), "row")
        message = f"The split must be train, val or test, and is not in {rows}."
        findings.append(Finding("error", message, unknown))
    return settled


def _drop_repeated_rows(samples: list[Sample], findings: list[Finding]) -> list[Sample]:
    rows: dict[object, list[Sample]] = defaultdict(list)
    real = {path: os.path.realpath(path) for path in {sample.path for sample in samples}}
    for sample in samples:
        rows[real[sample.path], sample.region, sample.annotation].append(sample)
    repeated, clashes = [], []
    for same in (same for same in rows.values() if len(same) > 1):
        differences = [
            f"the {role}s {' and '.join(repr(value or '') for value in values.values())}"
            for role in ("label", "patient", "split", "mpp")
            if len(values := _distinct(same, role)) > 1
        ]
        if differences:
            clashes.append(f"{same[0].title} has {', '.join(differences)}")
        else:
            repeated.append(same[0].title)
    if clashes:
        message = f"Rows disagree about {count(len(clashes), 'file')}. Keep one row for each."
        findings.append(Finding("error", message, tuple(clashes)))
    if repeated:
        message = f"Kept one row for {count(len(repeated), 'file')} listed more than once."
        findings.append(Finding("note", message, tuple(repeated)))
    return [same[0] for same in rows.values()]


def _distinct(samples: list[Sample], role: str) -> dict[str, object]:
    values = [getattr(sample, role) for sample in samples]
    return {label_key(str(value)): value for value in values}
