"""The `out` folder: claimed before any work, and filled with the report and model at the end."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import model_validator

from wsikit.cohorts.findings import Finding, shareable_warnings
from wsikit.cohorts.options import PLACES, DataOptions
from wsikit.errors import UsageError, WsikitError
from wsikit.evaluation.baselines import colour_baseline
from wsikit.evaluation.leakage import Independence, fingerprint_training_data, independence_by_ids
from wsikit.evaluation.metrics import Answers, paired_difference, score
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report.figures import assess
from wsikit.evaluation.report.page import REPORT_FILES, Evaluation, write_report
from wsikit.evaluation.report.wording import (
    DECISIVE,
    MAIN_FIGURES,
    NAMES,
    format_estimate,
    format_figure,
)
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir
from wsikit.files.documents import Record, read_json
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.models.card import Calibration, ModelCard, read_card
from wsikit.models.folder import (
    CARD_FILE,
    MODEL_FILES,
    MODEL_FOLDER,
    TRAINED_PATIENTS,
    WEIGHTS_FILE,
    model_folder,
    report_folder,
    save_model,
)
from wsikit.models.history import ModelFigures, TrainingRecord
from wsikit.models.model import Model
from wsikit.results.maps.foci import held_out_figures
from wsikit.results.rules import choose_rule
from wsikit.slides.remote.paths import as_path
from wsikit.training.job import Job
from wsikit.training.learners.loop import Weights
from wsikit.training.scoring import Fit, Scorer
from wsikit.training.sites import score_by_site
from wsikit.training.tissue_check.head import NO_CHECK

UNFINISHED = ".wsikit-unfinished"
# The run's key hashes patient ids, so it is kept with the report and not in the card.
_RUN_FILE = ".wsikit-run"
# These may name files, so they too are kept with the report.
_OPTIONS_FILE = ".wsikit-data-options.json"
_RELEASED_PLACES = {
    "slide_folder": "slides",
    "feature_folder": "features",
    "patient_table": "patients",
}
_WHOLE_REPORT = "metrics.json", "predictions.csv", "report.html"
_MODEL_PATHS = [f"{MODEL_FOLDER}/{name}" for name in MODEL_FILES]
# A folder is a model once it has a card, so the card is the first to go and the last to come.
_FILES = (*REPORT_FILES, TRAINED_PATIENTS, _RUN_FILE, *_MODEL_PATHS)
# Release 0.1.0 put the model beside its report. Left there, it would hide the new one.
_REPLACED = (*_FILES, *MODEL_FILES)
NOT_VALIDATED = "This model is not validated: it was tested on nothing, so its accuracy is unknown."
MEAN_POOLING = "Mean-pooling baseline"
# Accuracy this far above balanced accuracy is owed to the large classes.
_LOPSIDED = 0.1


def is_finished(out: Path, key: str) -> bool:
    """Return whether `out` holds the whole output of the run with this key."""
    folder = model_folder(out)
    if folder is None or not (folder / WEIGHTS_FILE).is_file():
        return False
    try:
        training = read_card(folder / CARD_FILE).training
        has_report = all((out / name).is_file() for name in _WHOLE_REPORT)
        if not (has_report or training.unscored):
            return False
        if folder == out:  # As release 0.1.0 laid it out.
            return key == training.run
        return key == (out / _RUN_FILE).read_text("latin-1")
    except (WsikitError, FileNotFoundError):
        return False


def as_begun(out: Path, job: Job, key_of: Callable[[Job], str] = attrgetter("key")) -> Job:
    """Return the job as it was when `out` began it, if only the hub's commit has moved since."""
    if not out.is_dir():
        return job
    for candidate in chain([job], job.equivalents()):
        key = key_of(candidate)
        if is_finished(out, key) or (out / UNFINISHED / key).is_dir():
            return candidate
    return job


def require_free(out: Path, key: str, overwrite: bool) -> None:
    """Refuse to replace what another run, or the user, put in `out`."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as {Option('out')}.")
    if (out.parent / _RUN_FILE).exists() and out.name == MODEL_FOLDER:
        raise UsageError(
            f"{out} is the model of a run. Give {out.parent} or a new {Option('out')}."
        )
    # Not even --overwrite replaces a folder that merely has this name.
    inner = out / MODEL_FOLDER
    has_run = (out / _RUN_FILE).exists() or (out / TRAINED_PATIENTS).exists()
    is_ours = has_run and not (out / CARD_FILE).exists()
    if inner.is_file() or (not is_ours and any(inner.glob("[!.]*"))):
        raise UsageError(
            f"The model would go in {inner}, which holds something else. Move that, or choose a "
            f"new {Option('out')}."
        )
    found = [name for name in reversed(_REPLACED) if (out / name).exists()]
    # A run that was killed while it moved its files still has its card in the work folder.
    is_same_run = (
        is_finished(out, key) or (out / UNFINISHED / key / MODEL_FOLDER / CARD_FILE).exists()
    )
    if found and not (is_same_run or overwrite):
        raise UsageError(
            f"{out} holds a {found[0]} made with other data or settings. Choose a new "
            f"{Option('out')}, or pass {Option('overwrite', True)}."
        )


@contextmanager
def claim(out: Path, key: str, overwrite: bool) -> Iterator[Path]:
    """Yield a work folder that survives a kill. Its model and report move to `out` on success."""
    work = out / UNFINISHED / key
    name = hashlib.sha256(bytes(out.resolve())).hexdigest()
    try:
        held = FileLock(cache_dir("locks") / name).acquire(blocking=False)
    except Timeout:
        raise UsageError(
            f"Another run is training into {out}. Choose a new {Option('out')}."
        ) from None
    with held:
        require_free(out, key, overwrite)
        work.mkdir(parents=True, exist_ok=True)
        try:
            yield work
        except BaseException:
            _remove_if_empty(work)
            _remove_if_empty(work.parent)
            raise
        (work / _RUN_FILE).write_bytes(key.encode())
        _move_into_place(work, out)


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()


def _move_into_place(work: Path, out: Path) -> None:
    """Replace the model and report in `out` with those of a finished run."""
    (out / MODEL_FOLDER).mkdir(exist_ok=True)
    for name in reversed(_REPLACED):
        (out / name).unlink(missing_ok=True)
    for name in _FILES:
        if (work / name).exists():
            (work / name).replace(out / name)
    shutil.rmtree(out / UNFINISHED)


class _KeptOptions(Record):
    """How a model's data was read, so that `retrain` can read it in the same way."""

    digest: str
    """Of the model, since another may have been written to the folder since."""
    options: DataOptions

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Give the options that releases 0.1.0 and 0.2.0 stored the names of their keywords."""
        if not isinstance(stored.get("columns"), dict):
            return stored
        options = {
            "map": stored.get("renames", {}),
            "ignore": stored.get("ignored", ()),
            "group_by": stored.get("group_by", "patient"),
            "where": stored.get("where", ()),
        }
        for name, value in stored["columns"].items():
            for keyword in (_RELEASED_PLACES.get(name), f"{name}_column", name):
                if keyword in DataOptions.model_fields:
                    options[keyword] = value
                    break
        return {"digest": stored.get("digest"), "options": options}


def keep_options(model: Model, options: DataOptions) -> None:
    """Store the options with the report. A DataFrame of patients has to be given again."""
    folder = report_folder(model)
    if folder is None or not options.given:
        return
    places: dict[str, str | None] = {}
    for name in PLACES:
        place = getattr(options, name)
        places[name] = None
        if isinstance(place, str | Path):
            # As text, a URL has no password or signature.
            places[name] = str(as_path(place).expanduser().absolute())
    stored = _KeptOptions(
        digest=model.digest, options=options.changed(**places, skip_unreadable=False)
    )
    with replacing(folder / _OPTIONS_FILE) as draft:
        draft.write_text(stored.model_dump_json(exclude_defaults=True), "utf-8")


def kept_options(model: Model) -> DataOptions:
    """Return the options that the model's data was read with, or else the defaults."""
    folder = report_folder(model)
    if folder is None or not (folder / _OPTIONS_FILE).is_file():
        return DataOptions()
    stored = _KeptOptions.checked(read_json(folder / _OPTIONS_FILE), folder / _OPTIONS_FILE)
    return stored.options if stored.digest == model.digest else DataOptions()


@dataclass(frozen=True)
class Fitted:
    """What a mode of training hands over to be scored and saved."""

    card: ModelCard
    weights: Weights
    fits: list[Fit]
    scorer: Scorer
    findings: list[Finding]
    about: dict[str, str]
    """Lines for the report about this mode, by their headings."""
    refit: Callable[[Job], list[Fit]]
    """Trains again, on the rounds of another job with the same samples."""
    mean_pooling: Answers | None = None
    """For a slide-level model, the held-out answers of plain mean pooling."""


def write_output(job: Job, fitted: Fitted, folder: Path, progress: Progress) -> Evaluation | None:
    """Write the model, and its report unless the job is unscored. Return what the report holds."""
    evaluation = None
    if job.settings.unscored:
        calibration = fitted.scorer.calibrate(fitted.fits[-1], ())
        figures = _unscored_figures(job, fitted, progress)
    else:
        predictions, calibration = fitted.scorer.score(fitted.fits)
        evaluation, figures = _report(job, fitted, predictions, calibration, folder, progress)
    method = ModelFigures(method=job.describe_split(), tissue_check=NO_CHECK)
    chosen = TrainingRecord(chosen=fitted.fits[-1].chosen)
    card = fitted.card.model_copy(
        update={
            "calibration": calibration,
            "outcome": fitted.scorer.outcome(fitted.fits),
            "training": job.training_record.merged(chosen),
            "figures": figures.merged(method),
        }
    )
    slides = job.cohort.select(job.trained_on).slides
    earlier = [job.tuned_donor]
    trained_on = fingerprint_training_data(card, slides, earlier, job.settings.mpp, progress)
    save_model(folder / MODEL_FOLDER, card, fitted.weights, trained_on=trained_on)
    return evaluation


def _unscored_figures(job: Job, fitted: Fitted, progress: Progress) -> ModelFigures:
    for finding in fitted.findings:
        progress.note(str(finding))
    findings = [*job.cohort.findings, *fitted.findings]
    warnings = shareable_warnings(finding.as_json() for finding in findings)
    return ModelFigures(validated=False, warnings=[NOT_VALIDATED, *warnings])


def _report(
    job: Job,
    fitted: Fitted,
    predictions: Answers,
    calibration: Calibration,
    folder: Path,
    progress: Progress,
) -> tuple[Evaluation, ModelFigures]:
    """Write the report. Return what it holds, and the part of that which the card keeps."""
    findings = [*fitted.findings, *_shortcomings(job, fitted, predictions, calibration)]
    by_site, site_findings = score_by_site(fitted.scorer, fitted.refit, predictions, progress)
    findings += site_findings
    for finding in findings:
        progress.note(str(finding))
    about = _about(job, fitted)
    mean_pooling = None
    if fitted.mean_pooling is not None:
        mean_pooling, about[MEAN_POOLING] = _against(predictions, fitted.mean_pooling)
    evaluation = write_report(
        folder,
        predictions,
        title=job.card.name,
        about=about,
        findings=[*job.cohort.findings, *findings],
        independence=_independence(job),
        positive=job.card.positive_class,
        curves=[fit.curves for fit in fitted.fits[: len(job.folds)]],
        colour=_colour_baseline(job, progress),
        by_site=by_site,
    )
    figures = _held_out_figures(evaluation).merged(ModelFigures(mean_pooling=mean_pooling))
    return evaluation, figures.merged(_focus_figures(job, fitted, predictions))


def _held_out_figures(evaluation: Evaluation) -> ModelFigures:
    """Return a report's main figures and its warnings, for the card."""
    metrics = evaluation.metrics
    decisive = DECISIVE[evaluation.predictions.task]
    main = MAIN_FIGURES[evaluation.predictions.task]
    if "calibration_error" in metrics:
        main += ("calibration_error",)
    names = *main, "samples", "units", "unit", "abstention"
    figures = {name: metrics[name] for name in names if name in metrics}
    figures["intervals"] = {name: metrics.intervals[name] for name in main}
    colour = metrics.baselines["colour"]
    figures["baselines"] = {"colour": {name: colour[name] for name in decisive}}
    if metrics.by_site:
        figures["by_site"] = {name: metrics.by_site[name] for name in decisive}
    warnings = shareable_warnings(metrics.findings)
    if metrics.held_out is None:
        warnings.insert(0, "The starting model's backbone may have learnt from the test patients.")
    return ModelFigures(**figures, warnings=warnings)


def _focus_figures(job: Job, fitted: Fitted, predictions: Answers) -> ModelFigures:
    """Return the figures that the rule `focus` reads, if it is the model's rule by default."""
    plans = fitted.scorer.plans
    is_default = choose_rule(fitted.card).name == "focus" and job.settings.rule is None
    if not (is_default and plans):
        return ModelFigures()
    assert isinstance(predictions, Predictions)
    images = [(plan.grid, plan.source.region, plan.source.mpp) for plan in plans]
    return held_out_figures(fitted.card, images, predictions.probabilities, predictions.labels)


def _colour_baseline(job: Job, progress: Progress) -> Answers | None:
    splits = [(np.union1d(fold.train, fold.val), fold.test) for fold in job.folds]
    return colour_baseline(job.cohort, splits, progress, balanced=job.settings.balance != "none")


def _independence(job: Job) -> Independence:
    if job.tuned_donor and not job.settings.ignore_patients:
        return independence_by_ids([job.tuned_donor], job.tested)
    return Independence(held_out=not job.settings.ignore_patients)


def _shortcomings(
    job: Job, fitted: Fitted, predictions: Answers, calibration: Calibration
) -> Iterator[Finding]:
    """Yield a warning for each fault of the model that another setting would mend."""
    if len(fitted.fits) == 1 and fitted.fits[0].validation is None:
        yield Finding("warning", "With no validation part, the model is not calibrated.")
    if job.card.outcome:
        return
    if calibration.uncertain_below == 1:
        yield Finding(
            "warning",
            f"No confidence reaches an accuracy of {job.settings.target_accuracy:g}, so the model "
            f"always answers uncertain. Lower {Option('target_accuracy')}.",
        )
    figures = score(predictions, resamples=0).overall
    gap = figures["accuracy"].value - figures["balanced_accuracy"].value
    if job.settings.balance == "none" and gap > _LOPSIDED:
        yield Finding(
            "warning",
            "The model misses the small classes far more often than the large ones. To make them "
            f"count equally, pass {Option('balance', 'weights')}.",
        )


def _about(job: Job, fitted: Fitted) -> dict[str, str]:
    """Return the lines that the report gives about the run, by their headings."""
    settings = job.settings.recorded() | {"model": job.card.backbone.name}
    about = {
        "Model": fitted.card.describe(),
        "Scoring": job.describe_split(),
        "Settings": ", ".join(f"{key} = {value}" for key, value in settings.items()),
        **fitted.about,
        "Chosen for the model": fitted.fits[-1].chosen,
    }
    if job.train_only.any():
        about["Extra data"] = f"{job.train_only.sum():,} of the samples were only trained on"
    if len(job.folds) > 1:
        choices = Counter(fit.chosen for fit in fitted.fits[:-1]).most_common()
        about["Chosen inside the folds"] = "; ".join(
            f"{choice} ({times}×)" for choice, times in choices
        )
    return about


def _against(model: Answers, baseline: Answers) -> tuple[dict[str, Any], str]:
    """Return a baseline's main figures, and a line for each that says what the model adds."""
    measured = assess(baseline)
    figures = {name: measured[name] for name in MAIN_FIGURES[model.task]}
    gains = paired_difference(model, baseline)
    lines = [
        f"{NAMES[name]} {format_figure(value)}, to which the model adds "
        f"{format_estimate(gains[name])}"
        for name, value in figures.items()
    ]
    return figures, "\n".join(lines)
