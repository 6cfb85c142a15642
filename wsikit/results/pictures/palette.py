"""Colours that stand out on H&E: none is pink, purple or violet, as eosin and haematoxylin are.

The first six are from Okabe and Ito's palette for colour-blind readers (2008). Green and yellow
lead, since a translucent blue or red over eosin comes out like a stain again.
"""

from collections.abc import Iterable, Iterator
from colorsys import hsv_to_rgb
from itertools import count, islice

Colour = tuple[int, int, int]

VERMILION = 213, 94, 0
_FIRST = "009E73 F0E442 56B4E9 D55E00 0072B2 E69F00 8FE04A 00E5D4 6B4A1B 14532D 999933"


def colours() -> Iterator[Colour]:
    """Without end. After the chosen ones, hues from orange to sky blue in golden steps."""
    for code in _FIRST.split():
        red, green, blue = bytes.fromhex(code)
        yield red, green, blue
    for step in count():
        shade = hsv_to_rgb(
            0.07 + step * 0.618034 % 1 * 0.5, *((0.5, 1), (1, 0.5), (1, 0.85))[step % 3]
        )
        red, green, blue = (round(255 * each) for each in shade)
        yield red, green, blue


def palette(size: int) -> list[Colour]:
    return list(islice(colours(), size))


def free_colour(taken: Iterable[Colour]) -> Colour:
    used = set(taken)
    return next(each for each in colours() if each not in used)
