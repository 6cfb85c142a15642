"""Settle whether a model is normalised by what its training data allows, not by what was asked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsikit.cohorts.findings import Finding
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.pipeline.predict import plan_cohort
from wsikit.planning.plan import TilePlan
from wsikit.progress import Progress
from wsikit.stain.group import GroupStain
from wsikit.training.job import Job

_TRIED_GROUPS = 24


def settle_stain(job: Job, progress: Progress) -> tuple[Job, list[TilePlan]]:
    """The job, with no normalisation if most of its windows have no fit, and its samples' plans.

    Such a model would learn raw colours, and then be shown normalised slides. A slide-level model
    gets no plans: its slides are planned on workers, so only some are tried here.
    """
    if job.settings.mode == "mil":
        plans, learnt = [], _some_plans(job, progress)
    else:
        plans = _plan(job, job.cohort.samples, progress)
        learnt = [plans[index] for index in job.trained_on]
    windows = np.array([len(plan.grid) for plan in learnt])
    raw = windows[[bool(plan.stain.unfitted_because) for plan in learnt]].sum()
    if 2 * raw <= windows.sum():
        return job, plans

    message = (
        f"No stain could be fitted for {raw / windows.sum():.0%} of the training tiles, so none is "
        "normalised, and the model's card says 'stain: none'."
    )
    if job.card.preprocessing.mpp and not all(each.sample.stain_group for each in learnt):
        message += " Small tiles share a fit if a table gives their slide or patient."
    progress.note(str(finding := Finding("warning", message)))
    seen = job.card.preprocessing.model_copy(update={"stain": "none", "stain_target": None})
    card = job.card.model_copy(update={"preprocessing": seen})
    cohort = replace(job.cohort, findings=[finding, *job.cohort.findings])
    plans = [plan.with_stain(GroupStain()) for plan in plans]
    return replace(job, card=card, cohort=cohort), plans


def _plan(job: Job, samples: Sequence[Sample], progress: Progress) -> list[TilePlan]:
    featurizer = job.start.headless(job.card.backbone, job.card.preprocessing)
    return plan_cohort(samples, featurizer, job.cutting, progress)


def _some_plans(job: Job, progress: Progress) -> list[TilePlan]:
    if job.card.preprocessing.stain == "none":
        return []
    groups: dict[object, list[Sample]] = {}
    for index in job.trained_on:
        sample, fact = job.cohort.samples[index], job.cohort.facts[index]
        key = (None if fact.is_whole_slide else sample.stain_group) or sample.path
        groups.setdefault(key, []).append(replace(sample, label=None))
    members = list(groups.values())
    chosen = np.random.default_rng(0).permutation(len(members))[:_TRIED_GROUPS]
    try:
        return _plan(job, [sample for index in chosen for sample in members[index]], progress)
    except WsikitError:
        return []  # Embedding then stops the run, and lists every such slide.
