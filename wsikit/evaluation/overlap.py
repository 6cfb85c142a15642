"""Record what a model was trained on, and keep that out of its test."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsikit.atomic import replacing
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import label_key
from wsikit.models.loading import TRAINED_ON, Model

TRAINED_PATIENTS = "trained-patients.txt"
"""Apart from the files' hashes, and never copied with a model: short ids can be guessed."""
_DIGITS = 12


@dataclass(frozen=True)
class Independence:
    """Whether figures come from data that the model has not learnt from."""

    held_out: bool | None = True
    """`None` if that cannot be told."""
    caveat: str | None = None
    """What must be read before the figures."""


HELD_OUT = Independence()


def record_training_data(folder: Path, cohort: Cohort, earlier: Model | None = None) -> None:
    """Keep a short hash of each file's content, and of each patient's id, in the model's folder.

    `earlier` is a model that this one builds on, whose data then counts too.
    """
    for name, hashes in ((TRAINED_ON, _files(cohort)), (TRAINED_PATIENTS, _patients(cohort))):
        if known := set(filter(None, hashes)) | _recorded([earlier] if earlier else [], name):
            with replacing(folder / name) as draft:
                draft.write_text("".join(f"{each}\n" for each in sorted(known)), "ascii", "replace")


def seen_by(model: Model, cohort: Cohort) -> tuple[str, ...]:
    """The names of the cohort's files that the model was trained on."""
    return _names(cohort, _among(_files(cohort), _recorded([model], TRAINED_ON)))


def keep_unseen(
    models: Sequence[Model], cohort: Cohort, scored: NDArray[np.bool_], include_training: bool
) -> tuple[Cohort, Independence]:
    """Leave out the `scored` samples that a model was trained on, with the rest of their patients.

    If that leaves nothing, or with `include_training`, all stay and the caveat says what they are.
    """
    name, files = _named(models), _files(cohort)
    trained = _among(files, _recorded(models, TRAINED_ON))
    seen = scored & np.isin(cohort.units, cohort.units[trained])
    if seen.any():
        names = _names(cohort, seen)
        kin = "copies" if cohort.unit == "image" else f"the same {cohort.unit}s"
        # A blank image has no hash, so it is no sign of new data.
        is_all = not any(files[index] for index in np.flatnonzero(scored & ~seen))
        if is_all or include_training:
            share = "this data" if is_all else f"{count(len(names), 'file')} of this data"
            caveat = (
                f"These are training figures, not a test: {name} has learnt from {share}, or from "
                f"{kin}. {_held_out_figure(models)}"
            )
            return cohort, Independence(False, caveat)
        message = (
            f"Left out {count(len(names), 'file')}, because {name} has learnt from them or from "
            f"{kin}. --include-training scores them too."
        )
        findings = [*cohort.findings, Finding("warning", message, names)]
        kept = np.flatnonzero(~seen)
        cohort, scored = replace(cohort.select(kept), findings=findings), scored[kept]
    return cohort, independence_by_ids(models, cohort.select(np.flatnonzero(scored)))


def independence_by_ids(models: Sequence[Model], cohort: Cohort) -> Independence:
    """An id alone leaves nobody out, because two hospitals may both number patients from 1."""
    shared = _among(_patients(cohort), _recorded(models, TRAINED_PATIENTS))
    if ids := tuple(dict.fromkeys(map(str, compress(_ids(cohort), shared)))):
        message = (
            "These figures may not be held out: this data shares "
            f"{count(len(ids), f'{cohort.unit} id')} with the training data of {_named(models)}. "
            "If they are the same people, take their rows out."
        )
        return Independence(None, str(Finding("warning", message, ids)))
    # Where wsikit fitted only a threshold, the record holds only that threshold's slides.
    is_recorded = all(it.card.training and (it.folder / TRAINED_ON).is_file() for it in models)
    return HELD_OUT if is_recorded else Independence(None)


def _held_out_figure(models: Sequence[Model]) -> str:
    accuracy = models[0].card.figures.get("accuracy")
    if len(models) == 1 and isinstance(accuracy, float):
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


def _patients(cohort: Cohort) -> list[str | None]:
    keys = [each and label_key(each) for each in _ids(cohort)]
    return [key and hashlib.sha256(ascii(key).encode()).hexdigest()[:_DIGITS] for key in keys]


def _recorded(models: Iterable[Model], name: str) -> set[str]:
    files = filter(Path.is_file, (model.folder / name for model in models))
    return {each for file in files for each in file.read_text("ascii", "replace").split()}


def _among(hashes: list[str | None], known: set[str]) -> NDArray[np.bool_]:
    return np.array([each in known for each in hashes], bool)


def _names(cohort: Cohort, marked: NDArray[np.bool_]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(cohort.samples[index].name for index in np.flatnonzero(marked)))
