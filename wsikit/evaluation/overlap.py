"""Notice when a model is scored on the files that it was trained on."""

from pathlib import Path

from wsikit.atomic import replacing
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.models.loading import TRAINED_ON, Model

_DIGITS = 12


def record_training_files(folder: Path, cohort: Cohort, earlier: Model | None = None) -> None:
    """Keep a short hash of each file's content in the model's folder. No name or id is kept.

    `earlier` is a model that this one builds on, whose files then count too.
    """
    hashes = {fact.digest[:_DIGITS] for fact in cohort.facts if fact.digest}
    hashes |= _recorded(earlier) if earlier else set()
    with replacing(folder / TRAINED_ON) as draft:
        draft.write_text("".join(f"{each}\n" for each in sorted(hashes)), "ascii", "replace")


def seen_by(model: Model, cohort: Cohort) -> tuple[str, ...]:
    """The names of the cohort's files that the model was trained on."""
    seen = _recorded(model)
    pairs = zip(cohort.samples, cohort.facts, strict=True)
    return tuple({each.name: 0 for each, fact in pairs if (fact.digest or "")[:_DIGITS] in seen})


def training_overlap(model: Model, cohort: Cohort) -> list[Finding]:
    names = seen_by(model, cohort)
    message = (
        f"{model.name} was trained on {count(len(names), 'file')} of this data, so these figures "
        "are too high. Score it on other patients."
    )
    return [Finding("warning", message, names)] if names else []


def _recorded(model: Model) -> set[str]:
    record = model.folder / TRAINED_ON
    return set(record.read_text("ascii", "replace").split()) if record.is_file() else set()
