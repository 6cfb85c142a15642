"""The report's figures, as SVG."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import precision_recall_curve, roc_curve

from wsikit.evaluation.calibration import accuracy_by_coverage
from wsikit.evaluation.metrics import confidence_bins, confusion_matrix
from wsikit.evaluation.predictions import Predictions

Curves = Mapping[str, Sequence[float]]
"""A value per epoch, under names such as `train_loss` and `val_accuracy`."""

# Okabe and Ito's colours, without the yellow, which is too pale for a line.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#777777")
_RIGHT, _WRONG = COLOURS[:2]
GUIDE: dict[str, Any] = {"color": "#999999", "linewidth": 0.8, "linestyle": ":"}
_UNIT_RANGE = (-0.02, 1.02)
_MAX_NUMBERED_CLASSES = 20
_STYLE: Any = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "wsikit",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


def render(draw: Callable[[Figure], None]) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser sets the text, in its own fonts.
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        draw(figure)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def confusion(predictions: Predictions, figure: Figure) -> None:
    counts = confusion_matrix(predictions)
    present = np.flatnonzero(counts.sum(axis=1))
    counts, names = counts[present], [_short(name) for name in predictions.classes]
    shares = counts / counts.sum(axis=1, keepdims=True)
    label_inches = 0.07 * max(map(len, names))
    slanted = label_inches > 0.6
    figure.set_size_inches(
        min(1.9 + label_inches + 0.6 * len(names), 12),
        min(1.2 + slanted * 0.6 * label_inches + 0.45 * len(present), 11),
    )
    axes = figure.subplots()
    mesh = axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for (row, column), number in np.ndenumerate(counts):
        if len(names) <= _MAX_NUMBERED_CLASSES:
            colour = "white" if shares[row, column] > 0.55 else "black" if number else "#999999"
            axes.text(column + 0.5, row + 0.5, f"{number:,}", ha="center", va="center", c=colour)
    tilt = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_xticks(np.arange(len(names)) + 0.5, names, **tilt)  # type: ignore[arg-type]
    axes.set_yticks(np.arange(len(present)) + 0.5, [names[index] for index in present])
    axes.set(xlabel="Predicted", ylabel="True", ylim=(len(present), 0))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    figure.colorbar(mesh, label="Share of the true class", ticks=[0, 0.5, 1])


def ranking(predictions: Predictions, shown: Sequence[int], figure: Figure) -> None:
    """ROC and precision-recall curves of the `shown` classes, each against the rest."""
    roc, precise = figure.subplots(1, 2)
    roc.plot([0, 1], [0, 1], **GUIDE)
    styles = cycle((colour, dashes) for dashes in ("-", "--", ":") for colour in COLOURS)
    lines = []
    for index, (colour, dashes) in zip(shown, styles, strict=False):
        truth, scores = predictions.labels == index, predictions.probabilities[:, index]
        lines += roc.plot(*roc_curve(truth, scores)[:2], color=colour, linestyle=dashes)
        precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
        precise.step(recall, precision, where="post", color=colour, linestyle=dashes)
        if len(shown) == 1:
            precise.axhline(truth.mean(), **GUIDE)
    _square(roc, "1 – specificity", "Sensitivity")
    _square(precise, "Recall (sensitivity)", "Precision (PPV)")
    names = [_short(predictions.classes[index]) for index in shown]
    figure.legend(lines, names, loc="outside right center", ncols=1 + len(names) // 18)


def reliability(predictions: Predictions, figure: Figure) -> None:
    """The reliability diagram, the confidence of right and wrong answers, accuracy by coverage."""
    figure.set_size_inches(9, 3)
    diagram, histogram, selective = figure.subplots(1, 3)
    confidence, correct = predictions.confidence, predictions.correct
    bins = confidence_bins(confidence)
    sizes = np.bincount(bins)
    said, right = (
        np.bincount(bins, each)[sizes > 0] / sizes[sizes > 0] for each in (confidence, correct)
    )
    diagram.plot([0, 1], [0, 1], **GUIDE)
    diagram.plot(said, right, color=_RIGHT, linewidth=0.8)
    diagram.scatter(said, right, 6 + 90 * sizes[sizes > 0] / sizes.max(), _RIGHT, clip_on=False)
    _square(diagram, "Confidence", "Accuracy")

    edges = np.linspace(min(np.floor(confidence.min() * 10) / 10, 0.5), 1, 21)
    for part, colour, name in ((correct, _RIGHT, "Right"), (~correct, _WRONG, "Wrong")):
        heights = np.histogram(confidence[part].clip(edges[0], 1), edges)[0]
        histogram.stairs(heights, edges, fill=True, color=colour, alpha=0.25)
        histogram.stairs(heights, edges, color=colour, label=f"{name} ({part.sum():,})")
    histogram.set(xlabel="Confidence", ylabel=f"{predictions.noun.capitalize()}s", box_aspect=1)
    histogram.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    histogram.legend()

    _, coverage, accuracy = accuracy_by_coverage(confidence, correct)
    selective.plot(coverage, accuracy, color=_RIGHT, marker="." if len(coverage) < 30 else "")
    if predictions.uncertain is not None and (answered := ~predictions.uncertain).any():
        selective.plot(answered.mean(), correct[answered].mean(), "o", color=_WRONG)
    _square(selective, "Coverage (share answered)", "Accuracy")
    selective.set_ylim(min(np.floor(accuracy.min() * 10) / 10, 0.9) - 0.01, 1.01)


def training(runs: Sequence[Curves], figure: Figure) -> None:
    """A panel per quantity, with a line per fold for the training and the validation part."""
    figure.set_size_inches(9, 3)
    parts = {"train": ("Training", _RIGHT), "val": ("Validation", _WRONG)}
    panels: dict[str, list[tuple[str, Sequence[float]]]] = {}
    for name, values in (item for run in runs for item in run.items()):
        part, _, quantity = name.partition("_")
        if part not in parts:
            part, quantity = "train", name
        panels.setdefault(quantity, []).append((part, values))
    lines: dict[str, Line2D] = {}
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (quantity, series) in zip(row, panels.items(), strict=True):
        for part, values in series:
            (lines[parts[part][0]],) = axes.plot(
                np.arange(len(values)) + 1,
                values,
                color=parts[part][1],
                linewidth=1.4 if len(runs) == 1 else 0.9,
                marker="." if len(values) < 15 else "",
            )
        axes.set(xlabel="Epoch", ylabel=quantity.replace("_", " ").capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    figure.legend(list(lines.values()), list(lines), loc="outside right center")


def _square(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up, xlim=_UNIT_RANGE, ylim=_UNIT_RANGE, box_aspect=1)


def _short(name: str) -> str:
    return name if len(name) <= 32 else f"{name[:31]}…"
