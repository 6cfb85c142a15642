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
    """A verdict with the slide's area per tissue class, by which its patient may be labelled."""

    areas: list[float]


def stored_slides(
    cohort: Cohort, rows: Sequence[Row], skip_unreadable: bool
) -> tuple[Cohort, list[TileTable]]:
    """Return the slides that `classify` could label, with their results, from its `rows`.

    The user's marks are left out, since it is the model that is scored. A model that learnt from
    patients' bags is scored on such bags.
    """
    rows = [_without_marks(row) for row in rows]
    findings = list(cohort.findings)
    failed = tuple(f"{row.title}: {template_of(row.error)}" for row in rows if row.went_wrong)
    if failed:
        what = f"{count(len(failed), 'slide')} that could not be classified"
        if not skip_unreadable:
            mend = (
                f"Mend them, or pass {Option('skip_unreadable', True)}. Finished slides are kept."
            )
            raise WsikitError(str(Finding("error", f"Found {what}. {mend}", failed)))
        findings.append(Finding("warning", f"Left out {what}.", failed))
    blank = tuple(row.title for row in rows if row.status == "no_tissue")
    if blank:
        message = f"Left out {count(len(blank), 'slide')} with no tissue."
        findings.append(Finding("warning", message, blank))
    good = np.flatnonzero([row.status == "ok" for row in rows])
    if not len(good):
        raise WsikitError(f"No slide is left to score. {findings[-1]}")
    labelled = [rows[index] for index in good.tolist()]
    results = [Result(row.result, row.header) for row in labelled if row.result and row.header]
    cohort = replace(cohort.select(good), findings=findings)
    if results[0].header.bag:
        cohort = cohort.by_patient()
        if cohort.merged is not None:
            results = [as_one_bag([results[index] for index in bag]) for bag in cohort.bags]
    return cohort, list(results)


def _without_marks(row: Row) -> Row:
    if row.header is None or row.header.marks_digest is None:
        return row
    return replace(row, header=row.open().unmarked.header)


def verdicts(tables: Sequence[TileTable], rule: Rule) -> list[Verdict]:
    """Return the rule's verdict on each sample's tiles."""
    judged = []
    for table in tables:
        if isinstance(table, Result):
            # It is opened anew, so that a cohort's tiles are never all held at once.
            judged.append(_slide_verdict(Result(table.path, table.header), rule))
        else:
            judged.append(_verdict(table, rule))
    return judged


def _verdict(table: TileTable, rule: Rule) -> Verdict:
    verdict = table.judge(str(rule))
    if verdict is None:
        raise WsikitError(f"{table.header.source.name} shows no tissue. Leave it out.")
    return verdict


def _slide_verdict(result: Result, rule: Rule) -> Verdict:
    card = result.card
    areas = result.areas
    tissue = [0 if name in card.non_tissue_classes else areas.get(name, 0) for name in card.classes]
    return SlideVerdict(**dict(_verdict(result, rule)), areas=tissue)
