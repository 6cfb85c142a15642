"""Keep the rows that the option `where` asks for."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase

from wsikit.cohorts.labels import label_key
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.tables import heading_key
from wsikit.cohorts.samples import Sample, other_headings
from wsikit.errors import UsageError, suggest
from wsikit.interface.messages import Option

_ROLES = "slide", "path", "patient", "label", "site", "split"
_CELLS_SHOWN = 4
_REGEX_SIGNS = re.compile(r"[|^$\\+(\[]|\.[*?]")


def rows_where(samples: list[Sample], columns: Columns) -> set[int]:
    """Return the indices of the rows that match in every column named, by any of its patterns."""
    matches: dict[str, set[int]] = defaultdict(set)
    for condition in columns.options.where:
        heading, _, pattern = (part.strip() for part in condition.partition("="))
        if not heading or "=" not in condition:
            raise UsageError(
                f"{Option('where')} takes COLUMN=PATTERN, such as 'slide_id=*-DX*', not "
                f"'{condition}'."
            )
        cells, are_names = _cells(samples, heading, columns)
        matches[heading_key(heading)] |= _matching(cells, pattern, are_names)
    if not matches:
        return set(range(len(samples)))
    kept = set.intersection(*matches.values())
    if not kept:
        unmatched = [name for name in columns.filtered if not matches[heading_key(name)]]
        heading = unmatched[-1] if unmatched else columns.filtered[0]
        cells, _ = _cells(samples, heading, columns)
        usual = ", ".join(repr(cell) for cell, _ in Counter(cells).most_common(_CELLS_SHOWN))
        raise UsageError(
            f"{Option('where', ' '.join(columns.options.where))} keeps no row. '{heading}' holds "
            f"{usual}. In a pattern, * stands for any text."
        )
    return kept


def _matching(cells: list[str], pattern: str, are_names: bool) -> set[int]:
    """Return the rows that match a pattern with `*`, or else a regular expression.

    A whole cell must match, since `I` is part of `II`. A file's name may match in part.
    """
    wanted = label_key(pattern)
    keys = map(label_key, cells)
    found = {row for row, key in enumerate(keys) if key == wanted or fnmatchcase(key, wanted)}
    if not found and pattern and (are_names or _REGEX_SIGNS.search(pattern)):
        with suppress(re.error):
            regex = re.compile(pattern, re.IGNORECASE)
            test = regex.search if are_names else regex.fullmatch
            return {row for row, cell in enumerate(cells) if test(cell)}
    return found


def _cells(samples: list[Sample], heading: str, columns: Columns) -> tuple[list[str], bool]:
    """Return each sample's text under the heading, and whether those are the names of files."""
    key = heading_key(heading)
    others = other_headings(samples)
    spellings = [name for name in others if heading_key(name) == key]
    if spellings:
        return [sample.first_filled(spellings) for sample in samples], False
    for role in _ROLES:
        attribute = "name" if role == "path" else role
        cells = [getattr(sample, attribute) or "" for sample in samples]
        if any(cells) and key in (role, *map(heading_key, columns.headings(role))):
            return cells, role in ("slide", "path")
    advice = suggest(heading, ["path", *others])
    raise UsageError(f"{Option('where')}: {samples[0].source} has no column '{heading}'. {advice}")
