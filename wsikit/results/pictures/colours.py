"""The colours of classes, the same in pictures, reports, exports and napari.

They are Okabe and Ito's palette for colour-blind readers (2008), then some of Paul Tol's.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsikit.models.card import ModelCard

Colour = tuple[int, int, int]

_POSITIVE = "D55E00"
_TISSUE = ("56B4E9", "F0E442", "009E73", "332288", "CC79A7", "0072B2", "E69F00", "882255", "999933")
_NON_TISSUE = ("BBBBBB", "777777")

# Attention and explanations are no class's probability, so they get a ramp of their own (viridis).
RAMP: Sequence[Colour] = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))


def class_colours(card: "ModelCard") -> dict[str, Colour]:
    """RGB per class: vermilion for the positive class, and grey for what is not tissue."""
    tissue = cycle(_TISSUE if card.positive_class else (_TISSUE[0], _POSITIVE, *_TISSUE[1:]))
    non_tissue = cycle(_NON_TISSUE)
    colours = {}
    for name in card.classes:
        if name == card.positive_class:
            code = _POSITIVE
        else:
            code = next(non_tissue if name in card.non_tissue_classes else tissue)
        red, green, blue = bytes.fromhex(code)
        colours[name] = red, green, blue
    return colours


def as_hex(colour: Colour) -> str:
    """Six digits, with no `#`."""
    return bytes(colour).hex().upper()
