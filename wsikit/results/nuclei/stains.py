"""Split the colour of each nucleus into its stains, and tell pigment from DAB.

This is Ruifrok and Johnston's colour deconvolution, Anal Quant Cytol Histol 23:291 (2001). It is
linear, so it is applied to the mean density of each nucleus and not to every pixel.
"""

from typing import NamedTuple

import numpy as np

from wsikit.results.nuclei.shapes import DENSITY_OF_LEVEL
from wsikit.stain.hues import DAB, HAEMATOXYLIN

_EOSIN = 0.216, 0.801, 0.558
_HIGHLIGHT_SHARE = 0.03
_HIGHLIGHT_STEP = 4

_LEAST_DENSITY = 0.04
# Haematoxylin absorbs more red light than blue, and DAB less. These are ratios of the two.
_LEAST_BLUE = 1.1
_SURELY_BLUE = 1.4
# A purple counterstain may fail that test, but unlike DAB it absorbs more green light than blue.
_LEAST_PURPLE = 1.3
_OF_THE_BLUEST = 0.75
_LEAST_BLUE_NUCLEI = 10

# For what lies between nuclei, in optical density. Chosen on H&E of six sets, and on Ki67 fields
# whose counterstain was turned purple.
_MOST_EOSIN_IN_DAB = 0.012
_MOST_PINK_IN_DAB = 0.045
_LEAST_PINK_IN_H_AND_E = 0.005
_PLAINLY_BROWN = 0.2
_BROWN_RATIO = 1.15
_NOT_RED = 0.97
_FEWEST_BROWN = 2
_LEAST_BROWN_SHARE = 0.003

_LEAST_BROWN = 0.1
_LEAST_BLACK = 0.5
# The widest gap between the three densities, over their mean.
_MOST_BLACK_SPREAD = 0.12
# Equal parts of the two dyes are grey too, but no nucleus has this much more blue than the bluest.
_LEAST_BLACK_COUNTERSTAIN = 1.4
_LARGEST_GRANULE_UM2 = 6
_MOST_BROWN_AROUND = 0.8
_MOST_GRAININESS = 1.0
_LEAST_COUNTERSTAIN = 0.5


class Stains(NamedTuple):
    """The optical density (N,) of each nucleus's two stains."""

    haematoxylin: np.ndarray
    second: np.ndarray
    """DAB or eosin."""
    is_pigment: np.ndarray
    """Whether it is no nucleus at all, but a deposit."""
    is_under_pigment: np.ndarray
    """Whether it is a blue nucleus whose brown belongs to what lies around it."""


def highlights(pixels: np.ndarray) -> np.ndarray:
    """Return the density (3,) of the lightest of uint8 (H, W, 3), which stands in for glass."""
    colours = pixels[::_HIGHLIGHT_STEP, ::_HIGHLIGHT_STEP].reshape(-1, 3)
    red, green, blue = colours.T
    lightness = red.astype(np.uint16) + green + blue
    count = max(int(_HIGHLIGHT_SHARE * len(colours)), 1)
    lightest = np.argpartition(lightness, -count)[-count:]
    return DENSITY_OF_LEVEL[colours[lightest]].mean(axis=0)


def has_dab(found: np.ndarray, glass: np.ndarray, lacks_eosin: bool) -> bool:
    """Return whether `FOUND` rows are in haematoxylin with DAB, and not in H&E.

    `lacks_eosin` is what the slide's hues say. A purple counterstain passes for eosin there, and
    very pale eosin for none, so the nuclei can overrule it.
    """
    if not len(found):
        return lacks_eosin
    density = found["density"] - glass
    red, green, blue = density.T
    # Here purple may be haematoxylin with eosin, which would hide the eosin between nuclei.
    is_blue = _are_blue(density) & (red > _LEAST_BLUE * blue)
    around = found["density_around"][is_blue if is_blue.any() else slice(None)]
    between = np.median(around - glass, axis=0)
    pink = between[1] - max(between[0], between[2])
    if lacks_eosin:
        has_any_brown = ((blue > _PLAINLY_BROWN) & (blue > red)).any()
        return bool(has_any_brown or pink < _LEAST_PINK_IN_H_AND_E)
    # Cytoplasm that has only the nuclei's own dye and DAB lies in the plane of those two.
    normal = np.cross(DAB, _usual_colour(density[is_blue]))
    eosin = between @ normal / np.linalg.norm(normal)
    is_brown = (blue > _PLAINLY_BROWN) & (blue > _BROWN_RATIO * red) & (blue > _NOT_RED * green)
    has_brown = np.count_nonzero(is_brown) >= max(_FEWEST_BROWN, _LEAST_BROWN_SHARE * len(found))
    return bool(has_brown and eosin < _MOST_EOSIN_IN_DAB and pink < _MOST_PINK_IN_DAB)


def split_h_and_e(found: np.ndarray, glass: np.ndarray) -> Stains:
    """Return the haematoxylin and the eosin of `FOUND` rows. `glass` is a density (3,)."""
    haematoxylin, eosin = _unmixed(found["density"] - glass, HAEMATOXYLIN, _EOSIN)
    none = np.zeros(len(found), bool)
    return Stains(haematoxylin, eosin, none, none)


def split_dab(found: np.ndarray, glass: np.ndarray) -> Stains:
    """Return the haematoxylin and the DAB of `FOUND` rows, and which of them are pigment.

    The counterstain's colour is measured on the slide's own blue nuclei. With a published colour,
    a share of it would pass for DAB, and that share would grow with its strength.
    """
    density = found["density"] - glass
    is_blue = _are_blue(density)
    counterstain = _usual_colour(density[is_blue])
    haematoxylin, dab = _unmixed(density, counterstain, DAB)
    _, dab_around = _unmixed(found["density_around"] - glass, counterstain, DAB)

    usual_blue, darkest_blue = np.inf, 0
    if is_blue.any():
        usual_blue, darkest_blue = np.percentile(haematoxylin[is_blue], (50, 95))
    darkness = density.mean(axis=1)
    is_black = (darkness > _LEAST_BLACK) & (np.ptp(density, axis=1) < _MOST_BLACK_SPREAD * darkness)
    is_black &= haematoxylin > _LEAST_BLACK_COUNTERSTAIN * darkest_blue
    is_granule = found["area_um2"] < _LARGEST_GRANULE_UM2
    is_spread = dab_around > _MOST_BROWN_AROUND * dab
    is_grainy = found["graininess"] > _MOST_GRAININESS * darkness
    is_false_brown = (dab > _LEAST_BROWN) & (is_granule | is_spread | is_grainy)

    has_counterstain = haematoxylin > _LEAST_COUNTERSTAIN * usual_blue
    is_under_pigment = is_false_brown & has_counterstain & ~is_granule & ~is_black
    is_pigment = (is_black | is_false_brown) & ~is_under_pigment
    return Stains(haematoxylin, dab, is_pigment, is_under_pigment)


def _are_blue(density: np.ndarray) -> np.ndarray:
    """Return bool (N,): which of (N, 3) densities are of the counterstain alone."""
    red, green, blue = density.T
    ratios = np.where(red > _LEAST_DENSITY, red / np.maximum(blue, _LEAST_DENSITY / 4), 0)
    bluest = np.percentile(ratios, 99) if len(ratios) else 0
    is_among_bluest = ratios > min(_OF_THE_BLUEST * bluest, _SURELY_BLUE)
    is_purple = green > _LEAST_PURPLE * blue
    return is_among_bluest & ((ratios > _LEAST_BLUE) | is_purple)


def _usual_colour(densities: np.ndarray) -> tuple[float, ...]:
    """Return the median direction of (N, 3) densities, or with few the published haematoxylin."""
    if len(densities) < _LEAST_BLUE_NUCLEI:
        return HAEMATOXYLIN
    directions = densities / np.linalg.norm(densities, axis=1, keepdims=True)
    return tuple(np.median(directions, axis=0).tolist())


def _unmixed(
    density: np.ndarray, first: tuple[float, ...], second: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return how much of two stains comes closest to each of (N, 3) densities."""
    stains = np.array([first, second], np.float32)
    stains /= np.linalg.norm(stains, axis=1, keepdims=True)
    amounts = density @ np.linalg.pinv(stains)
    return amounts[:, 0], amounts[:, 1]
