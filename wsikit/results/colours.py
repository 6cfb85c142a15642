"""The colours of classes and of ramps, the same in pictures, reports, exports and napari.

The classes' colours stand out on H&E: none is pink, purple or violet, as eosin and haematoxylin
are. The first six are from Okabe and Ito's palette for colour-blind readers (2008). Green and
yellow lead, since a translucent blue or red over eosin comes out like a stain again. Vermilion is
for tumour, and beside it no class is orange or brown.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from colorsys import hsv_to_rgb, rgb_to_hsv
from itertools import count, cycle, islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsikit.models.card import ModelCard

Colour = tuple[int, int, int]

VERMILION = 213, 94, 0
# Attention and explanations are no class's probability, so they get a ramp of their own (viridis).
RAMP: Sequence[Colour] = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))
# Evidence has a sign: blue against, white for neither, and the positive class's vermilion for.
SIGNED_RAMP: Sequence[Colour] = ((0, 114, 178), (247, 247, 247), VERMILION)

_CHOSEN = "009E73 F0E442 56B4E9 D55E00 0072B2 E69F00 8FE04A 00E5D4 6B4A1B 14532D 999933"
_NON_TISSUE = (187, 187, 187), (119, 119, 119)
# After those, hues run from orange to sky blue in golden steps, in a pale, dark and strong shade.
_FIRST_HUE = 0.07
_HUE_SPAN = 0.5
_GOLDEN_STEP = 0.618034
_SATURATIONS_AND_VALUES = (0.5, 1), (1, 0.5), (1, 0.85)
_WARMEST_HUE_BESIDE_VERMILION = 0.15


def all_colours() -> Iterator[Colour]:
    """Yield the colours for classes in order, without end."""
    yield from map(_from_hex, _CHOSEN.split())
    for step, (saturation, value) in zip(count(), cycle(_SATURATIONS_AND_VALUES)):
        hue = _FIRST_HUE + (step * _GOLDEN_STEP % 1) * _HUE_SPAN
        red, green, blue = (round(255 * share) for share in hsv_to_rgb(hue, saturation, value))
        yield red, green, blue


def palette(size: int) -> list[Colour]:
    """Return the first `size` colours for classes."""
    return list(islice(all_colours(), size))


def free_colour(taken: Iterable[Colour]) -> Colour:
    """Return the first colour for classes that is not taken, nor near a vermilion that is."""
    used = set(taken)
    least_hue = _WARMEST_HUE_BESIDE_VERMILION if VERMILION in used else 0
    unused = (colour for colour in all_colours() if colour not in used)
    return next(colour for colour in unused if rgb_to_hsv(*colour)[0] >= least_hue)


def class_colours(card: "ModelCard") -> dict[str, Colour]:
    """Return each class's colour: its teacher's, vermilion if positive, or grey if not tissue."""
    colours = {}
    for name, code in (card.training.colours or {}).items():
        if name in card.classes and re.fullmatch("[0-9A-Fa-f]{6}", code):
            colours[name] = _from_hex(code)
    if card.positive_class:
        colours.setdefault(card.positive_class, VERMILION)
    greys = cycle(_NON_TISSUE)
    for name in card.classes:
        if name in colours:
            continue
        is_tissue = name not in card.non_tissue_classes
        colours[name] = free_colour(colours.values()) if is_tissue else next(greys)
    return {name: colours[name] for name in card.classes}


def as_hex(colour: Colour) -> str:
    """Return a colour as six digits, with no `#`."""
    return bytes(colour).hex().upper()


def _from_hex(code: str) -> Colour:
    red, green, blue = bytes.fromhex(code)
    return red, green, blue
