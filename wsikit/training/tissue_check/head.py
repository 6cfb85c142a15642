"""Give a finished model a second linear head, which tells its own organ from other tissue.

Distance from the training features cannot do that, because another lab lies as far off as another
organ. A head that is shown several labs on each side learns to look past the lab.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from wsikit.training.job import Job
from wsikit.training.tissue_check.views import Lab, LabViews, view_labs

WINDOWS = 1000
NO_CHECK = (
    "None: this model labels any tissue as if it were its own. `wsikit models add-check` adds one."
)
_PENALTY = 0.1
_FOLDS = 3
_OWN_WITHHELD = 0.1
_LEAST_BAR = 0.5
_MARGIN = 0.25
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
    model, compute = load_model(model), Compute(device, precision)
    if not (model.folder and (model.folder / WEIGHTS_FILE).exists() and model.classifies_tiles):
        raise UsageError(
            f"{model.name} cannot take a tissue check. That needs a wsikit model folder whose "
            "model gives tiles probabilities."
        )
    if windows < 20:
        raise UsageError(f"{Option('windows')} must be at least 20, not {windows}.")
    if bar is not None and not 0 < bar < 1:
        raise UsageError(f"{Option('bar')} must lie between 0 and 1, not {bar:g}.")
    require_no_model(out)
    labs = [*given_labs(own, is_own=True), *given_labs(other, is_own=False)]
    return save_with_check(model, out, labs, mpp, compute, progress, windows, bar)


def labs_for(job: Job, other: Inputs) -> list[Lab]:
    """What `train` is to learn a check from. A wrong call fails here, before any training."""
    if job.settings.mode == "mil":
        raise UsageError(
            f"{Option('other_tissue')} is for a model of tiles or images, and not "
            f"{Option('mode', 'mil')}."
        )
    if job.card.outcome:
        raise UsageError(
            f"{Option('other_tissue')} is for classes, not for {Option('task', job.cohort.task)}."
        )
    own = [job.cohort.samples[at] for at in job.trained_on]
    named = [(it, it.source) for it in own if it.label not in job.card.non_tissue_classes]
    require_apart(labs := [*labs_of(named, is_own=True), *given_labs(other, is_own=False)])
    return labs


def given_labs(inputs: Inputs, *, is_own: bool) -> list[Lab]:
    if not (items := listed(inputs)):
        raise UsageError("A tissue check needs images of the model's organ, and of other tissue.")
    named = [
        (
            sample,
            sample.source
            or (shown(str(item)) if isinstance(item, str | os.PathLike) else sample.name),
        )
        for item in items
        for sample in collect_inputs([item])
    ]
    return labs_of(named, is_own=is_own)


def labs_of(samples: Sequence[tuple[Sample, str]], *, is_own: bool) -> list[Lab]:
    """Each sample comes with the name of its lab, for use if it has no site."""
    members = defaultdict(list)
    for sample, name in samples:
        members[sample.site or name].append(sample)
    return [Lab(name, is_own, own) for name, own in members.items()]


def require_apart(labs: Sequence[Lab]) -> None:
    own = {(it.path.resolve(), it.region) for lab in labs if lab.is_own for it in lab.samples}
    for sample in (each for lab in labs if not lab.is_own for each in lab.samples):
        if (sample.path.resolve(), sample.region) in own:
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
    held_out = [_held_out(lab, views) for lab in views]
    own = [(lab, it) for lab, it in zip(views, held_out, strict=True) if lab.lab.is_own]
    check = TissueCheck(above=bar or _bar(own), margin=_MARGIN)
    withheld: dict[bool, list[float]] = {True: [], False: []}
    for each, scores in zip(views, held_out, strict=True):
        means, sizes = _means(scores, each.images)
        share = float(np.mean(means > [check.bar(size) for size in sizes]))
        withheld[each.lab.is_own].append(round(share, 3))
        side = "own organ" if each.lab.is_own else "other tissue"
        progress.note(
            f"{each.lab.name} ({side}): the label is withheld from {share:.0%} of "
            f"{count(len(means), 'held-out image')}. Their mean score is {scores.mean():.2f}."
        )
    chosen = "given" if bar else "chosen on the own organ's scores"
    method = f"Each lab was held out in turn. The bar was {chosen}."
    if min(map(len, withheld.values())) < 2:
        method = (
            "One side had a single lab, so the check may have learnt that lab and not the organ. "
            "Its patients were held out in its place. Add another lab's images."
        )
        progress.note(method)
    elif not bar and np.mean(withheld[False]) < _WEAK:
        progress.note(
            f"At a bar of {check.above:g}, the check misses most other tissue. Add another lab of "
            "the model's organ, or set a lower bar with `wsikit models add-check --bar`."
        )
    measured = CheckFigures(
        method=method, own_withheld=withheld[True], other_withheld=withheld[False]
    )
    figures = model.card.figures.merged(ModelFigures(tissue_check=measured))
    card = model.card.model_copy(update={"tissue_check": check, "figures": figures})
    head = _fit([(lab, slice(None)) for lab in views])
    return save_model(folder, card, head.tensors("check"), base=model)


def _fit(parts: Sequence[tuple[LabViews, np.ndarray | slice]]) -> Head:
    """The two sides weigh the same, and so do the labs of a side."""
    tables = [np.concatenate(each.features[:, rows]) for each, rows in parts]
    sides = np.array([not each.lab.is_own for each, _ in parts])
    sizes = np.array([len(table) for table in tables])
    shares = np.repeat(0.5 / np.bincount(sides)[sides.astype(int)] / sizes, sizes)
    table = np.concatenate(tables)
    centre, variance = table.mean(0), table.var(0)
    scale = np.sqrt(variance + 1e-3 * variance.mean() + 1e-12)
    head = LogisticRegression(C=1 / _PENALTY, max_iter=300)
    head.fit((table - centre) / scale, np.repeat(sides, sizes), sample_weight=shares)
    weight = head.coef_[0] / scale
    bias = head.intercept_[0] - weight @ centre
    return Head(np.append(weight, bias)[None])


def _held_out(lab: LabViews, views: Sequence[LabViews]) -> np.ndarray:
    """Its windows' scores from heads that never saw the lab or, for a side's only lab, the case."""
    others = [(each, slice(None)) for each in views if each is not lab]
    scores = np.empty(len(lab.cases))
    for held in _parts(lab, any(each.lab.is_own == lab.lab.is_own for each, _ in others)):
        head = _fit([*others, *[(lab, ~held)] * (not held.all())])
        scores[held] = expit(head.logits(lab.features[0, held])[:, 0])
    return scores


def _parts(lab: LabViews, can_be_spared: bool) -> Iterator[np.ndarray]:
    if can_be_spared:
        yield np.ones(len(lab.cases), bool)
        return
    if len(lab.cases) < _FOLDS:
        raise UsageError(f"{lab.lab.name} has too little tissue for a check. Add more images.")
    # One slide is cut into bands instead.
    bands = np.arange(len(lab.cases)) * _FOLDS // len(lab.cases)
    folds = lab.cases % _FOLDS if lab.cases.max() else bands
    yield from (folds == fold for fold in np.unique(folds))


def _bar(own: Sequence[tuple[LabViews, np.ndarray]]) -> float:
    """As low as leaves every held-out lab nine tenths of its images, and of its patients."""
    bars = [_LEAST_BAR]
    for lab, scores in own:
        bars.append(scores.mean() + _NEXT_LAB)
        for means, sizes in (_means(scores, lab.images), _means(scores, lab.cases)):
            bars.append(np.quantile(means - _MARGIN / np.sqrt(sizes), 1 - _OWN_WITHHELD))
    return round(min(float(max(bars)), 1), 3)


def _means(scores: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.bincount(keys)
    return np.bincount(keys, scores) / sizes, sizes
