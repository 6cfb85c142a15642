"""Record what a model was trained on, and keep that out of its test."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import label_key
from wsikit.errors import UsageError
from wsikit.evaluation.likeness import are_faint, look_familiar, training_looks
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import ModelCard
from wsikit.models.folder import (
    TRAINED_ON,
    TRAINED_PATIENTS,
    TrainedOn,
    report_folder,
)
from wsikit.models.model import Model

_DIGITS = 12
_FILE = "file "


@dataclass(frozen=True)
class Independence:
    """Whether figures come from data that the model has not learnt from."""

    held_out: bool | None = True
    """`None` if that cannot be told."""
    caveat: str | None = None
    """What must be read before the figures."""


HELD_OUT = Independence()


def fingerprint_training_data(
    card: ModelCard,
    cohort: Cohort,
    earlier: Iterable[Model | None] = (),
    mpp: float | None = None,
    progress: Progress = SILENT,
) -> TrainedOn:
    """Return the record of its data that a model of this card is saved with.

    `earlier` are the models that it builds on or imitates, whose data counts too. `mpp`, here and
    below, is the resolution of the files that state none.
    """
    donors = [model for model in earlier if model]
    files = _recorded(donors, TRAINED_ON).union(filter(None, _files(cohort)))
    patients = _recorded(donors, TRAINED_PATIENTS).union(filter(None, _patients(cohort)))
    looks = training_looks(card.preprocessing, cohort, donors, mpp, progress)
    return TrainedOn(frozenset(files), looks, frozenset(patients))


def seen_by(model: Model, cohort: Cohort, mpp: float | None = None) -> tuple[str, ...]:
    """The names of the cohort's files that the model was trained on, in any form."""
    return _names(cohort, _seen_in_training([model], cohort, mpp, SILENT))


def keep_unseen(
    models: Sequence[Model],
    cohort: Cohort,
    fitting: NDArray[np.bool_],
    include_training: bool,
    mpp: float | None,
    progress: Progress,
) -> tuple[Cohort, Independence]:
    """Leave out the samples that a model was trained on, with the rest of their patients.

    If that leaves nothing to score, or with `include_training`, they stay and the caveat says what
    they are. Those marked as `fitting` a threshold always go, even if only their id is known.
    """
    name = _named(models)
    kin = "copies" if cohort.unit == "image" else f"the same {cohort.unit}s"
    seen = np.isin(cohort.units, cohort.units[_seen_in_training(models, cohort, mpp, progress)])
    named = _share_ids(models, cohort)
    unfit = fitting & (seen | np.isin(cohort.units, cohort.units[named]))
    if names := _names(cohort, unfit):
        why = f"{name} has learnt from them, or from data under the same {cohort.unit} ids"
        if unfit[fitting].all():
            message = (
                f"No threshold can be fitted on these files, because {why}. Give validation "
                "slides of other patients. If these are others, give them other ids."
            )
            raise UsageError(str(Finding("error", message, names)))
        message = f"Left {count(len(names), 'file')} out of the threshold's fit, because {why}."
        cohort = _without(cohort, unfit, Finding("warning", message, names))
        seen, fitting = seen[~unfit], fitting[~unfit]
    if names := _names(cohort, seen):
        scored = fitting if fitting.all() else ~fitting
        is_all = (seen | are_faint(cohort))[scored].all()
        if is_all or include_training:
            share = "this data" if is_all else f"{count(len(names), 'file')} of this data"
            caveat = (
                f"These are training figures, not a test: {name} has learnt from {share}, or from "
                f"{kin}. {_held_out_figure(models)}"
            )
            return cohort, Independence(False, caveat)
        message = (
            f"Left out {count(len(names), 'file')}, because {name} has learnt from them or from "
            f"{kin}. {Option('include_training', True)} scores them too."
        )
        cohort = _without(cohort, seen, Finding("warning", message, names))
    return cohort, independence_by_ids(models, cohort)


def independence_by_ids(models: Sequence[Model], cohort: Cohort) -> Independence:
    """An id alone leaves nobody out, because two hospitals may both number patients from 1."""
    shared = _share_ids(models, cohort)
    if ids := tuple(dict.fromkeys(map(str, compress(_ids(cohort), shared)))):
        message = (
            "These figures may not be held out: this data shares "
            f"{count(len(ids), f'{cohort.unit} id')} with the training data of {_named(models)}. "
            "If they are the same people, take their rows out."
        )
        return Independence(None, str(Finding("warning", message, ids)))
    return HELD_OUT if all(map(has_records, models)) else Independence(None)


def has_records(model: Model) -> bool:
    """Whether its folder lists all that it has learnt from."""
    # Where wsikit fitted only a threshold, the record holds only that threshold's slides.
    # Such a card says nothing of its training, but for the stain that loading may have stated.
    training = model.card.training.without("only_h_and_e")
    is_whole = training and not training.unrecorded_teacher
    return bool(is_whole and model.folder and (model.folder / TRAINED_ON).is_file())


def _seen_in_training(
    models: Sequence[Model], cohort: Cohort, mpp: float | None, progress: Progress
) -> NDArray[np.bool_]:
    seen = _among(_files(cohort), _recorded(models, TRAINED_ON))
    for model in models:
        rest = np.flatnonzero(~seen)
        seen[rest] = look_familiar(model, cohort.select(rest), mpp, progress)
    return seen


def _without(cohort: Cohort, marked: NDArray[np.bool_], why: Finding) -> Cohort:
    return replace(cohort.select(np.flatnonzero(~marked)), findings=[*cohort.findings, why])


def _held_out_figure(models: Sequence[Model]) -> str:
    accuracy = models[0].card.figures.accuracy
    if len(models) == 1 and accuracy is not None:
        return f"On held-out data its accuracy was {accuracy:.3f}."
    return "Expect less on new patients."


def _named(models: Sequence[Model]) -> str:
    return " or ".join(model.name for model in models)


def _files(cohort: Cohort) -> list[str | None]:
    return [fact.digest and fact.digest[:_DIGITS] for fact in cohort.facts]


def _ids(cohort: Cohort) -> list[str | None]:
    """A slide stands in for its unknown patient, under the name that `tile` gives its tiles."""
    return [
        sample.patient or sample.slide or (sample.name if fact.is_whole_slide else None)
        for sample, fact in zip(cohort.samples, cohort.facts, strict=True)
    ]


def _file_names(cohort: Cohort) -> list[tuple[str, ...]]:
    """What the table of its tiles would call a slide that has no id."""
    return [
        (sample.path.name, sample.path.stem) if given == sample.name else ()
        for sample, given in zip(cohort.samples, _ids(cohort), strict=True)
    ]


def _patients(cohort: Cohort) -> list[str | None]:
    files = [_hashed(_FILE + name) for names in _file_names(cohort) for name in names]
    return [*(each and _hashed(each) for each in _ids(cohort)), *files]


def _share_ids(models: Sequence[Model], cohort: Cohort) -> NDArray[np.bool_]:
    """An id matches a file's name, but two files' names do not: many folders hold a `1.svs`."""
    known, pairs = (
        _recorded(models, TRAINED_PATIENTS),
        zip(_ids(cohort), _file_names(cohort), strict=True),
    )
    keys = [[each, *(names or [_FILE + each])] if each else [] for each, names in pairs]
    return np.array([not known.isdisjoint(map(_hashed, each)) for each in keys], bool)


def _hashed(name: str) -> str:
    return hashlib.sha256(ascii(label_key(name)).encode()).hexdigest()[:_DIGITS]


def _recorded(models: Sequence[Model], name: str) -> set[str]:
    folders = [model.folder for model in models if model.folder]
    if name == TRAINED_PATIENTS:
        folders += filter(None, map(report_folder, models))
    files = filter(Path.is_file, (folder / name for folder in folders))
    return {each for file in files for each in file.read_text("ascii", "replace").split()}


def _among(hashes: list[str | None], known: set[str]) -> NDArray[np.bool_]:
    return np.array([each in known for each in hashes], bool)


def _names(cohort: Cohort, marked: NDArray[np.bool_]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(cohort.samples[index].name for index in np.flatnonzero(marked)))
