"""Figures in words, the same in the report and on the command line."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wsikit.cohorts.findings import count
from wsikit.evaluation.metrics import PER_CLASS, Estimate

MAIN_FIGURES = ("accuracy", "balanced_accuracy", "auroc")
UNBEATEN = "The model does not beat the colour baseline by more than chance"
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
}


def overall_figures(metrics: Mapping[str, Any]) -> list[str]:
    """Those worth showing. Over two classes, a mean sensitivity or specificity is the balanced
    accuracy again, and would pass for that of the disease."""
    if metrics["positive_class"]:
        return list(NAMES)
    repeats = ("sensitivity", "specificity", "ppv", "npv") if len(metrics["classes"]) == 2 else ()
    return [name for name in NAMES if name not in ("macro_f1", *repeats)]


def figure_name(name: str, metrics: Mapping[str, Any]) -> str:
    """An overall figure's name, with the class that it is about."""
    if name not in PER_CLASS or (name == "auroc" and len(metrics["classes"]) == 2):
        return NAMES[name]
    positive = None if name == "auroc" else metrics["positive_class"]
    return f"{NAMES[name]} ({positive or 'mean of classes'})"


def format_figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.3f}"


def format_interval(interval: Sequence[float] | None) -> str:
    return "" if interval is None else f"{interval[0]:z.3f} to {interval[1]:z.3f}"


def format_estimate(estimate: Estimate) -> str:
    figure = format_figure(None if math.isnan(estimate.value) else estimate.value)
    return figure if math.isnan(estimate.low) else f"{figure} ({format_interval(estimate[1:])})"


def _main_pair(figures: Mapping[str, Any]) -> str:
    return (
        f"{format_figure(figures['accuracy'])} accuracy and {format_figure(figures['auroc'])} AUROC"
    )


def summarise(metrics: Mapping[str, Any]) -> str:
    """The main figures, as lines for a terminal."""
    names = MAIN_FIGURES + (("sensitivity", "specificity") if metrics["positive_class"] else ())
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
    found = {
        name: part["sensitivity"] for name, part in metrics["per_class"].items() if part["samples"]
    }
    if not metrics["positive_class"] and min(found.values()) < max(found.values()):
        worst = min(found, key=found.__getitem__)
        lines.append(f"  The weakest class is '{worst}', with a sensitivity of {found[worst]:.3f}.")
    if (answered := metrics.get("abstention", {}).get("coverage", 1)) < 1:
        lines.append(
            f"  {1 - answered:.1%} are uncertain, and count as the class that they lean to. "
            f"The accuracy of the rest is {format_figure(metrics['abstention']['accuracy'])}."
        )
    guess = metrics["baseline"]
    lines.append(f"  Always answering '{guess['class']}' scores {guess['accuracy']:.3f} accuracy.")
    if (colour := metrics.get("baselines", {}).get("colour", {})).get("accuracy") is not None:
        lines.append(f"  Mean colour and glass alone score {_main_pair(colour)}.")
    if "by_site" in metrics:
        lines.append(
            f"  With whole sites held out, the model scores {_main_pair(metrics['by_site'])}."
        )
    for finding in metrics.get("findings", ()):
        if finding["message"].startswith(UNBEATEN):
            lines.append(f"  {UNBEATEN}.")
    if "by_patient" in metrics:
        lines.append(summarise(metrics["by_patient"]))
    return "\n".join(lines)
