"""Read times and events as labs write them, and refuse the gaps that would bias a result."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from scipy.stats import fisher_exact

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import label_key
from wsikit.cohorts.outcomes import OutcomeColumns, as_label
from wsikit.cohorts.readers.numbers import is_missing, read_numbers
from wsikit.cohorts.readers.tables import heading_key
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option

_EVENTS = {
    True: {"event", "dead", "deceased", "died", "death", "expired", "dead with tumor"}
    | {"recurred", "recurrence", "relapse", "relapsed", "progressed", "progression"}
    | {"recurred/progressed", "uncensored"},
    False: {"censored", "no event", "alive", "living", "lost to follow up", "diseasefree"}
    | {"disease free", "no recurrence", "no relapse", "no progression"},
}
_CELLS_SHOWN = 8
_FLAGS = {True: {"1", "true", "t", "yes", "y"}, False: {"0", "false", "f", "no", "n"}}
# Under such a heading, 1 means an event in some tables and none in others.
_EITHER_WAY = re.compile(r"cens(?!us)|cnsr|alive|living|survived|survivor|(free|survival)$")

_BY_CHANCE = 0.05
# Differences between the shares of the events and of the censored that lack a time. One below the
# first cannot move a figure, and one above the second does, even in a cohort too small for a test.
_SLIGHT_GAP = 0.05
_GROSS_GAP = 0.4
# Real follow-up is 0 for a few patients in a hundred. This share means blanks filled with 0.
_MOST_ZERO_SHARE = 0.25
_MOST_UNMARKED_SHARE = 0.2
# So few patients show no pattern, whatever their share.
_FEW = 2
_ONE_TIME_COLUMN = "Make one column with the time of the event, or else of the last follow-up."


def read_events(texts: dict[str, str], where: str, heading: str) -> dict[str, bool]:
    """Return whether each cell is an event. `texts` gives each as the user's map left it."""
    meanings = {cell: _meaning(text, heading) for cell, text in texts.items()}
    unclear = sorted(cell for cell, event in meanings.items() if event is None)
    joined = [cell for cell in unclear if " | " in cell]
    if joined:
        raise WsikitError(
            f"{where} has '{joined[0]:.40}' in the rows of one patient. Keep each patient's last "
            f"row, or choose among them with {Option('where')}."
        )
    if unclear:
        shown = ", ".join(f"'{cell:.40}'" for cell in sorted(meanings)[:_CELLS_SHOWN])
        raise WsikitError(
            f"{where} is ambiguous: '{unclear[-1]:.40}' could mean an event or none. It holds "
            f"{shown}. Say what each means, with {Option('map', 'VALUE=event')} or "
            f"{Option('map', 'VALUE=censored')}, or leave its rows out with "
            f"{Option('ignore', 'VALUE')}."
        )
    # In a column of 1 and 2, or of 0, 1 and 2, the 1 is in doubt too.
    is_recoded = any(cell != text and label_key(cell).isdigit() for cell, text in texts.items())
    has_one_and_two = {"1", "2"} <= set(map(label_key, texts))
    if is_recoded and has_one_and_two and "1" in texts.values():
        raise WsikitError(
            f"{where} is ambiguous: beside a 2, '1' could mean an event or none. Pass "
            f"{Option('map', '1=event')} or {Option('map', '1=censored')}."
        )
    return {cell: bool(event) for cell, event in meanings.items()}


def _meaning(text: str, heading: str) -> bool | None:
    """Return whether a cell such as `1`, `Dead` or `1:DECEASED` is an event, if that is clear."""
    if text.startswith("-"):
        return None
    spaced = re.sub("[-_]", " ", label_key(text))
    code, _, words = map(str.strip, spaced.partition(":"))
    by_words = {event for event, known in _EVENTS.items() if (words or code) in known}
    by_code = {event for event, known in _FLAGS.items() if code in known}
    if not by_words and _EITHER_WAY.search(heading_key(heading)):
        return None
    meanings = by_words | by_code
    return meanings.pop() if len(meanings) == 1 else None


@dataclass
class _Patients:
    """The patients who have an event, or those who are censored, by what their time is."""

    whose: str
    timed: set[str] = field(default_factory=set)
    untimed: set[str] = field(default_factory=set)
    at_zero: set[str] = field(default_factory=set)
    """Those of the `timed` whose time is 0."""

    def __len__(self) -> int:
        return len(self.timed) + len(self.untimed)

    @property
    def untimed_share(self) -> float:
        return len(self.untimed) / max(len(self), 1)


def survival_labels(
    rows: list[tuple[Sample, str, str]],
    events: dict[str, bool],
    outcome: OutcomeColumns,
    source: str,
    findings: list[Finding],
) -> list[str | None]:
    """Return the label of each (sample, event cell, time cell), or `None` if it lacks either."""
    time_heading, event_heading = outcome.headings
    where = f"{source}: the time column '{time_heading}'"
    mend = "Write the time from the start of follow-up, in one unit such as months."
    times = read_numbers((time for _, _, time in rows if not is_missing(time)), where, mend)
    with_event = _Patients("with an event")
    censored = _Patients("who are censored")
    unmarked = {}
    labels: list[str | None] = []
    negative = []
    rows_by_cell: Counter[str] = Counter()
    for sample, event, time in rows:
        patient = sample.patient or sample.slide or sample.name
        group = with_event if events.get(event) else censored
        label = None
        if event in events and time in times:
            label = as_label(times[time], events[event])
            rows_by_cell[event] += 1
            group.timed.add(patient)
            if times[time] == 0:
                group.at_zero.add(patient)
            elif times[time] < 0:
                negative.append(f"{sample.title} has {time}")
        elif event in events:
            group.untimed.add(patient)
        elif time in times:
            unmarked[patient] = event
        labels.append(label)

    if negative:
        message = f"{where} is negative for {count(len(negative), 'input')}. Mend or empty those."
        findings.append(Finding("error", message, tuple(negative)))
    bias = _missing_times_bias(where, with_event, censored)
    bias = bias or _zero_times_bias(where, with_event, censored)
    bias = bias or _missing_events_bias(event_heading, with_event, censored, unmarked)
    if bias:
        findings.append(bias)
    elif with_event.untimed or censored.untimed:
        message = (
            f"The time is missing for {count(len(with_event.untimed), 'patient')} with an event, "
            f"and for {len(censored.untimed):,} who are censored."
        )
        findings.append(Finding("note", message))
    readings = []
    for cell, row_count in sorted(rows_by_cell.items()):
        meaning = "an event" if events[cell] else "censored"
        readings.append(f"'{cell}' as {meaning} in {count(row_count, 'row')}")
    findings.append(Finding("note", f"Read the column '{event_heading}'.", tuple(readings)))
    return labels


def _missing_times_bias(where: str, with_event: _Patients, censored: _Patients) -> Finding | None:
    """Return an error if a missing time is likelier with an event than without, or the reverse."""
    worse = max(with_event, censored, key=lambda group: group.untimed_share)
    gap = abs(with_event.untimed_share - censored.untimed_share)
    if worse.untimed_share == 1:
        fault = f"all patients {worse.whose}"
    else:
        if not len(with_event) or not len(censored) or gap < _SLIGHT_GAP:
            return None
        is_gross = gap >= _GROSS_GAP and len(worse.untimed) > 1
        table = [[len(group.untimed), len(group.timed)] for group in (with_event, censored)]
        if not is_gross and fisher_exact(table).pvalue >= _BY_CHANCE:
            return None
        fault = (
            f"{len(with_event.untimed):,} of {count(len(with_event), 'patient')} with an event "
            f"and {len(censored.untimed):,} of {len(censored):,} who are censored"
        )
    message = f"{where} is empty for {fault}, and leaving them out would bias the result."
    return Finding("error", f"{message} {_ONE_TIME_COLUMN}", tuple(sorted(worse.untimed)))


def _zero_times_bias(where: str, with_event: _Patients, censored: _Patients) -> Finding | None:
    """Return an error if so many times are 0 that they must stand for missing ones."""
    for group in (with_event, censored):
        zeros = len(group.at_zero)
        if zeros > max(_FEW, _MOST_ZERO_SHARE * len(group.timed)):
            message = (
                f"{where} is 0 for {zeros:,} of {count(len(group.timed), 'patient')} "
                f"{group.whose}, as if blanks had been filled with 0. {_ONE_TIME_COLUMN} If the "
                "times were rounded down, write them in a finer unit."
            )
            return Finding("error", message, tuple(sorted(group.at_zero)))
    return None


def _missing_events_bias(
    heading: str, with_event: _Patients, censored: _Patients, unmarked: dict[str, str]
) -> Finding | None:
    """Return an error if no one has an event, or if blank events seem to stand for one answer.

    `unmarked` has the event's cell of each patient who has a time and no event.
    """
    if censored.timed and not with_event.timed:
        message = f"No patient has an event in the column '{heading}', so none can be ranked."
        return Finding("error", message)
    if not unmarked or not with_event.timed:
        return None
    marked = len(with_event.timed) + len(censored.timed)
    are_many = len(unmarked) > max(_FEW, _MOST_UNMARKED_SHARE * (marked + len(unmarked)))
    outnumber_a_group = len(unmarked) > min(len(with_event.timed), len(censored.timed))
    if censored.timed and not (are_many and outnumber_a_group):
        return None
    marks = count(len(censored.timed), "patient") if censored.timed else "no one"
    message = (
        f"The event column '{heading}' is ambiguous: it marks {marks} as censored, and has "
        f"'{min(unmarked.values())}' for some who have a time. Leaving those out "
        "would bias the result. Write 0 for the censored, and empty the time where the outcome "
        "is unknown."
    )
    return Finding("error", message, tuple(sorted(unmarked)))


def patients_at_odds(samples: list[Sample]) -> Iterator[Finding]:
    """Report the patients whose rows differ in their time or their event."""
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
