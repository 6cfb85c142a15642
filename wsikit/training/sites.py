"""The same training again with whole sites held out, which is how a model meets a new hospital."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from wsikit.cohorts.findings import Finding
from wsikit.cohorts.groups import connect
from wsikit.cohorts.sites import site_findings
from wsikit.cohorts.splits import plan_folds
from wsikit.errors import WsikitError
from wsikit.evaluation.metrics import Answers, score
from wsikit.evaluation.predictions import members_by_key
from wsikit.evaluation.report.wording import DECISIVE, format_figure, in_a_sentence
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.training.job import Job
from wsikit.training.scoring import Fit, Scorer

_FOLDS = 5
_TELLING_FALL = {"classification": 0.1, "regression": 0.15, "survival": 0.05}


def score_by_site(
    scorer: Scorer, refit: Callable[[Job], list[Fit]], usual: Answers, progress: Progress
) -> tuple[Answers | None, list[Finding]]:
    """The answers with folds by site, where those can be made, and what there is to say of them."""
    job, findings = _by_site(scorer.job)
    if job is None:
        return None, findings
    progress.note(f"Scoring again, in {len(job.folds)} folds with whole sites held out.")
    predictions = replace(scorer, job=job).score(refit(job))[0]
    return predictions, list(_fall(usual, predictions)) or list(_within(usual, predictions))


def _by_site(job: Job) -> tuple[Job | None, list[Finding]]:
    """The job with folds by site and no final round, or else why there is none.

    Tuning a network again is slow, so that is done only where the site predicts the label.
    """
    cohort, scored = job.cohort, np.flatnonzero(~job.train_only)
    sites = [sample.site for sample in cohort.samples]
    if len({sites[at] for at in scored} - {None}) < 2:
        return None, []
    groups = connect(cohort.units.tolist(), sites)
    if not any(np.isin(groups[fold.test], groups[fold.train]).any() for fold in job.folds):
        return None, []  # Its own figures are by site already.
    is_confounded = any(site_findings(cohort.select(scored)))

    def none(reason: str) -> tuple[None, list[Finding]]:
        message = f"There are no figures with whole sites held out, because {reason}."
        return None, [Finding("warning" if is_confounded else "note", message)]

    if job.settings.mode in ("finetune", "scratch") and not is_confounded:
        return none(
            f"they would train the network several times more. {Option('group_by', 'site')} gives "
            "them"
        )
    if any(sites[at] is None for at in scored):
        return none("some rows have no site")
    if (available := len(np.unique(groups[scored]))) < 2:
        return none("the sites share patients or images")
    samples = [replace(sample, split=None, fold=None) for sample in cohort.samples]
    regrouped = replace(cohort, samples=samples, groups=groups, by_site=True)
    if regrouped.lonely_classes():
        return none("a class comes from one site only. Nothing here can tell the two apart")
    try:
        folds = plan_folds(regrouped, min(_FOLDS, available), train_only=job.train_only)
    except WsikitError:
        return none("the sites are too few to leave every class in every training part")
    # Within a fold, settings are still chosen by patient: one or two sites could choose nothing.
    return replace(job, rounds=folds), []


def _fall(usual: Answers, held_out: Answers) -> Iterator[Finding]:
    before, after = (score(each, resamples=0).overall for each in (usual, held_out))
    names = DECISIVE[usual.task][::-1]
    if any(before[it].value - after[it].value > _TELLING_FALL[usual.task] for it in names):
        falls = " and ".join(
            f"the {in_a_sentence(name)} {'' if at else 'goes '}from "
            f"{format_figure(before[name].value)} to {format_figure(after[name].value)}"
            for at, name in enumerate(names)
        )
        yield Finding(
            "warning",
            f"With whole sites held out, {falls}. Expect the lower figures at a new site.",
        )


def _within(usual: Answers, held_out: Answers) -> Iterator[Finding]:
    """A few sites can come in the right order by luck, and a new hospital is only one of them."""
    if usual.task == "classification":
        return
    name, sites = DECISIVE[usual.task][0], np.array([each.site for each in held_out.samples])
    parts = (held_out.select(members) for members in members_by_key(sites))
    figures = ((score(each, resamples=0).values[name], len(each)) for each in parts)
    known = [(figure, size) for figure, size in figures if figure is not None]
    within = sum(figure * size for figure, size in known) / max(sum(n for _, n in known), 1)
    overall = score(usual, resamples=0).overall[name].value
    if known and overall - within > _TELLING_FALL[usual.task]:
        yield Finding(
            "warning",
            f"With whole sites held out, the {in_a_sentence(name)} goes from {overall:.3f} to "
            f"{within:.3f} within a site. Expect the lower figure at a new site.",
        )
