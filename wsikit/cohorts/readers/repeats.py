"""Several rows about one file or one patient. They fill each other's blanks, and must agree."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import is_placeholder, label_key
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.tables import heading_key
from wsikit.cohorts.samples import Sample, other_headings
from wsikit.interface.messages import Option
from wsikit.slides.remote.paths import real_name

_ROLES = "label", "patient", "slide", "site", "split", "mpp"
_MUST_AGREE = "label", "patient", "site", "split", "mpp"
_PLUS = re.compile(r"\d?\++|\+/-")
_MINUS = re.compile(r"'?[-\u2013]")


def known_values(cells: Iterable[str]) -> list[str]:
    """Return the different values among the cells, without blanks and placeholders.

    Beside a `+`, as in the results of an immunostain, a `-` is the negative and no placeholder.
    """
    written = list(filter(None, cells))
    has_plus = any(map(_PLUS.fullmatch, written))
    values: dict[str, str] = {}
    for cell in written:
        if not is_placeholder(cell) or (has_plus and _MINUS.fullmatch(cell)):
            values.setdefault(label_key(cell), cell)
    return list(values.values())


def filled(cells: Sequence[str]) -> list[str]:
    """Return the cells with their blanks filled in, if the others hold just one value."""
    values = known_values(cells)
    if len(values) == 1:
        return values * len(cells)
    return list(cells)


def merged(cells: Sequence[str]) -> str:
    """Return one cell that stands for all of these. Values that differ are all kept."""
    values = sorted(known_values(cells))
    if values:
        return " | ".join(values)
    return max(cells, key=len)


def listed_values(values: Iterable[object]) -> str:
    """Return the values as a message shows them: `'a' and 'b'`."""
    return " and ".join(repr(value or "") for value in values)


def complete_file_rows(samples: list[Sample]) -> list[Sample]:
    """Fill the blanks of each row from the other rows that its table has for the same file."""
    rows_of_file = defaultdict(list)
    for index, sample in enumerate(samples):
        rows_of_file[sample.source, sample.path, sample.region, sample.annotation].append(index)
    completed = list(samples)
    for indices in rows_of_file.values():
        if len(indices) > 1:
            rows = _completed([samples[index] for index in indices])
            for index, row in zip(indices, rows, strict=True):
                completed[index] = row
    return completed


def _completed(rows: list[Sample]) -> list[Sample]:
    roles: dict[str, Any] = {}
    for role in _ROLES:
        stated = [getattr(row, role) for row in rows if getattr(row, role)]
        if role == "label":
            stated = known_values(stated)
        if len({label_key(str(value)) for value in stated}) == 1:
            roles[role] = stated[0]
    columns = {heading: filled(_cells(rows, heading)) for heading in other_headings(rows)}
    completed = []
    for index, row in enumerate(rows):
        extra = {heading: cells[index] for heading, cells in columns.items()}
        completed.append(replace(row, extra=extra, **roles))
    return completed


def merge_file_rows(
    samples: list[Sample], columns: Columns, findings: list[Finding]
) -> list[Sample]:
    """Return one sample for each file. Rows that differ in a column in use are an error."""
    real_paths = {path: real_name(path) for path in {sample.path for sample in samples}}
    rows_of_file = defaultdict(list)
    for sample in samples:
        rows_of_file[real_paths[sample.path], sample.region, sample.annotation].append(sample)
    kept, repeated, clashes = [], [], []
    for rows in rows_of_file.values():
        if len(rows) == 1:
            kept.append(rows[0])
            continue
        differences = _differences(rows, columns)
        if differences:
            clashes.append(f"{rows[0].title} has {', '.join(differences)}")
            kept.append(rows[0])
        else:
            repeated.append(rows[0].title)
            extra = {heading: merged(_cells(rows, heading)) for heading in other_headings(rows)}
            kept.append(replace(_completed(rows)[0], extra=extra))
    if clashes:
        message = (
            f"Rows disagree about {count(len(clashes), 'file')}. Keep one row for each, or choose "
            f"among them with {Option('where')}."
        )
        findings.append(Finding("error", message, tuple(clashes)))
    if repeated:
        message = f"Merged the rows of {count(len(repeated), 'file')} listed more than once."
        findings.append(Finding("note", message, tuple(repeated)))
    return kept


def _differences(rows: list[Sample], columns: Columns) -> list[str]:
    differences = []
    for role in _MUST_AGREE:
        stated = [getattr(row, role) for row in rows if getattr(row, role)]
        values = {label_key(str(value)): value for value in stated}
        if len(values) > 1:
            differences.append(f"the {role}s {listed_values(values.values())}")
    in_use = set(map(heading_key, columns.others_in_use))
    for heading in other_headings(rows):
        cells = known_values(_cells(rows, heading))
        if heading_key(heading) in in_use and len(cells) > 1:
            differences.append(f"{listed_values(cells)} under '{heading}'")
    return differences


def _cells(rows: list[Sample], heading: str) -> list[str]:
    return [row.extra.get(heading, "") for row in rows]
