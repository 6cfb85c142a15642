"""Run models over a cohort, so that any rule can then label each sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.models.card import ModelCard
from wsikit.models.ensemble import class_order
from wsikit.models.loading import Model
from wsikit.pipeline.predict import predict_plans
from wsikit.pipeline.summary import Row
from wsikit.planning.options import Cutting
from wsikit.planning.planner import Plan, plan_samples
from wsikit.progress import Progress
from wsikit.results.aggregation import aggregate
from wsikit.results.header import Verdict
from wsikit.results.rules import Rule

Judge = Callable[[Rule], Verdict]


class SlideVerdict(Verdict):
    """Comes with the slide's area per tissue class, by which its patient may be labelled."""

    areas: list[float]


def judge_images(
    cohort: Cohort,
    models: Sequence[Model],
    card: ModelCard,
    cutting: Cutting,
    compute: Compute,
    progress: Progress,
) -> list[Judge]:
    """In this process, and with nothing stored: a result per tile would cost more than the tile."""
    plans = [plan_samples(cohort.samples, model, cutting, progress) for model in models]
    votes = [
        [each[:, class_order(model, card)] for each in predict_plans(own, model, compute, progress)]
        for model, own in zip(models, plans, strict=True)
    ]

    def judge(plan: Plan, probabilities: np.ndarray, rule: Rule) -> Verdict:
        return aggregate(rule, card, probabilities, plan.grid, plan.box, plan.slide_mpp)

    return [
        partial(judge, plan, np.mean(each, axis=0))
        for plan, *each in zip(plans[0], *votes, strict=True)
    ]


def judge_results(cohort: Cohort, rows: Sequence[Row], skip: bool) -> tuple[Cohort, list[Judge]]:
    """From what `classify` made of the samples. Keeps the slides that can have a label."""
    findings = list(cohort.findings)
    if failed := tuple(f"{row.title}: {row.error}" for row in rows if row.went_wrong):
        what = f"{count(len(failed), 'slide')} that could not be classified"
        if not skip:
            mend = "Mend them, or pass --skip-unreadable. Finished slides are kept."
            raise WsikitError(str(Finding("error", f"Found {what}. {mend}", failed)))
        findings.append(Finding("warning", f"Left out {what}.", failed))
    if blank := tuple(row.title for row in rows if row.status == "no_tissue"):
        message = f"Left out {count(len(blank), 'slide')} with no tissue."
        findings.append(Finding("warning", message, blank))
    good = np.flatnonzero([row.status == "ok" for row in rows])
    if not len(good):
        raise WsikitError(f"No slide is left to score. {findings[-1]}")
    judges: list[Judge] = [partial(_stored, rows[index]) for index in good.tolist()]
    return replace(cohort.select(good), findings=findings), judges


def _stored(row: Row, rule: Rule) -> Verdict:
    result = row.open()
    verdict, card, areas = result.judge(str(rule)), result.card, result.header.areas
    assert verdict is not None
    tissue = [0 if name in card.non_tissue_classes else areas.get(name, 0) for name in card.classes]
    return SlideVerdict(**dict(verdict), areas=tissue)
