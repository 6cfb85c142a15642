"""Several models as one: the mean of their probabilities for each tile."""

import os
from collections.abc import Sequence

from wsikit.errors import UsageError
from wsikit.models.card import Calibration, ModelCard
from wsikit.models.loading import Model, load_model
from wsikit.results.foci import joint_figures
from wsikit.results.rules import Rule, choose_rule, default_rule

Named = str | os.PathLike[str] | Model


def load_models(model: Named | Sequence[Named], ensemble: bool) -> tuple[Model, ...]:
    """One model, or the members of an ensemble."""
    named = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if len(named) != 1 and not (named and ensemble):
        raise UsageError("Give one --model, or add --ensemble to average several.")
    return tuple(map(load_model, named))


def joint_card(models: Sequence[Model]) -> ModelCard:
    """The card of the soft vote. Classes are in the first model's order; see `class_order`.

    No member's bar for abstaining or fitted threshold was chosen for the vote, so none is kept.
    Members with different rules get the default one.
    """
    first, cards = models[0], [model.card for model in models]
    if len(models) == 1:
        return first.card
    if len({model.digest for model in models}) < len(models):
        raise UsageError("One model is in the ensemble twice. Give each once.")
    for model in models:
        if model.card.slide_head:
            raise UsageError(f"{model.name} gives tiles no probabilities, so it cannot vote.")
        if set(model.card.classes) != set(first.card.classes):
            raise UsageError(
                f"{first.name} and {model.name} have different classes, so they cannot vote: "
                f"{', '.join(first.card.classes)} against {', '.join(model.card.classes)}."
            )
        if _grid(model) != _grid(first):
            raise UsageError(
                f"{first.name} and {model.name} cut images differently, so they cannot vote: "
                f"{first.preprocessing.describe()} against {model.preprocessing.describe()}."
            )
    rules = [choose_rule(card) for card in cards]
    shared = {str(rule) for rule in rules if rule.name == "focus" or rule.target is None}
    is_agreed = (len(shared) == 1 and shared != {"mean"}) or set(rules) == {Rule("mean")}
    positives = {card.positive_class for card in cards} - {None}
    positives = positives or {rule.target for rule in rules} - {None}
    non_tissue = {name for card in cards for name in card.non_tissue_classes}
    joint = first.card.model_copy(
        update={
            "name": " + ".join(sorted(card.name for card in cards)),
            "positive_class": positives.pop() if len(positives) == 1 else None,
            "non_tissue_classes": tuple(name for name in first.card.classes if name in non_tissue),
            "calibration": Calibration(),
            "figures": joint_figures(cards),
        }
        | {
            field: "; ".join(dict.fromkeys(getattr(card, field) for card in cards))
            for field in ("organ", "training_data", "licence")
        }
    )
    rule = shared.pop() if is_agreed else str(default_rule(joint))
    return joint.model_copy(update={"rule": rule, "training": {"rule": rule}})


def class_order(model: Model, card: ModelCard) -> list[int]:
    """The columns of the model's probabilities, in the order of the card's classes."""
    return [model.card.classes.index(name) for name in card.classes]


def _grid(model: Model) -> tuple[object, ...]:
    seen = model.preprocessing
    return seen.scale, seen.window_px, seen.mpp, seen.fit, seen.crop_to_tissue, seen.brightfield
