"""The table of a comparison: each run's figures, and its paired difference from the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.cohorts.outcomes import OutcomeColumns
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.evaluation.handfuls import handfuls
from wsikit.evaluation.metrics import Answers, Estimate, paired_difference, resamplable, score
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.page import Evaluation
from wsikit.evaluation.report.wording import MAIN_FIGURES, NAMES, format_estimate
from wsikit.files.atomic import replacing
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.messages import with_flags

_UNDEFINED = Estimate(math.nan)


@dataclass(frozen=True)
class Scored:
    """As much of a run's predictions as a table needs, kept so that a rerun can skip the run."""

    predictions: Answers
    positive: str | None

    @staticmethod
    def save(path: Path, evaluation: Evaluation) -> None:
        answers, positive = evaluation.predictions, evaluation.metrics.get("positive_class")
        arrays: tuple[str, ...] = ("classes", "labels", "probabilities", "predicted", "units")
        stored: dict[str, Any] = {"cases": [ascii((it.name, it.region)) for it in answers.samples]}
        if isinstance(answers, Values):
            arrays = ("task", "values", "units")
            stored |= {"outcomes": [it.label for it in answers.samples], "alike": answers.cases}
        stored |= {name: getattr(answers, name) for name in (*arrays, "unit", "noun")}
        with replacing(path) as draft:
            np.savez_compressed(draft, positive=positive or "", **stored)

    @classmethod
    def load(cls, path: Path) -> "Scored":
        with np.load(path) as file:
            stored = dict(file)
        samples = [Sample(Path(case), case) for case in stored.pop("cases").tolist()]
        positive = str(stored.pop("positive")) or None
        nouns = {name: str(stored.pop(name)) for name in ("unit", "noun") if name in stored}
        answers: Answers
        if "task" in stored:
            pairs = zip(samples, stored["outcomes"].tolist(), strict=True)
            samples = [replace(sample, label=label) for sample, label in pairs]
            outcome = OutcomeColumns(stored["task"].item(), ("label",))
            answers = Values(samples, outcome, stored["values"], stored["units"], stored["alike"])
        else:
            answers = Predictions(samples, tuple(stored.pop("classes").tolist()), **stored)
        unit, noun = nouns.get("unit", answers.unit), nouns.get("noun", answers.noun)
        return cls(resamplable(replace(answers, unit=unit, noun=noun))[0], positive)


@dataclass(frozen=True)
class Standing:
    """One run on one set of data: a row of comparison.csv. `compare` has an example.

    Attributes
    ----------
    data, run : str
        `held out` or a test's name, and the run's name.
    figures, differences : dict of Estimate
        Each figure's `value`, `low` and `high`, and the same for this run minus `baseline`, on the
        same resamples of patients.
    report, note, failed
        The report's path under `out`, why a figure is missing, and whether that is an error.
    caution : str or None
        What there are few of, if the figures rest on a handful of patients or events.
    """

    data: str
    run: str
    samples: int | None = None
    figures: dict[str, Estimate] = field(default_factory=dict)
    baseline: str | None = None
    differences: dict[str, Estimate] = field(default_factory=dict)
    report: str | None = None
    note: str | None = None
    failed: bool = False
    caution: str | None = None


def rank(data: str, run: str, report: str, ours: Scored, baseline: tuple[str, Scored]) -> Standing:
    figures = score(ours.predictions, ours.positive).overall
    caution = " ".join(map(str, handfuls(ours.predictions, ours.positive))) or None
    standing = Standing(data, run, len(ours.predictions), figures, report=report, caution=caution)
    name, theirs = baseline
    if name == run:
        return replace(standing, note="the baseline")
    try:
        alike = ours.positive == theirs.positive
        gains = paired_difference(
            ours.predictions, theirs.predictions, ours.positive if alike else None
        )
    except UsageError:
        note = f"scored on other tiles than {name}, so not paired"
        return replace(standing, note=note)
    return replace(standing, baseline=name, differences=gains)


def write_table(path: Path, standings: Sequence[Standing]) -> None:
    def numbers(estimates: dict[str, Estimate], names: Sequence[str]) -> list[float | None]:
        values = (value for name in names for value in estimates.get(name, _UNDEFINED))
        return [None if math.isnan(value) else round(value, 6) for value in values]

    main = _main_figures(standings)
    others = [it for it in NAMES if it not in main and any(it in s.figures for s in standings)]
    names = [*main, *(f"{name}_difference" for name in main), *others]
    figures = [f"{name}{end}" for name in names for end in ("", "_low", "_high")]
    rows = [
        [
            *(each.data, each.run, each.samples),
            *numbers(each.figures, main),
            *numbers(each.differences, main),
            *numbers(each.figures, others),
            *(each.baseline, each.report, each.note and with_flags(each.note), each.caution),
        ]
        for each in standings
    ]
    headings = ["data", "run", "samples", *figures, "baseline", "report", "note", "caution"]
    write_csv(path, headings, rows)


def format_table(standings: Sequence[Standing]) -> str:
    """As a Markdown table, which also reads well in a terminal."""
    rows, main = [["Data", "Run"]], _main_figures(standings)
    rows[0] += [text for name in main for text in (NAMES[name], "Minus baseline")]
    for each in standings:
        cells = [
            format_estimate(estimates[name]) if estimates else ""
            for name in main
            for estimates in (each.figures, each.differences)
        ]
        rows.append([each.data, each.run, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    notes = [
        f"{each.run} ({each.data}): {with_flags(each.note)}" for each in standings if each.note
    ]
    cautions = dict.fromkeys(f"{row.data}: {row.caution}" for row in standings if row.caution)
    return "\n".join([*lines, "", *notes, *cautions])


def _main_figures(standings: Sequence[Standing]) -> tuple[str, ...]:
    """Those of the runs' task."""
    scored = {name for each in standings for name in each.figures}
    tasks = (names for names in MAIN_FIGURES.values() if names[0] in scored)
    return next(tasks, MAIN_FIGURES["classification"])
