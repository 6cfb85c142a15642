"""A cohort's plans and windows, cut and normalised exactly as `classify` does it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count, refuse_errors, slide_notes
from wsikit.cohorts.inputs import listed
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.paths import existing
from wsikit.cohorts.readers.tables import Data
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.models.card import Preprocessing
from wsikit.models.history import TrainingRecord
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.plan import TilePlan
from wsikit.planning.stain_check import is_only_h_and_e
from wsikit.slides.remote.paths import as_path
from wsikit.stain.group import GroupStain
from wsikit.stain.macenko import typical_fit
from wsikit.training.job import Job
from wsikit.training.learners.rows import Rows, allocate

_TRIED_GROUPS = 24


@dataclass(frozen=True, eq=False)
class Windows:
    preprocessing: Preprocessing
    """The job's, with the training groups' typical stain as its target."""
    plans: list[TilePlan]
    rows: Rows
    """A sample's windows are in the order of its plan's tiles."""
    pixels: np.ndarray
    """uint8 (N, H, W, 3), as read."""
    stains: np.ndarray
    """float32 (N, 3, 3): what normalises each."""
    findings: list[Finding]


def load_with_extras(
    data: Data, extras: Mapping[str, float | None], options: DataOptions, progress: Progress
) -> Cohort:
    """`extras` are the paths only to train on, each with the µm/px of files that state none.

    They are audited with the data, so that shared patients and copies are known.
    """
    given: list[Any] = [*listed(data), *extras]
    cohort, samples = load_cohort(given, options, progress), []
    named = {str(existing(each)) for each in given if isinstance(each, str | os.PathLike)}
    extras = {str(existing(each)): mpp for each, mpp in extras.items()}
    for sample, facts in zip(cohort.samples, cohort.facts, strict=True):
        if sample.source not in named and (folder := str(as_path(sample.source).parent)) in named:
            sample = replace(sample, source=folder)  # The folder's own table listed it.
        if sample.source in extras:
            mpp = sample.mpp or (None if facts.mpp else extras[sample.source])
            sample = replace(sample, split=None, mpp=mpp)
        samples.append(sample)
    return replace(cohort, samples=samples)


def read_windows(job: Job, plans: list[TilePlan], progress: Progress) -> Windows:
    preprocessing = job.card.preprocessing
    if empty := tuple(plan.sample.title for plan in plans if not len(plan.grid)):
        message = f"Found no tissue in {count(len(empty), 'slide')}. Take them out of the data."
        refuse_errors([Finding("error", message, empty)])
    own = job.trained_on[~job.train_only[job.trained_on]]  # Extra data sets no target.
    if fits := dict.fromkeys(fit for index in own if (fit := plans[index].stain.fit)):
        target = typical_fit(list(fits))
        preprocessing = preprocessing.model_copy(update={"stain_target": target})
        plans = [plan.with_stain(plan.stain.towards(target)) for plan in plans]
    rows = Rows(np.array([len(plan.grid) * plan.windows_per_tile for plan in plans]))
    pixels = allocate((len(rows), *preprocessing.read_px[::-1], 3), np.uint8)
    with Runner(RunOptions.in_process(), progress=progress) as runner:
        runner.read(plans, pixels)
    stains = rows.spread(np.array([plan.stain.matrix for plan in plans]))
    return Windows(preprocessing, plans, rows, pixels, stains, _unfitted(plans))


def _unfitted(plans: list[TilePlan]) -> list[Finding]:
    raw = {plan.sample.name: why for plan in plans if (why := plan.stain.unfitted_because)}
    message = f"No stain could be fitted for {count(len(raw), 'file')}, left unnormalised."
    items = tuple(f"{name} ({why})" for name, why in raw.items())
    return [Finding("note", message, items)] if raw else []


def plan_samples(job: Job, progress: Progress) -> tuple[Job, list[TilePlan]]:
    """The job, with no normalisation if most of its windows have no fit, and its samples' plans.

    Such a model would learn raw colours, and then be shown normalised slides. A slide-level model
    gets no plans: its slides are planned on workers, so only some are tried here.
    """
    if job.settings.mode == "mil":
        plans, trained = [], _some_plans(job, progress)
    else:
        plans = _plan(job, job.cohort.samples, progress)
        trained = [plans[index] for index in job.trained_on]
    for noted in slide_notes((plan.sample.name, plan.notes) for plan in plans):
        progress.note(str(noted))
        job = replace(job, cohort=replace(job.cohort, findings=[*job.cohort.findings, noted]))
    training = TrainingRecord(only_h_and_e=is_only_h_and_e(trained))
    job = replace(job, card=job.card.model_copy(update={"training": training}))
    windows = np.array([len(plan.grid) for plan in trained])
    raw = windows[[bool(plan.stain.unfitted_because) for plan in trained]].sum()
    if 2 * raw <= windows.sum():
        return job, plans

    message = (
        f"No stain could be fitted for {raw / windows.sum():.0%} of the training tiles, so none is "
        "normalised, and the model's card says 'stain: none'."
    )
    if job.card.preprocessing.mpp and not all(each.sample.stain_group for each in trained):
        message += " Small tiles share a fit if a table gives their slide or patient."
    progress.note(str(finding := Finding("warning", message)))
    seen = job.card.preprocessing.model_copy(update={"stain": "none", "stain_target": None})
    card = job.card.model_copy(update={"preprocessing": seen})
    cohort = replace(job.cohort, findings=[finding, *job.cohort.findings])
    plans = [plan.with_stain(GroupStain()) for plan in plans]
    return replace(job, card=card, cohort=cohort), plans


def _plan(job: Job, samples: Sequence[Sample], progress: Progress) -> list[TilePlan]:
    featurizer = job.pretrained.headless(job.card.backbone, job.card.preprocessing)
    settings = RunSettings(featurizer, job.tile_options)
    with Runner(RunOptions.in_process(), settings, progress) as runner:
        return runner.plan_cohort(samples)


def _some_plans(job: Job, progress: Progress) -> list[TilePlan]:
    if job.card.reads:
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
