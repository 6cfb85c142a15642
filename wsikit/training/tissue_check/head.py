"""Give a finished model a second linear head, which tells its own organ from other tissue.

Distance from the training features cannot do that, because another lab lies as far off as another
organ. A head that is shown several labs on each side learns to look past the lab.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from wsikit.cohorts.findings import count
from wsikit.cohorts.inputs import Inputs, collect_inputs, listed
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.inference.gpus import wording_gpu_errors
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import TissueCheck
from wsikit.models.folder import WEIGHTS_FILE, require_no_model, save_model
from wsikit.models.head import Head
from wsikit.models.history import CheckFigures, ModelFigures
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.selection import PathLike
from wsikit.slides.remote.paths import shown
from wsikit.training.job import TrainingJob
from wsikit.training.tissue_check.views import Lab, LabViews, view_labs

WINDOWS = 1000
NO_CHECK = (
    "None: this model labels any tissue as if it were its own. `wsikit models add-check` adds one."
)
_LEAST_WINDOWS = 20
_PENALTY = 0.1
_FOLDS = 3
# The bar may withhold the label from at most this share of each lab of the model's own organ.
_OWN_WITHHELD = 0.1
_LEAST_BAR = 0.5
_MARGIN = 0.25
# A check that withholds the label from less of the other tissue than this is worth a note.
_WEAK = 0.5
# How much stranger than any lab so far the next one may look.
_NEXT_LAB = 0.05


@public
def add_check(
    model: PathLike | Model,
    out: Path,
    *,
    own: Inputs,
    other: Inputs,
    mpp: float | None = None,
    windows: int = WINDOWS,
    bar: float | None = None,
    device: str = "auto",
    precision: str = "auto",
    progress: Progress = SILENT,
) -> Model:
    """Copy a model, and give the copy a check that withholds its label from other organs.

    The model is not trained again, and its probabilities do not change.

    Parameters
    ----------
    model : Model, name or path-like
        A model that gives tiles probabilities, and is saved in a folder.
    out : path-like
        A new folder.
    own, other : path-like, DataFrame, or several
        Slides, images, folders or tables of the model's organ, and of other tissue. They need no
        labels. Each `site` of a table is a lab, and otherwise each item is.
    mpp : float, optional
        The µm/px of the files that state none.
    windows : int
        How many to sample on each side.
    bar : float, optional
        The highest score that a slide may have, from 0 to 1. By default, the held-out labs set it.
    device, precision, progress
        As in `classify`.

    Returns
    -------
    Model

    Examples
    --------
    >>> checked = wsikit.add_check("tiny-model", "checked", own="tiles.csv", other="slide.svs")
    >>> checked.card.tissue_check.above >= 0.5
    True
    """
    model = load_model(model)
    compute = Compute(device, precision)
    model.refuse_dense("which takes no tissue check. Give a model of tiles.")
    if not (model.folder and (model.folder / WEIGHTS_FILE).exists() and model.classifies_tiles):
        raise UsageError(
            f"{model.name} cannot take a tissue check. That needs a wsikit model folder whose "
            "model gives tiles probabilities."
        )
    if windows < _LEAST_WINDOWS:
        raise UsageError(f"{Option('windows')} must be at least {_LEAST_WINDOWS}, not {windows}.")
    if bar is not None and not 0 < bar < 1:
        raise UsageError(f"{Option('bar')} must lie between 0 and 1, not {bar:g}.")
    require_no_model(out)
    labs = [*given_labs(own, is_own=True), *given_labs(other, is_own=False)]
    return save_with_check(model, out, labs, mpp, compute, progress, windows, bar)


def labs_for(job: TrainingJob, other: Inputs) -> list[Lab]:
    """Return the labs that a run's check will learn from. A wrong call fails before training."""
    if job.settings.mode == "mil":
        raise UsageError(
            f"{Option('other_tissue')} is for a model of tiles or images, and not "
            f"{Option('mode', 'mil')}."
        )
    if job.card.outcome:
        raise UsageError(
            f"{Option('other_tissue')} is for classes, not for {Option('task', job.cohort.task)}."
        )
    samples = [job.cohort.samples[index] for index in job.trained_on]
    tissue = [sample for sample in samples if sample.label not in job.card.non_tissue_classes]
    labs = labs_of([(sample, sample.source) for sample in tissue], is_own=True)
    labs += given_labs(other, is_own=False)
    require_apart(labs)
    return labs


def given_labs(inputs: Inputs, *, is_own: bool) -> list[Lab]:
    """Return the labs of one side. Each site of a table is a lab, and otherwise each input is."""
    items = listed(inputs)
    if not items:
        raise UsageError("A tissue check needs images of the model's organ, and of other tissue.")
    named = []
    for item in items:
        for sample in collect_inputs([item]):
            is_path = isinstance(item, str | os.PathLike)
            fallback = shown(str(item)) if is_path else sample.name
            named.append((sample, sample.source or fallback))
    return labs_of(named, is_own=is_own)


def labs_of(samples: Sequence[tuple[Sample, str]], *, is_own: bool) -> list[Lab]:
    """Group samples into labs by their site, or else by the name that each comes with."""
    by_lab = defaultdict(list)
    for sample, name in samples:
        by_lab[sample.site or name].append(sample)
    return [Lab(name, is_own, members) for name, members in by_lab.items()]


def require_apart(labs: Sequence[Lab]) -> None:
    """Refuse a sample that is on both sides."""
    own_samples = [sample for lab in labs if lab.is_own for sample in lab.samples]
    other_samples = [sample for lab in labs if not lab.is_own for sample in lab.samples]
    own_places = {(sample.path.resolve(), sample.region) for sample in own_samples}
    for sample in other_samples:
        if (sample.path.resolve(), sample.region) in own_places:
            raise UsageError(
                f"{sample.title} is given both as the model's organ and as other tissue. Keep one."
            )


@wording_gpu_errors()
def save_with_check(
    model: Model,
    folder: Path,
    labs: Sequence[Lab],
    mpp: float | None,
    compute: Compute,
    progress: Progress,
    windows: int = WINDOWS,
    bar: float | None = None,
) -> Model:
    """Fit a check, and publish the model with it in `folder`. The card names no lab."""
    require_apart(labs)
    views = view_labs(model, labs, windows, mpp, compute, progress)
    scored = [(lab, _held_out_scores(lab, views)) for lab in views]
    own_scored = [(lab, scores) for lab, scores in scored if lab.lab.is_own]
    other_scored = [(lab, scores) for lab, scores in scored if not lab.lab.is_own]
    check = TissueCheck(above=bar or _lowest_bar(own_scored), margin=_MARGIN)
    own_withheld = [_withheld(lab, scores, check, progress) for lab, scores in own_scored]
    other_withheld = [_withheld(lab, scores, check, progress) for lab, scores in other_scored]

    chosen = "given" if bar else "chosen on the own organ's scores"
    method = f"Each lab was held out in turn. The bar was {chosen}."
    if len(own_scored) < 2 or len(other_scored) < 2:
        method = (
            "One side had a single lab, so the check may have learnt that lab and not the organ. "
            "Its patients were held out in its place. Add another lab's images."
        )
        progress.note(method)
    elif not bar and np.mean(other_withheld) < _WEAK:
        progress.note(
            f"At a bar of {check.above:g}, the check misses most other tissue. Add another lab of "
            "the model's organ, or set a lower bar with `wsikit models add-check --bar`."
        )
    measured = CheckFigures(method=method, own_withheld=own_withheld, other_withheld=other_withheld)
    figures = model.card.figures.merged(ModelFigures(tissue_check=measured))
    card = model.card.model_copy(update={"tissue_check": check, "figures": figures})
    head = _fit([(lab, slice(None)) for lab in views])
    return save_model(folder, card, head.tensors("check"), base=model)


def _withheld(lab: LabViews, scores: np.ndarray, check: TissueCheck, progress: Progress) -> float:
    """Return the share of a lab's held-out images that get no label, and tell `progress`."""
    means, sizes = _means(scores, lab.images)
    share = float(np.mean(means > [check.bar(size) for size in sizes]))
    side = "own organ" if lab.lab.is_own else "other tissue"
    progress.note(
        f"{lab.lab.name} ({side}): the label is withheld from {share:.0%} of "
        f"{count(len(means), 'held-out image')}. Their mean score is {scores.mean():.2f}."
    )
    return round(share, 3)


def _fit(parts: Sequence[tuple[LabViews, np.ndarray | slice]]) -> Head:
    """Fit the logit of other tissue to some windows of each lab, in all of their views.

    The two sides weigh the same, and so do the labs of a side.
    """
    tables = [np.concatenate(lab.features[:, windows]) for lab, windows in parts]
    is_other = np.array([not lab.lab.is_own for lab, _ in parts])
    sizes = np.array([len(table) for table in tables])
    labs_on_side = np.bincount(is_other)[is_other.astype(int)]
    shares = np.repeat(0.5 / labs_on_side / sizes, sizes)

    features = np.concatenate(tables)
    centre = features.mean(0)
    variance = features.var(0)
    # The floor keeps a feature that hardly varies from being blown up.
    scale = np.sqrt(variance + 1e-3 * variance.mean() + 1e-12)
    regression = LogisticRegression(C=1 / _PENALTY, max_iter=300)
    regression.fit((features - centre) / scale, np.repeat(is_other, sizes), sample_weight=shares)
    weight = regression.coef_[0] / scale
    bias = regression.intercept_[0] - weight @ centre
    return Head(np.append(weight, bias)[None])


def _held_out_scores(lab: LabViews, views: Sequence[LabViews]) -> np.ndarray:
    """Return the scores of a lab's windows, from heads that never saw them.

    The whole lab is held out. If it is the only one of its side, its cases are held out in folds.
    """
    others = [(other, slice(None)) for other in views if other is not lab]
    has_peer = any(other.lab.is_own == lab.lab.is_own for other, _ in others)
    if has_peer:
        return expit(_fit(others).logits(lab.features[0])[:, 0]).astype(float)
    folds = _folds(lab)
    scores = np.empty(len(folds))
    for fold in np.unique(folds):
        is_held = folds == fold
        head = _fit([*others, (lab, ~is_held)])
        scores[is_held] = expit(head.logits(lab.features[0, is_held])[:, 0])
    return scores


def _folds(lab: LabViews) -> np.ndarray:
    """Return the fold of each of a lab's windows: by case, or for a single case in bands."""
    windows = len(lab.cases)
    if windows < _FOLDS:
        raise UsageError(f"{lab.lab.name} has too little tissue for a check. Add more images.")
    if lab.cases.max() > 0:
        return lab.cases % _FOLDS
    return np.arange(windows) * _FOLDS // windows


def _lowest_bar(own_scored: Sequence[tuple[LabViews, np.ndarray]]) -> float:
    """Return the lowest bar that withholds at most a tenth of each own lab's images and cases."""
    bars = [_LEAST_BAR]
    for lab, scores in own_scored:
        bars.append(scores.mean() + _NEXT_LAB)
        for keys in (lab.images, lab.cases):
            means, sizes = _means(scores, keys)
            bars.append(np.quantile(means - _MARGIN / np.sqrt(sizes), 1 - _OWN_WITHHELD))
    return round(min(float(max(bars)), 1), 3)


def _means(scores: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean score of the windows with each key, and how many those are."""
    sizes = np.bincount(keys)
    return np.bincount(keys, scores) / sizes, sizes
