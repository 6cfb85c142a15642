"""Several models as one: the mean of their probabilities for each tile."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from wsikit.errors import UsageError
from wsikit.models.card import Calibration
from wsikit.models.model import Model


def ensemble(models: Sequence[Model]) -> Model:
    """The soft vote, with its classes in the first model's order.

    No member's bar for abstaining was chosen for the vote, so none is kept.
    """
    first, cards = models[0], [model.card for model in models]
    if len({model.digest for model in models}) < len(models):
        raise UsageError("One model is in the ensemble twice. Give each once.")
    for model in models:
        if model.kind != "probabilities":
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
    non_tissue = {name for card in cards for name in card.non_tissue_classes}
    joint = first.card.model_copy(
        update={
            "name": " + ".join(sorted(card.name for card in cards)),
            "non_tissue_classes": tuple(name for name in first.card.classes if name in non_tissue),
            "calibration": Calibration(),
        }
        | {
            field: "; ".join(dict.fromkeys(getattr(card, field) for card in cards))
            for field in ("organ", "training_data", "licence")
        }
    )
    digest = "+".join(sorted(model.digest for model in models))
    return Model(joint, digest, _no_network, voters=tuple(models))


def mean_vote(model: Model, votes: Sequence[np.ndarray]) -> np.ndarray:
    """The model's (tiles, outputs) from those of each of its members."""
    if not model.voters:
        return votes[0]
    orders = ([*map(each.card.classes.index, model.card.classes)] for each in model.voters)
    return np.mean([vote[:, order] for vote, order in zip(votes, orders, strict=True)], axis=0)


def _no_network() -> NoReturn:
    raise UsageError("An ensemble has a network for each of its members, and none of its own.")


def _grid(model: Model) -> tuple[object, ...]:
    seen = model.preprocessing
    return seen.scale, seen.window_px, seen.mpp, seen.fit, seen.crop_to_tissue, seen.brightfield
