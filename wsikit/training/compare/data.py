"""Load a recipe's data, and check that its external tests are external."""

import numpy as np

from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count, refuse_errors
from wsikit.cohorts.groups import copy_sets, patient_keys
from wsikit.cohorts.readers.columns import Columns
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.training.compare.recipe import Recipe
from wsikit.training.windows.data import load_with_extras


def load_data(recipe: Recipe, progress: Progress) -> tuple[Cohort, dict[str, Cohort]]:
    """The data to train on, and each external test by its name."""
    extras = {path: source for source in recipe.extras.values() for path in source.path}
    mpps, options = {k: v.mpp for k, v in extras.items()}, recipe.data.options(recipe.folder)
    cohort, tests = load_with_extras(recipe.data.path, mpps, options, progress), {}
    for name, test in recipe.tests.items():
        if test.path:
            own = test.options(recipe.folder)
            columns = Columns(own)
            if cohort.outcome:  # As `evaluate` will read it.
                with_task = own.changed(task=cohort.outcome.task)
                columns = Columns(with_task, outcome_headings=cohort.outcome.headings)
            tests[name] = load_cohort(test.path, columns, progress)
            _require_unseen(cohort, tests[name], name)
            if shared := _shared_patients(cohort, tests[name]):
                progress.note(f"{name}: {shared}")
        else:
            progress.note(
                f"The test '{name}' is left out. Give it with {Option('sources', f'{name}=PATH')}."
            )
    return cohort, tests


def _require_unseen(cohort: Cohort, test: Cohort, name: str) -> None:
    sets = copy_sets([*cohort.samples, *test.samples], [*cohort.facts, *test.facts])
    seen = np.flatnonzero(np.isin(sets[len(cohort) :], sets[: len(cohort)]))
    if names := tuple(dict.fromkeys(test.samples[index].name for index in seen)):
        message = f"The test '{name}' holds training images, or copies of them. Take them out."
        refuse_errors([Finding("error", message, names)])


def _shared_patients(cohort: Cohort, test: Cohort) -> str | None:
    """Not refused, because two hospitals may both number their patients from 1."""
    known = set(patient_keys(cohort.samples)) - {None}
    pairs = zip(test.samples, patient_keys(test.samples), strict=True)
    names = tuple({key: str(sample.patient) for sample, key in pairs if key in known}.values())
    message = (
        f"The test shares {count(len(names), 'patient id')} with the training data. If they are "
        "the same people, its figures are too high."
    )
    return str(Finding("warning", message, names)) if names else None
