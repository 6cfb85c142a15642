"""From labelled data to a model folder, with a report on held-out predictions."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wsikit.cohorts.audit import DataOptions, load_cohort
from wsikit.cohorts.findings import count
from wsikit.errors import UsageError
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.figures import Metrics
from wsikit.inference.compute import Compute
from wsikit.models.card import ModelCard
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.plan import TilePlan
from wsikit.planning.selection import PathLike, path_texts
from wsikit.progress import SILENT, Progress
from wsikit.training import output
from wsikit.training.data import plan_samples, read_windows
from wsikit.training.features import Features
from wsikit.training.finetune import WindowDataset, initial_network
from wsikit.training.job import Job, plan_job
from wsikit.training.loop import Weights, train_rounds
from wsikit.training.mil import BagDataset, Embedding, embed_slides
from wsikit.training.output import Fitted, write_output
from wsikit.training.probe import describe_features, fit_probes
from wsikit.training.scoring import Scorer
from wsikit.training.settings import Settings


@dataclass(frozen=True)
class Trained:
    model: Model
    metrics: Metrics
    """What metrics.json holds."""


def train(
    data: PathLike | Iterable[PathLike],
    model: PathLike,
    out: PathLike,
    *,
    data_options: DataOptions | None = None,
    compute: Compute | None = None,
    embedding: Embedding | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
    **settings: Any,
) -> Trained:
    """Train the backbone `model` on folders of class folders or tables, into the folder `out`.

    `settings` are the fields of `Settings`, such as `mode="finetune"` and `folds=5`. The same call
    again resumes a run that was killed, and returns at once from one that finished.
    """
    chosen = Settings.checked({"model": os.fspath(model), **settings}, "", UsageError)
    options = data_options or DataOptions()
    cohort = load_cohort(path_texts(data), options, progress)
    job = plan_job(cohort, chosen, Path(out).resolve().name, options.class_map, progress)
    return train_job(job, Path(out), compute, embedding, overwrite, progress)


def train_job(
    job: Job,
    out: Path,
    compute: Compute | None = None,
    embedding: Embedding | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Trained:
    """Run the job, unless `out` holds its model already."""
    if output.is_finished(out, job.key) and not overwrite:
        progress.note(f"{out} already holds this model. Pass --overwrite to train it again.")
        metrics = json.loads((out / "metrics.json").read_text(encoding="utf-8"))
    else:
        _advise(job, progress)
        compute, embedding = compute or Compute(), embedding or Embedding()
        metrics, _ = run_job(job, out, compute, embedding, overwrite, progress)
    return Trained(load_model(out), metrics)


def run_job(
    job: Job, out: Path, compute: Compute, embedding: Embedding, overwrite: bool, progress: Progress
) -> tuple[Metrics, Predictions]:
    with output.claim(out, job.key, overwrite) as work:
        asked, (job, plans) = job.card.preprocessing, plan_samples(job, progress)
        if job.card.preprocessing != asked:
            embedding = replace(embedding, folder=None)  # Its features were normalised.
        _announce(job, progress)
        if job.settings.mode == "probe":
            fitted = _probe(job, plans, compute, progress)
        elif job.settings.mode == "mil":
            fitted = _attend(job, compute, embedding, work, progress)
        else:
            fitted = _tune(job, plans, compute, work, progress)
        return write_output(job, fitted, work, progress)


def _advise(job: Job, progress: Progress) -> None:
    """Before the work, because adding any of these options afterwards means training again."""
    if job.card.preprocessing.mpp is None and not (job.settings.scale or job.settings.photographs):
        progress.note("With no resolution, the model will refuse whole slides. --mpp gives one.")
    if job.card.positive_class is None and len(job.card.classes) == 2:
        progress.note("For sensitivity and specificity, name the disease class with --positive.")
    if "organ" not in job.settings.model_fields_set:
        progress.note("Results will say 'unstated tissue'. Name it with --organ.")


def _announce(job: Job, progress: Progress) -> None:
    preprocessing = job.card.preprocessing
    progress.note(
        f"Scale: {preprocessing.scale.replace('_', '-')}; window: {preprocessing.describe()}; "
        f"input: {preprocessing.input_px} px; stain: {preprocessing.stain}."
    )
    progress.note(f"Scoring: {job.describe_split()}.")
    if unused := [f"--{name.replace('_', '-')}" for name in job.settings.unused]:
        views = " with no --views" if job.settings.mode == "probe" and "--augment" in unused else ""
        progress.note(f"--mode {job.settings.mode}{views} makes no use of {', '.join(unused)}.")


def _probe(job: Job, plans: list[TilePlan], compute: Compute, progress: Progress) -> Fitted:
    compute = replace(compute, batch_size=job.settings.batch_size or compute.batch_size).resolved()
    windows = read_windows(job, plans, progress)
    features = Features(job, windows, compute, progress)
    fits, head = fit_probes(job, windows.rows, features.of, compute, progress, features.targets)
    update = {"backbone": head.backbone, "preprocessing": windows.preprocessing}
    card = job.card.model_copy(update=update)
    about = {}
    if len(job.candidates) > 1:
        about["Candidates"] = "; ".join(map(describe_features, job.candidates))
    if job.settings.views:
        about["Augmentation"] = f"{count(job.settings.views, 'view')}: {job.settings.augmentation}"
    scorer = Scorer(job, windows.rows, windows.plans)
    return Fitted(
        card, head.state() | _backbone_weights(job, card), fits, scorer, windows.findings, about
    )


def _tune(
    job: Job, plans: list[TilePlan], compute: Compute, work: Path, progress: Progress
) -> Fitted:
    compute, initial = compute.for_gradients(), initial_network(job)
    windows = read_windows(job, plans, progress)
    dataset = WindowDataset(job, initial, windows, compute)
    fits, weights = train_rounds(job, dataset, compute, work, progress)
    backbone, weights = dataset.for_card(weights)
    card = job.card.model_copy(
        update={"backbone": backbone, "preprocessing": windows.preprocessing}
    )
    about = {
        "Augmentation": str(job.settings.augmentation),
        "Learning rate": f"{job.settings.learning_rate or dataset.defaults.learning_rate:g}",
    }
    scorer = Scorer(job, windows.rows, windows.plans)
    return Fitted(card, weights, fits, scorer, windows.findings, about)


def _attend(
    job: Job, compute: Compute, embedding: Embedding, work: Path, progress: Progress
) -> Fitted:
    features, tiles = embed_slides(job, embedding, compute, progress)
    compute = replace(compute, precision="fp32").resolved()
    dataset = BagDataset(job, features, tiles, compute)
    fits, weights = train_rounds(job, dataset, compute, work, progress)
    card = job.card.model_copy(update={"slide_head": dataset.shape})
    weights = {f"head.{key}": value for key, value in weights.items()} | _backbone_weights(
        job, card
    )
    about = {"Features": f"{count(len(tiles), 'tile')}; {describe_features(card.backbone)}"}
    scorer = Scorer(job, dataset.rows)
    return Fitted(card, weights, fits, scorer, [], about, dataset.mean_pooling(progress))


def _backbone_weights(job: Job, card: ModelCard) -> Weights:
    """The frozen backbone's weights, if they are not on the hub."""
    if job.pretrained.donor is None:
        return {}
    encoder = job.pretrained.encoder(card.backbone, card.preprocessing.input_px)
    return encoder.state_dict(prefix="encoder.")
