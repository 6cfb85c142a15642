"""What a slide-level model's map means, in the same words in pictures, reports and napari."""

from typing import NamedTuple

import numpy as np

from wsikit.models.card import ModelCard
from wsikit.results.table import Placed, TileTable
from wsikit.results.units import format_value

# Log-odds of 4 are a probability of 0.98.
_SURE_LOG_ODDS = 4.0


class Caption(NamedTuple):
    """A legend's title, the words at the two ends of its colours, and the line under them."""

    title: str
    low: str
    high: str
    note: str


def looked(method: str) -> Caption:
    return Caption(method, "least", "most", "Where the model looked, not a probability")


def map_caption(result: TileTable) -> Caption:
    """Return the caption of a result of attention or of evidence."""
    if is_ranking(result):
        return Caption("relative evidence", "lowest", "highest", "Compares this slide's tiles only")
    if result.header.kind == "attention":
        return looked("attention")
    card, name = result.card, result.evidence_for
    reach = format_value(evidence_reach(card))
    if card.outcome is None:
        title, note = f"evidence for {name}", "Each tile's log-odds; 0 favours neither"
        return Caption(title, f"-{reach} against", f"+{reach} for", note)
    if card.outcome.task == "survival":
        note = "Each tile's risk; 0 is the median patient's"
    else:
        note = f"Each tile's value less {format_value(card.outcome.offset)}, the usual one"
    return Caption(f"evidence for a higher {name}", f"-{reach} lower", f"+{reach} higher", note)


def map_sentence(result: TileTable) -> str:
    """Return the caption as a sentence that holds for all the slides of the result's model."""
    caption = map_caption(result)
    if result.header.kind == "attention":
        return f"Maps show {caption.title}, with the {caption.high} in yellow. {caption.note}."
    title = caption.title
    if len(result.classes) > 2 and not result.card.positive_class:
        title = "evidence for the slide's most probable class"
    return f"Maps show each tile's {title} in orange, and against it in blue."


def channel_title(result: TileTable, channel: str) -> str:
    """Return what to call a channel in front of a reader."""
    is_slide_level = result.header.kind in ("attention", "evidence")
    return map_caption(result).title if is_slide_level else channel


def evidence_reach(card: ModelCard) -> float:
    """Return the evidence that has the fullest colour, which is the same on every slide."""
    if card.outcome is None:
        return _SURE_LOG_ODDS
    low, high = card.outcome.span
    return (high - low) / 2 or 1.0


def is_ranking(result: TileTable) -> bool:
    """Whether release 0.2.0 stored it as `attention` for a model that has none.

    Such weights are a softmax of the tiles' evidence: their order is right, and their sign is lost.
    """
    if result.header.kind != "attention" or result.card.slide_head is None:
        return False
    return result.card.slide_head.pooling != "attention"


def relative_evidence(result: TileTable) -> Placed:
    """Return such a result's map with the softmax undone, from 0 to 1."""
    weights, box = result.heatmap("attention")
    evidence = np.log(np.maximum(weights, np.finfo(np.float32).tiny))
    lowest = np.nanmin(evidence, initial=0)
    highest = np.nanmax(evidence, initial=lowest)
    return Placed((evidence - lowest) / (highest - lowest or 1), box)
