"""Add to samples what is known of their patients: the id in a file's name, or a patient table."""

import re
from dataclasses import replace
from pathlib import Path

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import label_key
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.tables import DataFrame, Table, heading_key, path_or_table, read_table
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError

PATIENT_ROLES = ("label", "site", "split")


def patients_from_names(samples: list[Sample], pattern: str) -> list[Sample]:
    """Fill blank patients with the pattern's first group, or else its whole match."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UsageError(
            f"--patient-pattern '{pattern}' is no regular expression: {error}."
        ) from None
    matches = [regex.search(sample.name) for sample in samples]
    if not any(matches):
        raise UsageError(
            f"--patient-pattern '{pattern}' matches no name, such as {samples[0].name}."
        )
    return [
        replace(sample, patient=match[min(regex.groups, 1)] or None)
        if match and sample.patient is None
        else sample
        for sample, match in zip(samples, matches, strict=True)
    ]


def open_patient_table(given: Path | DataFrame, columns: Columns) -> Table:
    headings = [name for role in ("patient", *PATIENT_ROLES) for name in columns.headings(role)]
    advice = "no column names the patients. Call it 'patient', or pass --patient-column."
    table = read_table(path_or_table(given, "DataFrame of patients"), headings, advice)
    if columns.find(table, "patient") is None:
        raise WsikitError(f"{table.path}: {advice}")
    return table


def join_patients(
    samples: list[Sample], table: Table, columns: Columns, findings: list[Finding]
) -> list[Sample]:
    """Give each sample its patient's label, site, split and other columns."""
    key_column = columns.find(table, "patient") or 0
    roles = {role: i for role in PATIENT_ROLES if (i := columns.find(table, role)) is not None}
    taken = {key_column, *roles.values()}
    others = [i for i, heading in enumerate(table.header) if heading and i not in taken]
    timing = columns.time or "time", columns.event or "event", *columns.usual
    keys = set(map(heading_key, timing if columns.chosen_task != "classification" else ()))
    decisive = [*roles.values(), *(i for i in others if heading_key(table.header[i]) in keys)]
    rows: dict[str, list[str]] = {}
    clashes = []
    for row in table.rows:
        first = rows.setdefault(label_key(row[key_column]), row)
        if row[key_column] and any(label_key(first[i]) != label_key(row[i]) for i in decisive):
            clashes.append(f"{row[key_column]} has two rows that differ")
    rows.pop("", None)

    joined = []
    for sample in samples:
        if (own := rows.get(label_key(sample.patient or ""))) is None:
            joined.append(sample)
            continue
        values = {role: getattr(sample, role) or own[i] or None for role, i in roles.items()}
        clashes += [
            f"{sample.title} has the {role} '{values[role]}', its patient '{own[i]}'"
            for role, i in roles.items()
            if own[i] and label_key(values[role] or "") != label_key(own[i])
        ]
        extra = {**{table.header[i]: own[i] for i in others}, **sample.extra}
        joined.append(replace(sample, extra=extra, **values))  # type: ignore[arg-type]

    listed = {label_key(sample.patient): sample.patient for sample in samples if sample.patient}
    if not listed.keys() & rows.keys():
        raise WsikitError(
            f"{table.path} shares no patient with the slides. Give the slide table a patient "
            f"column with ids such as '{table.rows[0][key_column]}', or pass --patient-pattern."
        )
    if clashes:
        findings.append(Finding("error", f"{table.path} is at odds. Correct:", tuple(clashes)))
    if absent := [name for key, name in listed.items() if key not in rows]:
        message = f"No row in {table.path} for {count(len(absent), 'patient')}."
        findings.append(Finding("warning", message, tuple(absent)))
    if idle := [row[key_column] for key, row in rows.items() if key not in listed]:
        message = f"No slide for {count(len(idle), 'patient')} of {table.path}."
        findings.append(Finding("note", message, tuple(idle)))
    return joined
