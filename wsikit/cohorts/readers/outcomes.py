"""Give each sample its score, or its time and event, as its label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from scipy.stats import fisher_exact

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import ClassMap, label_key
from wsikit.cohorts.outcomes import OutcomeColumns, as_label
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.events import read_events
from wsikit.cohorts.readers.numbers import is_missing, looks_numeric, read_numbers
from wsikit.cohorts.readers.repeats import filled
from wsikit.cohorts.readers.tables import Table, heading_key
from wsikit.cohorts.samples import Sample, other_headings
from wsikit.errors import UsageError, suggest
from wsikit.interface.messages import Option

_MANY_CLASSES = 10
_HEADINGS_SHOWN = 40
_BY_CHANCE = 0.05
# Differences between the shares of the events and of the censored that lack a time. One below the
# first cannot move a figure, and one above the second does, even in a cohort too small for a test.
_SLIGHT_GAP = 0.05
_GROSS_GAP = 0.4


def outcome_columns(samples: list[Sample], columns: Columns) -> OutcomeColumns | None:
    """Return the outcome's headings as the table spells them, or `None` for classes."""
    options = columns.options
    usual = columns.outcome_headings
    if options.chosen_task == "survival":
        time = _survival_heading(samples, "time", options.time_column, usual[:1])
        event = _survival_heading(samples, "event", options.event_column, usual[1:])
        if heading_key(time) == heading_key(event):
            raise UsageError(
                f"{Option('time_column')} and {Option('event_column')} name the same column."
            )
        return OutcomeColumns("survival", (time, event), options.clinical)
    if options.chosen_task == "regression":
        found = _as_spelled(samples, usual)
        if not found and not any(sample.label for sample in samples):
            others = ", ".join(other_headings(samples)[:_HEADINGS_SHOWN])
            raise UsageError(
                f"{samples[0].source} has no scores. Pass {Option('label_column')}, or "
                f"{Option('patients')} if they are in a patient table. Its columns: {others}."
            )
        heading = options.label_column or found or "label"
        return OutcomeColumns("regression", (heading,), options.clinical)
    if options.clinical:
        raise UsageError(
            f"{Option('clinical')} goes with {Option('task', 'survival')} or "
            f"{Option('task', 'regression')}."
        )
    return None


def _as_spelled(samples: list[Sample], headings: Iterable[str]) -> str | None:
    """Return the first of these headings that the samples have, as their table spells it."""
    spelled = {heading_key(heading): heading for sample in samples for heading in sample.extra}
    for heading in headings:
        if heading_key(heading) in spelled:
            return spelled[heading_key(heading)]
    return None


def _survival_heading(
    samples: list[Sample], role: str, named: str | None, usual: tuple[str, ...]
) -> str:
    """Return the heading of the `time` or the `event`: the one named, or else a usual one."""
    found = _as_spelled(samples, [named] if named else [*usual, role])
    if found:
        return found
    fault = f"no column '{named}'"
    if not named:
        fault = f"no column of {role}s. Pass {Option(f'{role}_column')}"
    others = other_headings(samples)
    advice = suggest(named or role, others) if others else ""
    raise UsageError(f"{samples[0].source} has {fault}. {advice}".strip())


def with_outcomes(
    samples: list[Sample],
    patients: Table | None,
    outcome: OutcomeColumns,
    class_map: ClassMap,
    findings: list[Finding],
) -> list[Sample]:
    """Return the samples that have an outcome, with it as their label. Outlines have no part in it.

    The map applies to the score's cells, or to the event's.
    """
    heading = outcome.headings[-1]
    source = _table_with(heading, samples, patients)
    if outcome.task == "survival":
        cells = _patients_cells(samples, heading)
    else:
        cells = _cells(samples, heading)
    findings += [
        Finding("warning", sentence, private=True)
        for sentence in class_map.unused(filter(None, cells))
    ]
    mapped = {cell: class_map.apply(cell) for cell in set(cells)}
    ignored = tuple(samples[row].title for row, cell in enumerate(cells) if mapped[cell] is None)
    if ignored:
        message = f"Left out {count(len(ignored), 'row')}, as asked."
        findings.append(Finding("note", message, ignored))
    all_rows = zip(samples, cells, strict=True)
    rows = [(sample, cell) for sample, cell in all_rows if mapped[cell] is not None]
    texts = {cell: str(new) for cell, new in mapped.items() if new and not is_missing(str(new))}

    labels: list[str | None]
    if outcome.task == "regression":
        mend = f"Mend them, or pass {Option('map', 'TEXT=NUMBER')} or {Option('ignore', 'TEXT')}."
        scores = read_numbers(texts.values(), f"{source}: the column '{heading}'", mend)
        labels = [as_label(scores[texts[cell]]) if cell in texts else None for _, cell in rows]
    else:
        events = read_events(texts, f"{source}: the event column '{heading}'", heading)
        time_source = _table_with(outcome.headings[0], samples, patients)
        labels = _timed(rows, events, outcome, time_source, findings)
    kept = []
    blank = []
    for (sample, _), label in zip(rows, labels, strict=True):
        if label is None:
            blank.append(sample.title)
        else:
            kept.append(replace(sample, label=label, annotation=None))
    if blank:
        what = " or no ".join(f"'{name}'" for name in outcome.headings)
        message = f"Left out {count(len(blank), 'input')} with no {what}."
        findings.append(Finding("warning", message, tuple(blank), private=True))
    if outcome.task == "survival":
        findings += _patients_at_odds(kept)
    return kept


def advice_on_numbers(labels: Iterable[str], task: str | None) -> Iterator[Finding]:
    """Point out labels that are all numbers, unless the user said that they are classes."""
    known = {label_key(label) for label in labels if not is_missing(label)}
    if task or len(known) < 3 or not all(map(looks_numeric, known)):
        return
    message = (
        f"The labels are {len(known):,} different numbers, and each would be a class. To learn "
        f"them as a score, pass {Option('task', 'regression')}, or for times to an event "
        f"{Option('task', 'survival')}. {Option('task', 'classification')} keeps them as classes."
    )
    if len(known) <= _MANY_CLASSES:
        yield Finding("note", message)
    else:
        yield Finding("warning" if all(map(str.isdigit, known)) else "error", message)


def _table_with(heading: str, samples: list[Sample], patients: Table | None) -> str:
    """Return the name of the table that has the column, for a message."""
    if patients and heading_key(heading) in map(heading_key, patients.header):
        return str(patients.path)
    return samples[0].source


def _cells(samples: list[Sample], heading: str) -> list[str]:
    """Return a column's cells in any spelling of its heading, or else the labels.

    A heading that is not among the other columns is that of the label.
    """
    key = heading_key(heading)
    spellings = [name for name in other_headings(samples) if heading_key(name) == key]
    if not spellings:
        return [sample.label or "" for sample in samples]
    return [sample.first_filled(spellings) for sample in samples]


def _patients_cells(samples: list[Sample], heading: str) -> list[str]:
    """Return the column with blanks filled from the patient's other rows, as survival is theirs."""
    cells = _cells(samples, heading)
    rows_of_patient = defaultdict(list)
    for row, sample in enumerate(samples):
        if sample.patient:
            rows_of_patient[sample.source, label_key(sample.patient)].append(row)
    for rows in rows_of_patient.values():
        for row, cell in zip(rows, filled([cells[row] for row in rows]), strict=True):
            cells[row] = cell
    return cells


def _times_follow_events(
    where: str, timed: dict[bool, set[str]], untimed: dict[bool, set[str]]
) -> Finding | None:
    """Return an error if a missing time is likelier with an event than without, or the reverse.

    Both arguments hold the patients with an event under `True`, and the censored under `False`.
    """
    missing = {event: len(untimed[event]) for event in (True, False)}
    total = {event: len(timed[event]) + missing[event] for event in (True, False)}
    share = {event: missing[event] / max(total[event], 1) for event in (True, False)}
    worse = share[True] >= share[False]
    gap = abs(share[True] - share[False])
    mend = "Make one column with the time of the event, or else of the last follow-up."
    if share[worse] == 1:
        whose = "with an event" if worse else "who are censored"
        fault = f"all patients {whose}"
    else:
        table = [[missing[event], len(timed[event])] for event in (True, False)]
        is_gross = gap >= _GROSS_GAP and missing[worse] > 1
        if not all(total.values()) or gap < _SLIGHT_GAP:
            return None
        if not is_gross and fisher_exact(table).pvalue >= _BY_CHANCE:
            return None
        fault = (
            f"{missing[True]:,} of {count(total[True], 'patient')} with an event and "
            f"{missing[False]:,} of {total[False]:,} who are censored"
        )
    message = f"{where} is empty for {fault}, and leaving them out would bias the result. {mend}"
    return Finding("error", message, tuple(sorted(untimed[worse])))


def _timed(
    rows: list[tuple[Sample, str]],
    events: dict[str, bool],
    outcome: OutcomeColumns,
    source: str,
    findings: list[Finding],
) -> list[str | None]:
    """Return each row's label of time and event, or `None` if it lacks either."""
    heading, event_heading = outcome.headings
    where = f"{source}: the time column '{heading}'"
    cells = _patients_cells([sample for sample, _ in rows], heading)
    mend = "Write the time from the start of follow-up, in one unit such as months."
    times = read_numbers((cell for cell in cells if not is_missing(cell)), where, mend)
    labels: list[str | None] = []
    negative = []
    read: Counter[str] = Counter()
    unmarked = set()
    with_time: dict[bool, set[str]] = {True: set(), False: set()}
    without_time: dict[bool, set[str]] = {True: set(), False: set()}
    for (sample, event), time in zip(rows, cells, strict=True):
        if event in events:
            patients = with_time if time in times else without_time
            patients[events[event]].add(sample.patient or sample.slide or sample.name)
        if event in events and time in times:
            labels.append(as_label(times[time], events[event]))
            if times[time] < 0:
                negative.append(f"{sample.title} has {time}")
            read[event] += 1
        else:
            labels.append(None)
            if time in times:
                unmarked.add(event)
    if negative:
        message = f"{where} is negative for {count(len(negative), 'input')}. Mend or empty those."
        findings.append(Finding("error", message, tuple(negative)))
    timed = {events[cell] for cell in read}
    bias = _times_follow_events(where, with_time, without_time)
    if bias:
        findings.append(bias)
    elif read and True not in timed:
        message = f"No patient has an event in the column '{event_heading}', so none can be ranked."
        findings.append(Finding("error", message))
    elif unmarked and timed == {True}:
        message = (
            f"The event column '{event_heading}' is ambiguous: it marks no one as censored, and "
            f"has '{min(unmarked)}' for some who have a time. Leaving those out would bias the "
            "result. Write 0 for the censored, and empty the time where the outcome is unknown."
        )
        findings.append(Finding("error", message))
    readings = (
        f"'{cell}' as {'an event' if events[cell] else 'censored'} in {count(rows, 'row')}"
        for cell, rows in sorted(read.items())
    )
    if not bias and (without_time[True] or without_time[False]):
        message = (
            f"The time is missing for {count(len(without_time[True]), 'patient')} with an event, "
            f"and for {len(without_time[False]):,} who are censored."
        )
        findings.append(Finding("note", message))
    findings.append(Finding("note", f"Read the column '{event_heading}'.", tuple(readings)))
    return labels


def _patients_at_odds(samples: list[Sample]) -> Iterator[Finding]:
    outcomes: dict[str, dict[str | None, str]] = defaultdict(dict)
    for sample in samples:
        if sample.patient:
            outcomes[label_key(sample.patient)][sample.label] = sample.patient
    odd = []
    for names_by_label in outcomes.values():
        if len(names_by_label) > 1:
            labels = " and ".join(map(str, names_by_label))
            odd.append(f"{min(names_by_label.values())} has {labels}")
    if odd:
        message = "A patient has one time and event, and these have several (+ marks censoring)."
        yield Finding("error", f"{message} Make their rows agree.", tuple(odd))
