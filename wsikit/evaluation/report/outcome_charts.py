"""The charts of a report on scores or risks."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wsikit.evaluation.outcomes.survival import kaplan_meier, risk_groups
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.report.charts import COLOURS, GUIDE
from wsikit.results.aggregation import HIGH_RISK

_MOST_DOTS = 2000
_FEW_SCORES = 12


def scatter(values: Values, figure: Figure) -> None:
    """Each answer against its true score. Scores on a few steps are spread sideways."""
    figure.set_size_inches(4.6, 4.4)
    axes, truths, name = figure.subplots(), values.outcomes[0], values.outcome.name
    across, steps = truths, np.unique(truths)
    if 1 < len(steps) <= _FEW_SCORES < len(truths):
        spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(truths))
        across = truths + spread * np.diff(steps).min()
        axes.set_xticks(steps)
    ends = min(across.min(), values.values.min()), max(across.max(), values.values.max())
    axes.plot(ends, ends, **GUIDE)
    alpha = float(np.clip(12 / np.sqrt(len(truths)), 0.1, 0.8))
    dots = axes.scatter(across, values.values, 14, COLOURS[0], alpha=alpha, linewidths=0)
    dots.set_rasterized(len(truths) > _MOST_DOTS)
    axes.set(xlabel=f"True {name}", ylabel=f"Predicted {name}", box_aspect=1)


def survival_curves(patients: Values, figure: Figure) -> None:
    """Kaplan-Meier curves of the risk groups, over the numbers still at risk."""
    figure.set_size_inches(7, 4.4)
    axes, table = figure.subplots(2, 1, sharex=True, height_ratios=(6, 1))
    groups, last = risk_groups(patients), patients.outcomes[0].max() or 1
    ticks = [it for it in MaxNLocator(7, steps=[1, 2, 5]).tick_values(0, last) if 0 <= it <= last]
    for row, (name, (times, events)) in enumerate(groups.items()):
        colour = COLOURS[name == HIGH_RISK]
        steps, shares, low, high = kaplan_meier(times, events)
        axes.step(steps, shares, where="post", color=colour, label=f"{name} ({len(times):,})")
        axes.fill_between(steps, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
        censored = np.unique(times[~events])
        heights = shares[np.searchsorted(steps, censored, "right") - 1]
        axes.plot(censored, heights, "|", color=colour, markersize=6)
        for tick in ticks:
            at_risk = f"{np.sum(times >= tick):,}"
            table.text(tick, row, at_risk, ha="center", va="center", color=colour)
    axes.set(ylabel="Share with no event", ylim=(0, 1.02), xlim=(-0.04 * last, 1.02 * last))
    axes.set(xticks=ticks, xlabel=patients.outcome.headings[0])
    axes.tick_params(labelbottom=True)
    axes.legend()
    table.set_yticks(range(len(groups)), list(groups))
    table.set_ylim(len(groups) - 0.5, -0.5)
    table.set_title("Still at risk", loc="left", fontsize=9)
    table.tick_params(length=0, labelbottom=False)
    table.spines[:].set_visible(False)
