"""Whether the site gives the label away. A network tells hospitals apart far more easily than
diseases (Howard et al., Nat Commun 12:4423, 2021)."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding

# Cramér's V of two sites that have 65% and 35% of one class.
_TELLING = 0.3
_BY_CHANCE = 0.05


def site_findings(cohort: Cohort) -> Iterator[Finding]:
    """Each patient counts once, however many images they gave."""
    sited = np.array([each.site is not None for each in cohort.samples], bool)
    known = cohort.select(np.flatnonzero(sited & (cohort.labels >= 0)))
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
        f"{table.sum(0).max() / total:.2f}. A model can score well here by recognising a site's "
        "stain or scanner. Rely on figures with whole sites held out"
    )
    shares = table / table.sum(1, keepdims=True)
    items = (
        f"{name}: {row.max():.0%} {known.classes[row.argmax()]}"
        for name, row in zip(names, shares, strict=True)
    )
    ending = ", as they are here." if cohort.by_site else ", as with --group-by site."
    yield Finding("warning", message + ending, tuple(items))
