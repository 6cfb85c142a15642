"""Make a card state what earlier releases, and other people's models, leave to be guessed.

It is done once, when the card is loaded, so no other code looks at names or versions.
"""

from typing import TYPE_CHECKING

from wsikit.models.history import TrainingRecord

if TYPE_CHECKING:
    from wsikit.models.card import ModelCard


def migrated(card: "ModelCard") -> "ModelCard":
    """Return the card with the rule that it means, and with its stain if its `organ` names it."""
    if card.rule == "mean" and not _chose_mean(card):
        card = card.model_copy(update={"rule": card.default_rule})
    if card.training.only_h_and_e is None and "H&E" in card.organ:
        training = card.training.merged(TrainingRecord(only_h_and_e=True))
        card = card.model_copy(update={"training": training})
    return card


def _chose_mean(card: "ModelCard") -> bool:
    """Return whether a card's `mean` was a choice. A card that was given no rule says so too."""
    if card.name.startswith("tiatoolbox:"):
        return True  # The IDaRS markers, whose authors average the tiles.
    if card.training.rule is None:
        return False
    # In 0.1.0, retraining gave back the first card's values as if they were settings.
    given_back = {"scale", "stain", "target_mpp" if card.preprocessing.mpp else "tile_size"}
    was_retrained = card.training.wsikit == "0.1.0" and card.training.keys() >= given_back
    return not was_retrained
