"""What each colour of a map stands for, the same in pictures, the viewer and exports."""

import math
from typing import NamedTuple

import numpy as np

from wsikit.results.colours import Colour, free_colour
from wsikit.results.kinds.base import Caption, looked_caption
from wsikit.results.maps.field import Field
from wsikit.results.maps.raster import Raster
from wsikit.results.maps.tissue_map import Gap
from wsikit.results.nuclei.table import Grade, Nuclei
from wsikit.results.pictures.nuclei import shows_outlines
from wsikit.results.table import TileTable
from wsikit.results.units import format_area

NOT_EXAMINED = "not examined"
NOT_EXAMINED_COLOUR = 40, 40, 40
_UNSURE_BELOW = 0.7


class KeyEntry(NamedTuple):
    """A line of a map's legend, as it is printed."""

    name: str
    colour: Colour | None
    figure: str
    """An area or a score, if it has one."""
    is_hatched: bool = False


UNREADABLE_ENTRY = KeyEntry(Gap.UNREADABLE.words, NOT_EXAMINED_COLOUR, "", is_hatched=True)
"""For the legend of a heatmap, which has no areas."""


def map_colours(table: TileTable) -> dict[str, Colour]:
    """Return the colour of each of the map's classes, with those that only the marks have."""
    colours = dict(table.colours)
    for name in table.map.classes:
        if name not in colours:
            colours[name] = free_colour(colours.values())
    return colours


def ramp_caption(table: TileTable) -> Caption | None:
    """Return the words for a picture in a ramp of colours. One of the classes has none."""
    if table.explanation is not None:
        return looked_caption(table.explanation.method)
    if table.kind.has_classes or shows_outlines(table):
        return None
    return table.kind.caption(table)


def key_title(table: TileTable) -> str:
    """Return the heading of a map's legend."""
    if table.kind.has_nuclei:
        return "Nuclei"
    title = table.kind.class_map_title.capitalize()
    if table.header.is_unfamiliar:
        title = "Not a diagnosis"
    return f"{title}, edited by hand" if table.map.is_edited else title


def key_entries(table: TileTable, *, lists_absent: bool = True) -> list[KeyEntry]:
    """Return each class with its area, and then what was not examined, by its cause.

    On unfamiliar tissue the classes have no areas, since those would read as findings. Without
    `lists_absent`, a class with no area is left out, unless it is the one that the model looks for.
    """
    if table.kind.has_nuclei:
        return nucleus_entries(table.nuclei)
    tissue_map = table.map
    header = table.header
    areas = tissue_map.areas
    entries = []
    for name, colour in map_colours(table).items():
        if name in tissue_map.non_tissue_classes and not areas[name]:
            continue
        is_sought = header.rule is not None and name == table.card.positive_class
        if not (lists_absent or areas[name] or is_sought):
            continue
        area = "" if header.is_unfamiliar else format_area(areas[name], header.area_unit)
        entries.append(KeyEntry(name.replace("_", " "), colour, area))
    for gap, gap_area in tissue_map.unexamined.items():
        area = format_area(gap_area, header.area_unit)
        entries.append(KeyEntry(gap.words, NOT_EXAMINED_COLOUR, area, is_hatched=True))
    return entries


def nucleus_entries(nuclei: Nuclei) -> list[KeyEntry]:
    """Return each grade of the stain with its count, and for DAB its threshold."""
    counts = np.bincount(nuclei.grades, minlength=Grade.REMOVED).tolist()
    names = list(nuclei.grade_names[: Grade.REMOVED if nuclei.is_dab else Grade.WEAK])
    if nuclei.is_dab:
        for grade, threshold in enumerate(nuclei.thresholds, start=Grade.WEAK):
            names[grade] += f", DAB from {threshold:g}"
        names[Grade.PIGMENT] += ", not counted"
    return [
        KeyEntry(name, nuclei.grade_colours[grade], f"{counts[grade]:,}")
        for grade, name in enumerate(names)
    ]


def key_notes(table: TileTable) -> list[str]:
    """Return the lines under a legend, which say what hatching and a fainter fill mean."""
    if table.kind.has_nuclei:
        return []
    notes = []
    if table.map.unexamined:
        notes.append(f"Hatched: {NOT_EXAMINED}")
    bar = _unsure_below(table)
    if bar is not None and not table.header.is_unfamiliar:
        notes.append(f"Fainter fill: under {bar:.0%} sure")
    return notes


def scale_bar(longest_level0: float, mpp: tuple[float, float] | None) -> tuple[float, str]:
    """Return the longest round length up to this one, in level-0 pixels across and in words."""
    per_pixel = mpp[0] if mpp else 1
    longest = longest_level0 * per_pixel
    power = 10.0 ** math.floor(math.log10(longest))
    length = max(digit * power for digit in (1, 2, 5) if digit * power <= longest * 1.000001)
    if not mpp:
        text = f"{length:,g} px (resolution unknown)"
    elif length >= 1000:
        text = f"{length / 1000:g} mm"
    else:
        text = f"{length:g} µm"
    return length / per_pixel, text


def unsure_pixels(table: TileTable, raster: Raster) -> np.ndarray:
    """Return bool (rows, cols): where the model is unsure, and the user has not marked the map.

    On unfamiliar tissue the model counts as unsure everywhere, since it can be very sure there.
    """
    bar = _unsure_below(table)
    if bar is None:
        return np.zeros(raster.shape, bool)
    tissue_map = table.map
    if table.header.is_unfamiliar:
        is_unsure = np.ones(raster.shape, bool)
    else:
        # This is judged for each cell, so that the border between two sure classes stays sure.
        field = tissue_map.field
        margins = field.planes.max(axis=0) - np.float32(bar) * field.planes.sum(axis=0)
        margin_field = Field(margins[None], field.origin_level0, field.cell_level0)
        rows, cols = raster.shape
        is_unsure = margin_field.sampled(raster.box, (rows, cols)).scores(slice(None))[0] < 0
    if tissue_map.edited is not None:
        is_unsure &= ~raster.nearest(tissue_map.edited, tissue_map.box, outside=False)
    return is_unsure


def _unsure_below(table: TileTable) -> float | None:
    """Return the probability under which the model abstains, or else the usual one."""
    if not table.kind.gives_probabilities:
        return None
    return table.card.calibration.uncertain_below or _UNSURE_BELOW
