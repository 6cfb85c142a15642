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
    """Return the data to train on, and each external test by its name."""
    extra_mpps = {path: source.mpp for source in recipe.extras.values() for path in source.path}
    options = recipe.data.options(recipe.folder)
    cohort = load_with_extras(recipe.data.path, extra_mpps, options, progress)
    tests = {}
    for name, test in recipe.tests.items():
        if not test.path:
            progress.note(
                f"The test '{name}' is left out. Give it with {Option('sources', f'{name}=PATH')}."
            )
            continue
        test_options = test.options(recipe.folder)
        columns = Columns(test_options)
        if cohort.outcome:  # As `evaluate` will read it.
            with_task = test_options.changed(task=cohort.outcome.task)
            columns = Columns(with_task, outcome_headings=cohort.outcome.headings)
        tests[name] = load_cohort(test.path, columns, progress)
        _require_unseen(cohort, tests[name], name)
        shared = _shared_patients(cohort, tests[name])
        if shared:
            progress.note(f"{name}: {shared}")
    return cohort, tests


def _require_unseen(cohort: Cohort, test: Cohort, name: str) -> None:
    """Refuse a test that holds training images, or copies of them."""
    sets = copy_sets([*cohort.samples, *test.samples], [*cohort.facts, *test.facts])
    seen = np.flatnonzero(np.isin(sets[len(cohort) :], sets[: len(cohort)]))
    names = tuple(dict.fromkeys(test.samples[index].name for index in seen))
    if names:
        message = f"The test '{name}' holds training images, or copies of them. Take them out."
        refuse_errors([Finding("error", message, names)])


def _shared_patients(cohort: Cohort, test: Cohort) -> str | None:
    """Return a warning if a test has patient ids of the training data.

    That is no error, because two hospitals may both number their patients from 1.
    """
    known = set(patient_keys(cohort.samples)) - {None}
    pairs = zip(test.samples, patient_keys(test.samples), strict=True)
    names = tuple({key: str(sample.patient) for sample, key in pairs if key in known}.values())
    message = (
        f"The test shares {count(len(names), 'patient id')} with the training data. If they are "
        "the same people, its figures are too high."
    )
    return str(Finding("warning", message, names)) if names else None
