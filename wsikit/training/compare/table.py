"""The table of a comparison: each run's figures, and its paired difference from the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from wsikit.atomic import replacing
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.evaluation.metrics import Estimate, paired_difference, resamplable, score
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.page import Evaluation
from wsikit.evaluation.report.wording import MAIN_FIGURES, NAMES, OF_VALUES, format_estimate
from wsikit.spreadsheet import write_csv

_MAIN = MAIN_FIGURES["classification"]
_UNDEFINED = Estimate(math.nan)


@dataclass(frozen=True)
class Scored:
    """As much of a run's predictions as a table needs, kept so that a rerun can skip the run."""

    predictions: Predictions
    positive: str | None

    @staticmethod
    def save(path: Path, evaluation: Evaluation) -> None:
        predictions, positive = evaluation.predictions, evaluation.metrics.positive_class
        cases = [ascii((each.name, each.region)) for each in predictions.samples]
        arrays = ("classes", "labels", "probabilities", "predicted", "units")
        with replacing(path) as draft:
            stored = {name: getattr(predictions, name) for name in arrays}
            np.savez_compressed(draft, cases=cases, positive=positive or "", **stored)

    @classmethod
    def load(cls, path: Path) -> "Scored":
        with np.load(path) as file:
            stored = dict(file)
        samples = [Sample(Path(case), case) for case in stored.pop("cases").tolist()]
        classes, positive = tuple(stored.pop("classes").tolist()), str(stored.pop("positive"))
        return cls(resamplable(Predictions(samples, classes, **stored))[0], positive or None)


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


def rank(data: str, run: str, report: str, ours: Scored, baseline: tuple[str, Scored]) -> Standing:
    figures, size = score(ours.predictions, ours.positive).overall, len(ours.predictions)
    name, theirs = baseline
    if name == run:
        return Standing(data, run, size, figures, report=report, note="the baseline")
    try:
        alike = ours.positive == theirs.positive
        gains = paired_difference(
            ours.predictions, theirs.predictions, ours.positive if alike else None
        )
    except UsageError:
        note = f"scored on other tiles than {name}, so not paired"
        return Standing(data, run, size, figures, report=report, note=note)
    return Standing(data, run, size, figures, name, gains, report)


def write_table(path: Path, standings: Sequence[Standing]) -> None:
    def numbers(estimates: dict[str, Estimate], names: Sequence[str]) -> list[float | None]:
        values = (value for name in names for value in estimates.get(name, _UNDEFINED))
        return [None if math.isnan(value) else round(value, 6) for value in values]

    others = [name for name in NAMES if name not in (*_MAIN, *OF_VALUES)]
    names = [*_MAIN, *(f"{name}_difference" for name in _MAIN), *others]
    figures = [f"{name}{end}" for name in names for end in ("", "_low", "_high")]
    rows = [
        [
            *(each.data, each.run, each.samples),
            *numbers(each.figures, _MAIN),
            *numbers(each.differences, _MAIN),
            *numbers(each.figures, others),
            *(each.baseline, each.report, each.note),
        ]
        for each in standings
    ]
    write_csv(path, ["data", "run", "samples", *figures, "baseline", "report", "note"], rows)


def format_table(standings: Sequence[Standing]) -> str:
    """As a Markdown table, which also reads well in a terminal."""
    rows = [["Data", "Run"]]
    rows[0] += [text for name in _MAIN for text in (NAMES[name], "Minus baseline")]
    for each in standings:
        cells = [
            format_estimate(estimates[name]) if estimates else ""
            for name in _MAIN
            for estimates in (each.figures, each.differences)
        ]
        rows.append([each.data, each.run, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    notes = [f"{each.run} ({each.data}): {each.note}" for each in standings if each.note]
    return "\n".join([*lines, "", *notes])
