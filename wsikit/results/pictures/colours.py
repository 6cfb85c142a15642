"""The colours of classes, the same in pictures, reports, exports and napari."""

import re
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from wsikit.results.pictures.palette import VERMILION, Colour, free_colour

if TYPE_CHECKING:
    from wsikit.models.card import ModelCard

_NON_TISSUE = (187, 187, 187), (119, 119, 119)

# Attention and explanations are no class's probability, so they get a ramp of their own (viridis).
RAMP: Sequence[Colour] = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))
# Evidence has a sign: blue against, white for neither, and the positive class's vermilion for.
SIGNED_RAMP: Sequence[Colour] = ((0, 114, 178), (247, 247, 247), VERMILION)


def class_colours(card: "ModelCard") -> dict[str, Colour]:
    """RGB per class: its teacher's choice, vermilion if positive, and grey if it is not tissue."""
    colours = {}
    for name, code in (card.training.colours or {}).items():
        if name in card.classes and re.fullmatch("[0-9A-Fa-f]{6}", code):
            red, green, blue = bytes.fromhex(code)
            colours[name] = red, green, blue
    if card.positive_class:
        colours.setdefault(card.positive_class, VERMILION)
    greys = cycle(_NON_TISSUE)
    for name in (name for name in card.classes if name not in colours):
        is_tissue = name not in card.non_tissue_classes
        colours[name] = free_colour(colours.values()) if is_tissue else next(greys)
    return {name: colours[name] for name in card.classes}


def as_hex(colour: Colour) -> str:
    """Six digits, with no `#`."""
    return bytes(colour).hex().upper()
