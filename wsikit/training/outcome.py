"""Turn what training learnt into a report and a model card."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wsikit
from wsikit.cohorts.findings import Finding
from wsikit.evaluation.leakage import Independence, independence_by_ids, record_training_data
from wsikit.evaluation.metrics import paired_difference, score
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.figures import Metrics, assess
from wsikit.evaluation.report.page import write_report
from wsikit.evaluation.report.wording import MAIN_FIGURES, NAMES, format_estimate, format_figure
from wsikit.models.card import Calibration, ModelCard
from wsikit.models.folder import MODEL_FOLDER, save_model
from wsikit.progress import Progress
from wsikit.results.foci import held_out_figures
from wsikit.results.rules import choose_rule
from wsikit.training.job import FROM_HUB, READ_WITH, TUNED_BACKBONE, Job
from wsikit.training.loop import Weights
from wsikit.training.scoring import Fit, Scorer

MEAN_POOLING = "Mean-pooling baseline"
_CARD_FIGURES = (*MAIN_FIGURES, "calibration_error")
# Accuracy this far above balanced accuracy is owed to the large classes.
_LOPSIDED = 0.1


@dataclass(frozen=True)
class Learnt:
    card: ModelCard
    weights: Weights
    fits: list[Fit]
    scorer: Scorer
    findings: list[Finding]
    about: dict[str, str]
    mean_pooling: Predictions | None = None


def write_outcome(
    job: Job, learnt: Learnt, folder: Path, progress: Progress
) -> tuple[Metrics, Predictions]:
    """Write the report and the model."""
    predictions, calibration = learnt.scorer.score(learnt.fits)
    settings, chosen = job.settings, learnt.fits[-1].chosen
    findings = [*learnt.findings, *_shortcomings(job, learnt, predictions, calibration)]
    for finding in findings:
        progress.note(str(finding))
    recorded = settings.recorded() | {"model": job.card.backbone.name}
    about = _about(job, learnt, recorded)
    baseline = {}
    if learnt.mean_pooling is not None:
        baseline["mean_pooling"], about[MEAN_POOLING] = _against(predictions, learnt.mean_pooling)
    metrics = write_report(
        folder,
        predictions,
        title=job.card.name,
        about=about,
        findings=[*job.cohort.findings, *findings],
        independence=_independence(job),
        positive=job.card.positive_class,
        curves=[fit.curves for fit in learnt.fits[: len(job.folds)]],
    )
    warnings = [each["message"] for each in metrics["findings"] if each["level"] == "warning"]
    if metrics["held_out"] is None:
        warnings.insert(0, "The starting model's backbone may have learnt from the test patients.")
    figures = {
        "method": job.describe_split(),
        **{name: metrics[name] for name in (*_CARD_FIGURES, "samples", "units", "unit")},
        "intervals": {name: metrics["intervals"][name] for name in _CARD_FIGURES},
        **{name: metrics[name] for name in ("abstention",) if name in metrics},
        **baseline,
        "warnings": warnings,
    }
    training = recorded | {"chosen": chosen, "wsikit": wsikit.__version__}
    training["rule"] = learnt.card.rule  # So that a `mean` typed into the card later is a choice.
    if choose_rule(learnt.card).name == "focus" and settings.rule is None and learnt.scorer.plans:
        images = [(plan.grid, plan.source.region, plan.source.mpp) for plan in learnt.scorer.plans]
        answers = predictions.probabilities, predictions.labels
        figures |= held_out_figures(learnt.card, images, *answers)
    training[TUNED_BACKBONE] = job.has_tuned_backbone
    training[FROM_HUB] = job.start.donor is None and job.card.backbone.repository is not None
    if job.cohort.read_with:
        training[READ_WITH] = list(job.cohort.read_with)
    update = {"calibration": calibration, "training": training, "figures": figures}
    save_model(folder / MODEL_FOLDER, learnt.card.model_copy(update=update), learnt.weights)
    trained_on = job.cohort.select(job.trained_on)
    record_training_data(folder, trained_on, job.tuned_donor, settings.mpp, progress)
    return metrics, predictions


def _independence(job: Job) -> Independence:
    if job.tuned_donor and not job.settings.ignore_patients:
        return independence_by_ids([job.tuned_donor], job.tested)
    return Independence(held_out=not job.settings.ignore_patients)


def _shortcomings(
    job: Job, learnt: Learnt, predictions: Predictions, calibration: Calibration
) -> Iterator[Finding]:
    if len(learnt.fits) == 1 and learnt.fits[0].validation is None:
        yield Finding("warning", "With no validation part, the model is not calibrated.")
    if calibration.uncertain_below == 1:
        yield Finding(
            "warning",
            f"No confidence reaches an accuracy of {job.settings.target_accuracy:g}, so the model "
            "always answers uncertain. Lower --target-accuracy.",
        )
    figures = score(predictions, resamples=0).overall
    gap = figures["accuracy"].value - figures["balanced_accuracy"].value
    if job.settings.balance == "none" and gap > _LOPSIDED:
        yield Finding(
            "warning",
            "The model misses the small classes far more often than the large ones. To make them "
            "count equally, pass --balance weights.",
        )


def _about(job: Job, learnt: Learnt, settings: dict[str, Any]) -> dict[str, str]:
    about = {
        "Model": learnt.card.describe(),
        "Scoring": job.describe_split(),
        "Settings": ", ".join(f"{key} = {value}" for key, value in settings.items()),
        **learnt.about,
        "Chosen for the model": learnt.fits[-1].chosen,
    }
    if len(job.folds) > 1:
        choices = Counter(fit.chosen for fit in learnt.fits[:-1]).most_common()
        about["Chosen inside the folds"] = "; ".join(f"{each} ({n}×)" for each, n in choices)
    return about


def _against(ours: Predictions, baseline: Predictions) -> tuple[dict[str, Any], str]:
    """The baseline's figures, and a line for each that sets it beside the model's."""
    theirs, gains = assess(baseline), paired_difference(ours, baseline)
    lines = [
        f"{NAMES[name]} {format_figure(theirs[name])}, to which attention adds "
        + format_estimate(gains[name])
        for name in MAIN_FIGURES
    ]
    return {name: theirs[name] for name in MAIN_FIGURES}, "\n".join(lines)
