"""What a run does to each input, and the settings that decide its answer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.models.ensemble import ensemble as vote_of
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.options import TileOptions
from wsikit.results.foci import joint_figures
from wsikit.results.pictures.colours import as_hex, class_colours
from wsikit.results.rules import Rule, choose_rule, default_rule

Named = str | os.PathLike[str] | Model
Models = Named | Sequence[Named]

# Raise it when a release changes the tiles or probabilities that the same settings give.
ALGORITHM_VERSION = 2

_WORDS = {
    "model_digest": "the model's weights or card",
    "tile_px": "--tile-size",
    "overlap_px": "--overlap",
    "stain": "--stain",
    "outlined": "--region",
    "rule": "--aggregate",
    "algorithm": "wsikit's algorithm version",
}


@dataclass(frozen=True)
class RunSettings:
    """Small enough to go with every task: the model's weights are not in it."""

    model: Model
    options: TileOptions = field(default_factory=TileOptions)
    compute: Compute = field(default_factory=Compute)
    rule: str | None = None
    """By default the model's own. Features have none."""

    def __post_init__(self) -> None:
        if self.options.spec(self.model.preprocessing) is None and self.options.outlined:
            raise UsageError(f"{self.model.name} takes whole images, so it takes no --region.")
        if self.model.kind != "features":
            object.__setattr__(self, "rule", str(choose_rule(self.model.card, self.rule)))

    @cached_property
    def shared(self) -> dict[str, Any]:
        """What every result in one folder shares, as plain JSON."""
        spec = self.options.spec(self.model.preprocessing)
        stains = {self.options.stain_of(each.preprocessing)[0] for each in self.model.members}
        return {
            "model_digest": self.model.digest,
            "tile_px": spec and list(spec.tile_px),
            "overlap_px": self.options.overlap_px,
            "stain": "+".join(sorted(stains)),
            "outlined": self.options.outlined,
            "algorithm": ALGORITHM_VERSION,
        }

    @property
    def marker(self) -> dict[str, Any]:
        """What a results folder says of itself: the settings, and what its report needs."""
        model, card = self.model, self.model.card
        marker = {"model": model.name, "kind": model.kind, "rule": self.rule} | self.shared
        if model.kind == "features":
            return marker | {"classes": []}
        shown = {"classes", "positive_class", "non_tissue_classes", "organ"}
        colours = {name: as_hex(colour) for name, colour in class_colours(card).items()}
        return marker | card.model_dump(mode="json", include=shown) | {"colours": colours}


def choose_model(model: Models, ensemble: bool) -> Model:
    """One model, or the ensemble of several.

    No member's fitted threshold was chosen for the vote, so none is kept. Members with different
    rules get the default one.
    """
    named = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if len(named) != 1 and not (named and ensemble):
        raise UsageError("Give one --model, or add --ensemble to average several.")
    models = list(map(load_model, named))
    if len(models) == 1:
        return models[0]
    vote, cards = vote_of(models), [each.card for each in models]
    rules = [choose_rule(card) for card in cards]
    shared = {str(rule) for rule in rules if rule.name == "focus" or rule.target is None}
    is_agreed = (len(shared) == 1 and shared != {"mean"}) or set(rules) == {Rule("mean")}
    positives = {card.positive_class for card in cards} - {None}
    positives = positives or {rule.target for rule in rules} - {None}
    positive = positives.pop() if len(positives) == 1 else None
    card = vote.card.model_copy(
        update={"positive_class": positive, "figures": joint_figures(cards)}
    )
    rule = shared.pop() if is_agreed else str(default_rule(card))
    return replace(vote, card=card.model_copy(update={"rule": rule, "training": {"rule": rule}}))


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """In words, how the settings in `now` differ from those in `before`. Empty if they do not."""
    changed = [key for key in _WORDS if key in now and before.get(key) != now[key]]
    if changed and before.get("kind") != now.get("kind"):
        return f"it holds {before.get('kind')}, and this run makes {now['kind']}"
    if "model_digest" in changed and before.get("model") != now.get("model"):
        return f"the model was {before.get('model')}, and is now {now.get('model')}"
    if "model_digest" in changed and now.get("kind") == "features":
        return "the backbone's weights, --tile-size, --target-mpp, --input-size or --stain changed"
    return "; ".join(
        f"{_WORDS[key]} changed"
        if key == "model_digest"
        else f"{_WORDS[key]} was {_shown(before.get(key))}, and is now {_shown(now[key])}"
        for key in changed
    )


def other_settings(out: object, difference: str) -> UsageError:
    return UsageError(f"{out} holds results with other settings: {difference}. Use a new --out.")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "given" if value else "left out"
    return " × ".join(map(str, dict.fromkeys(value))) if isinstance(value, list) else str(value)
