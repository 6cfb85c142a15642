"""Give each sample its score, or its time and event, as its label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import ClassMap, label_key
from wsikit.cohorts.outcomes import OutcomeColumns, as_label
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.events import read_events
from wsikit.cohorts.readers.numbers import is_missing, looks_numeric, read_numbers
from wsikit.cohorts.readers.tables import heading_key
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, suggest

_MANY_CLASSES = 10


def outcome_columns(samples: list[Sample], columns: Columns) -> OutcomeColumns | None:
    """The headings as the table spells them. `None` for classes."""
    known = {heading_key(heading): heading for sample in samples for heading in sample.extra}

    def find(role: str, usual: tuple[str, ...]) -> str:
        named = getattr(columns, role)
        for name in (named,) if named else (*usual, role):
            if heading_key(name) in known:
                return known[heading_key(name)]
        fault = f"no column '{named}'" if named else f"no column of {role}s. Pass --{role}-column"
        advice = suggest(named or role, list(known.values())) if known else ""
        raise UsageError(f"{samples[0].source} has {fault}. {advice}".strip())

    if columns.chosen_task == "survival":
        headings = find("time", columns.usual[:1]), find("event", columns.usual[1:])
        if heading_key(headings[0]) == heading_key(headings[1]):
            raise UsageError("--time-column and --event-column name the same column.")
        return OutcomeColumns("survival", headings, columns.clinical)
    if columns.chosen_task == "regression":
        usual = next((known[key] for key in map(heading_key, columns.usual) if key in known), None)
        if not (usual or any(sample.label for sample in samples)):
            raise UsageError(
                f"{samples[0].source} has no scores. Pass --label-column, or --patients if they "
                f"are in a patient table. Its columns: {', '.join(list(known.values())[:40])}."
            )
        return OutcomeColumns("regression", (columns.label or usual or "label",), columns.clinical)
    if columns.clinical:
        raise UsageError("--clinical goes with --task survival or --task regression.")
    return None


def with_outcomes(
    samples: list[Sample], outcome: OutcomeColumns, class_map: ClassMap, findings: list[Finding]
) -> list[Sample]:
    """The samples that have an outcome, with it as their label. Outlines have no part in it.

    The map applies to the score's cells, or to the event's.
    """
    heading, source = outcome.headings[-1], samples[0].source
    cells = _cells(samples, heading)
    findings += [Finding("warning", sentence) for sentence in class_map.unused(filter(None, cells))]
    mapped = {cell: class_map.apply(cell) for cell in set(cells)}
    if ignored := sum(mapped[cell] is None for cell in cells):
        findings.append(Finding("note", f"Left out {count(ignored, 'row')}, as asked."))
    rows = [(it, cell) for it, cell in zip(samples, cells, strict=True) if mapped[cell] is not None]
    texts = {cell: str(new) for cell, new in mapped.items() if new and not is_missing(str(new))}

    labels: list[str | None]
    if outcome.task == "regression":
        mend = "Mend them, or pass --map 'TEXT=NUMBER' or --ignore 'TEXT'."
        scores = read_numbers(texts.values(), f"{source}: the column '{heading}'", mend)
        labels = [as_label(scores[texts[cell]]) if cell in texts else None for _, cell in rows]
    else:
        events = read_events(texts, f"{source}: the event column '{heading}'", heading)
        labels = _timed(rows, events, outcome, findings)
    pairs = list(zip(rows, labels, strict=True))
    if blank := tuple(sample.title for (sample, _), label in pairs if label is None):
        what = " or no ".join(f"'{each}'" for each in outcome.headings)
        message = f"Left out {count(len(blank), 'input')} with no {what}."
        findings.append(Finding("warning", message, blank))
    kept = [replace(it, label=label, annotation=None) for (it, _), label in pairs if label]
    if outcome.task == "survival":
        findings += _patients_at_odds(kept)
    return kept


def advice_on_numbers(labels: Iterable[str], task: str | None) -> Iterator[Finding]:
    """For labels that are read as classes, unless the user said that they are classes."""
    known = {label_key(each) for each in labels if not is_missing(each)}
    if task or len(known) < 3 or not all(map(looks_numeric, known)):
        return
    message = (
        f"The labels are {len(known):,} different numbers, and each would be a class. To learn "
        "them as a score, pass --task regression, or for times to an event --task survival. "
        "--task classification keeps them as classes."
    )
    if len(known) <= _MANY_CLASSES:
        yield Finding("note", message)
    else:
        yield Finding("warning" if all(map(str.isdigit, known)) else "error", message)


def _cells(samples: list[Sample], heading: str) -> list[str]:
    """Tables may spell a heading differently. One that no table has to spare is the label's."""
    headings = {name for sample in samples for name in sample.extra}
    if not (names := [name for name in headings if heading_key(name) == heading_key(heading)]):
        return [sample.label or "" for sample in samples]
    return [next((it.extra[name] for name in names if name in it.extra), "") for it in samples]


def _timed(
    rows: list[tuple[Sample, str]],
    events: dict[str, bool],
    outcome: OutcomeColumns,
    findings: list[Finding],
) -> list[str | None]:
    heading, event_heading = outcome.headings
    where = f"{rows[0][0].source if rows else 'The data'}: the time column '{heading}'"
    cells = _cells([sample for sample, _ in rows], heading)
    mend = "Write the time from the start of follow-up, in one unit such as months."
    times = read_numbers((cell for cell in cells if not is_missing(cell)), where, mend)
    labels: list[str | None] = []
    negative, read, untimed, unmarked = [], Counter[str](), set(), set()
    for (sample, event), time in zip(rows, cells, strict=True):
        if event in events and time in times:
            labels.append(as_label(times[time], events[event]))
            negative += [f"{sample.title} has {time}"] * (times[time] < 0)
            read[event] += 1
        else:
            labels.append(None)
            untimed.add(events.get(event))
            unmarked |= {event} if time in times else set()
    if negative:
        message = f"{where} is negative for {count(len(negative), 'input')}. Mend or empty those."
        findings.append(Finding("error", message, tuple(negative)))
    timed = {events[cell] for cell in read}
    if lost := untimed - timed - {None}:
        whose = "with an event" if True in lost else "who are censored"
        message = (
            f"{where} is empty for all patients {whose}, and leaving them out would bias the "
            "result. Make one column with the time of the event, or else of the last follow-up."
        )
        findings.append(Finding("error", message))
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
    findings.append(Finding("note", f"Read the column '{event_heading}'.", tuple(readings)))
    return labels


def _patients_at_odds(samples: list[Sample]) -> Iterator[Finding]:
    outcomes: dict[str, dict[str | None, str]] = defaultdict(dict)
    for sample in samples:
        if sample.patient:
            outcomes[label_key(sample.patient)][sample.label] = sample.patient
    if odd := tuple(
        f"{min(own.values())} has {' and '.join(map(str, own))}"
        for own in outcomes.values()
        if len(own) > 1
    ):
        message = "A patient has one time and event, and these have several (+ marks censoring)."
        yield Finding("error", f"{message} Make their rows agree.", odd)
