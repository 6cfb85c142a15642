"""Each sample's verdict by a rule, from its tiles' scores in memory or in a stored result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.errors import WsikitError
from wsikit.interface.messages import Option, template_of
from wsikit.pipeline.summary import Row
from wsikit.results.header import Verdict
from wsikit.results.rules import Rule
from wsikit.results.store import Result, as_one_bag
from wsikit.results.table import TileTable


class SlideVerdict(Verdict):
    """Comes with the slide's area per tissue class, by which its patient may be labelled."""

    areas: list[float]


def stored_slides(
    cohort: Cohort, rows: Sequence[Row], skip: bool
) -> tuple[Cohort, list[TileTable]]:
    """From what `classify` made of the samples. Keeps the slides that can have a label.

    A model that learnt from patients' bags is scored on such bags.
    """
    findings = list(cohort.findings)
    if failed := tuple(f"{row.title}: {template_of(row.error)}" for row in rows if row.went_wrong):
        what = f"{count(len(failed), 'slide')} that could not be classified"
        if not skip:
            mend = (
                f"Mend them, or pass {Option('skip_unreadable', True)}. Finished slides are kept."
            )
            raise WsikitError(str(Finding("error", f"Found {what}. {mend}", failed)))
        findings.append(Finding("warning", f"Left out {what}.", failed))
    if blank := tuple(row.title for row in rows if row.status == "no_tissue"):
        message = f"Left out {count(len(blank), 'slide')} with no tissue."
        findings.append(Finding("warning", message, blank))
    good = np.flatnonzero([row.status == "ok" for row in rows])
    if not len(good):
        raise WsikitError(f"No slide is left to score. {findings[-1]}")
    results = [rows[index].open() for index in good.tolist()]
    cohort = replace(cohort.select(good), findings=findings)
    if results[0].header.bag and (cohort := cohort.by_patient()).merged is not None:
        results = [as_one_bag([results[at] for at in bag]) for bag in cohort.bags]
    return cohort, list(results)


def verdicts(tables: Sequence[TileTable], rule: Rule) -> list[Verdict]:
    """A stored result is opened anew, so that a cohort's tiles are never all held at once."""
    return [
        _slide_verdict(Result(it.path, it.header), rule)
        if isinstance(it, Result)
        else _of(it, rule)
        for it in tables
    ]


def _of(table: TileTable, rule: Rule) -> Verdict:
    if (verdict := table.judge(str(rule))) is None:
        raise WsikitError(f"{table.header.source.name} shows no tissue. Leave it out.")
    return verdict


def _slide_verdict(result: Result, rule: Rule) -> Verdict:
    card, areas = result.card, result.areas
    tissue = [0 if name in card.non_tissue_classes else areas.get(name, 0) for name in card.classes]
    return SlideVerdict(**dict(_of(result, rule)), areas=tissue)
