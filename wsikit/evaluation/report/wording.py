"""Figures in words, the same in the report and on the command line."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wsikit.cohorts.findings import count
from wsikit.evaluation.handfuls import HANDFUL
from wsikit.evaluation.metrics import PER_CLASS, Estimate

MAIN_FIGURES = {
    "classification": ("accuracy", "balanced_accuracy", "auroc"),
    "regression": ("spearman", "r2", "mae"),
    "survival": ("c_index",),
}
DECISIVE = {
    "classification": ("accuracy", "auroc"),
    "regression": ("spearman", "r2"),
    "survival": ("c_index",),
}
"""Those by which a model is set against a baseline. Higher is better."""
UNBEATEN = "The model does not beat the colour baseline by more than chance"
OF_VALUES = {
    "spearman": "Spearman correlation",
    "pearson": "Pearson correlation",
    "r2": "R²",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "c_index": "C-index",
}
NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auroc": "AUROC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "f1": "F1",
    "average_precision": "Average precision",
    "macro_f1": "Macro F1",
    "kappa": "Cohen's kappa",
    "mcc": "MCC",
    "brier": "Brier score",
    "log_loss": "Log loss",
    "calibration_error": "Calibration error",
    **OF_VALUES,
}


def overall_figures(metrics: Mapping[str, Any]) -> list[str]:
    """Those worth showing. Over two classes, a mean sensitivity or specificity is the balanced
    accuracy again, and would pass for that of the disease."""
    names = [name for name in NAMES if name in metrics["intervals"]]
    if metrics["positive_class"]:
        return names
    repeats = ("sensitivity", "specificity", "ppv", "npv") if len(metrics["classes"]) == 2 else ()
    return [name for name in names if name not in ("macro_f1", *repeats)]


def figure_name(name: str, metrics: Mapping[str, Any]) -> str:
    """An overall figure's name, with the class that it is about."""
    if name not in PER_CLASS or (name == "auroc" and len(metrics["classes"]) == 2):
        return NAMES[name]
    positive = None if name == "auroc" else metrics["positive_class"]
    return f"{NAMES[name]} ({positive or 'mean of classes'})"


def in_a_sentence(name: str) -> str:
    return NAMES[name].replace("Acc", "acc")


def format_p(p: float | None) -> str:
    return "p is undefined" if p is None else "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"


def format_ratio(ratio: Mapping[str, Any] | None) -> str:
    if ratio is None:
        return "undefined"
    return "{:.2f} ({:.2f} to {:.2f})".format(ratio["value"], *ratio["interval"])


def format_figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.3f}"


def format_interval(interval: Sequence[float] | None) -> str:
    return "" if interval is None else f"{interval[0]:z.3f} to {interval[1]:z.3f}"


def format_estimate(estimate: Estimate) -> str:
    figure = format_figure(None if math.isnan(estimate.value) else estimate.value)
    return figure if math.isnan(estimate.low) else f"{figure} ({format_interval(estimate[1:])})"


def _decisive(figures: Mapping[str, Any], task: str) -> str:
    return " and ".join(
        f"{format_figure(figures[it])} {in_a_sentence(it)}" for it in DECISIVE[task]
    )


def summarise(metrics: Mapping[str, Any]) -> str:
    """The main figures, as lines for a terminal."""
    task = metrics.get("task", "classification")
    names = MAIN_FIGURES[task] + (
        ("sensitivity", "specificity") if metrics["positive_class"] else ()
    )
    width = max(len(figure_name(name, metrics)) for name in names)
    heading = count(metrics["samples"], metrics["sample"])
    if metrics["unit"] != metrics["sample"]:
        heading += f" of {count(metrics['units'], metrics['unit'])}"
    lines = [metrics["caveat"]] if metrics.get("caveat") else []
    lines.append(f"{heading}, with 95% intervals:")
    for name in names:
        interval = format_interval(metrics["intervals"][name])
        line = f"  {figure_name(name, metrics):<{width}}  {format_figure(metrics[name])}"
        lines.append(f"{line}  ({interval})" if interval else line)
    lines += _of_classes(metrics) if task == "classification" else _of_values(metrics)
    if (colour := metrics.get("baselines", {}).get("colour", {})).get(
        DECISIVE[task][0]
    ) is not None:
        lines.append(f"  Mean colour and glass alone score {_decisive(colour, task)}.")
    if by_site := metrics.get("by_site"):
        lines.append(f"  With whole sites held out, the model scores {_decisive(by_site, task)}.")
    for finding in metrics.get("findings", ()):
        if finding["message"].startswith(UNBEATEN):
            lines.append(f"  {UNBEATEN}.")
        if finding["message"].startswith(HANDFUL):
            lines.append(f"  {finding['message']}")
    if "by_patient" in metrics:
        lines.append(summarise(metrics["by_patient"]))
    return "\n".join(lines)


def _of_classes(metrics: Mapping[str, Any]) -> list[str]:
    lines = []
    found = {
        name: part["sensitivity"] for name, part in metrics["per_class"].items() if part["samples"]
    }
    if not metrics["positive_class"] and min(found.values()) < max(found.values()):
        worst = min(found, key=found.__getitem__)
        interval = format_interval(metrics["per_class"][worst]["intervals"]["sensitivity"])
        sensitivity = f"{found[worst]:.3f} ({interval})" if interval else f"{found[worst]:.3f}"
        lines.append(f"  The weakest class is '{worst}', with a sensitivity of {sensitivity}.")
    if (answered := metrics.get("abstention", {}).get("coverage", 1)) < 1:
        rest = count(round(answered * metrics["samples"]), metrics["sample"])
        accuracy = format_figure(metrics["abstention"]["accuracy"])
        lines.append(
            f"  {1 - answered:.1%} are uncertain, and count as the class that they lean to. "
            f"The accuracy of the rest is {accuracy}, on {rest}."
        )
    guess = metrics["baseline"]
    lines.append(f"  Always answering '{guess['class']}' scores {guess['accuracy']:.3f} accuracy.")
    return lines


def _of_values(metrics: Mapping[str, Any]) -> list[str]:
    if metrics["task"] == "regression":
        guess = metrics["baseline"]
        lines = [f"  Always answering {guess['value']:.4g} errs by {guess['mae']:.3f} on average."]
    else:
        lines = [
            f"  There are {count(metrics['events'], 'event')}, and chance has a C-index of 0.5.",
            f"  High against low risk: hazard ratio {format_ratio(metrics['hazard_ratio'])}, "
            f"log-rank {format_p(metrics['log_rank_p'])}.",
        ]
    if gain := metrics.get("clinical"):
        interval = format_interval(gain["intervals"]["gain"])
        lines.append(
            f"  The clinical columns ({', '.join(gain['columns'])}) alone score "
            f"{format_figure(gain['clinical'])} {NAMES[gain['figure']]}, to which the model adds "
            f"{format_figure(gain['gain'])}{interval and f' ({interval})'}."
        )
    return lines
