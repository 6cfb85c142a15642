"""Whether the site gives the label away. A network tells hospitals apart far more easily than
diseases (Howard et al., Nat Commun 12:4423, 2021)."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc, fdtrc

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding
from wsikit.cohorts.outcomes import expected_events

# Cramér's V of two sites that have 65% and 35% of one class.
_TELLING = 0.3
_BY_CHANCE = 0.05
# The share of an outcome's variance that is as telling.
_TELLING_SHARE = 0.06
_OTHER_UNIT = 6
_ADVICE = (
    "A model can score well here by recognising a site's stain or scanner. Rely on figures with "
    "whole sites held out"
)


def site_findings(cohort: Cohort) -> Iterator[Finding]:
    """Each patient counts once, however many images they gave."""
    sited = np.array([each.site is not None for each in cohort.samples], bool)
    known = cohort.select(np.flatnonzero(sited & (cohort.labels >= 0)))
    ending = ", as they are here." if cohort.by_site else ", as with --group-by site."
    if known.outcome and len(known):
        yield from _outcome_findings(known, ending)
    if len(known.classes) < 2:
        return
    names, sites = np.unique(known.column("site"), return_inverse=True)
    table = np.zeros((len(names), len(known.classes)))
    np.add.at(table, (sites, known.labels), 1 / np.bincount(known.units)[known.units])
    total, freedom = table.sum(), np.subtract(table.shape, 1)
    expected = np.outer(table.sum(1), table.sum(0)) / total
    chi_squared = np.sum((table - expected) ** 2 / expected)
    # Less what chance alone would give, which is much where sites are many and small.
    beyond_chance = chi_squared - (freedom.prod() - 1)
    if len(names) < 2 or beyond_chance < _TELLING**2 * total * freedom.min():
        return
    if chdtrc(freedom.prod(), chi_squared) > _BY_CHANCE:
        return
    message = (
        f"The site predicts the label: the site alone gives an accuracy of "
        f"{table.max(1).sum() / total:.2f}, and always answering the largest class gives "
        f"{table.sum(0).max() / total:.2f}. {_ADVICE}"
    )
    shares = table / table.sum(1, keepdims=True)
    items = (
        f"{name}: {row.max():.0%} {known.classes[row.argmax()]}"
        for name, row in zip(names, shares, strict=True)
    )
    yield Finding("warning", message + ending, tuple(items))


def _outcome_findings(cohort: Cohort, ending: str) -> Iterator[Finding]:
    """An analysis of variance, of the scores or of each patient's events less those expected."""
    cases = cohort.select(np.unique(cohort.cases, return_index=True)[1])
    names, sites = np.unique(cases.column("site"), return_inverse=True)
    numbers, observed = cases.outcomes
    sizes, freedom = np.bincount(sites), (len(names) - 1, len(cases) - len(names))
    if min(freedom) < 1:
        return
    medians = np.array([np.median(numbers[sites == site]) for site in range(len(names))])
    items = [f"{name}: median {each:.4g}" for name, each in zip(names, medians, strict=True)]
    if cohort.task == "survival":
        large = medians[sizes >= 10]
        if len(large) and large.max() > _OTHER_UNIT * large.min():
            message = "The sites' times differ so much that they may be in different units."
            yield Finding("warning", f"{message} If so, write them in one.", tuple(items))
        expected = expected_events(numbers, observed, np.ones(len(cases)))
        counts = zip(names, np.bincount(sites, observed), np.bincount(sites, expected), strict=True)
        items = [f"{name}: {seen:.0f} events, {due:.1f} expected" for name, seen, due in counts]
        numbers = observed - expected
    total = np.square(numbers - numbers.mean()).sum() + 1e-300
    within = np.square(numbers - (np.bincount(sites, numbers) / sizes)[sites]).sum()
    noise = max(within, total * 1e-12) / freedom[1]
    share = (total - within - freedom[0] * noise) / (total + noise)
    if (
        share > _TELLING_SHARE
        and fdtrc(*freedom, (total - within) / freedom[0] / noise) < _BY_CHANCE
    ):
        message = f"The site predicts the outcome: it explains {share:.0%} of the variation."
        yield Finding("warning", f"{message} {_ADVICE}{ending}", tuple(items))
