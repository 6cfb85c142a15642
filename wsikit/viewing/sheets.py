"""A result's maps as finished pictures, for a viewer that cannot colour values itself."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from wsikit.results.kinds.base import Caption, looked_caption
from wsikit.results.units import format_value
from wsikit.slides.geometry import Box
from wsikit.viewing.maps import (
    EXPLANATION_RAMP,
    FAINT,
    Heatmap,
    Ramp,
    colour_limits,
    first_channel,
    heatmaps_of,
)
from wsikit.viewing.scene import Scene

_SHADES = 255


class Sheet(NamedTuple):
    """A map that can be laid over the slide."""

    title: str
    draw: Callable[[], np.ndarray]
    """Returns it as uint8 RGBA."""
    box: Box
    is_first: bool
    ramp: Ramp | None = None
    caption: Caption | None = None
    """The map of all the classes has no `ramp` and no caption."""


def sheets_of(scene: Scene) -> list[Sheet]:
    """Return the maps of a scene's result. None is drawn until it is asked for."""
    result = scene.result
    if result is None or not result.header.tiles or result.header.source.coordinates == "none":
        return []
    first = first_channel(result)
    sheets = []
    if result.explanation is not None:
        method, values, box = result.explanation
        limits = colour_limits(0, 1, threshold=0)
        draw = partial(coloured, values, EXPLANATION_RAMP, limits)
        sheets.append(Sheet(method, draw, box, True, EXPLANATION_RAMP, looked_caption(method)))
    if result.kind.has_classes:
        is_first = first is None and not sheets
        draw = partial(_classes, scene)
        sheets.append(Sheet(result.kind.all_classes_title, draw, result.map.box, is_first))
    for heatmap in heatmaps_of(result):
        draw = partial(_heatmap, heatmap)
        is_first = heatmap.channel == first
        box = result.map.box if result.kind.has_classes else heatmap.cells.box
        caption = _caption(heatmap)
        sheets.append(Sheet(caption.title, draw, box, is_first, heatmap.ramp, caption))
    return sheets


def coloured(values: np.ndarray, ramp: Ramp, limits: tuple[float, float]) -> np.ndarray:
    """Return values as uint8 RGBA, in a ramp that runs between the limits. NaN is clear."""
    low, high = limits
    is_drawn = values > low if ramp.hides_low else ~np.isnan(values)
    shares = (values[is_drawn] - low) / (high - low or 1)
    shades = (shares.clip(0, 1) * _SHADES).round().astype(np.uint8)
    rgba = np.zeros((*is_drawn.shape, 4), np.uint8)
    rgba[is_drawn] = ramp_shades(ramp, _SHADES + 1)[shades]
    return rgba


def ramp_shades(ramp: Ramp, count: int) -> np.ndarray:
    """Return uint8 RGBA (count, 4): evenly spaced colours from one end of a ramp to the other."""
    stops = np.linspace(0, 1, len(ramp.colours))
    shades = np.ones((count, 4))
    for band, levels in enumerate(ramp.colours.T):
        shades[:, band] = np.interp(np.linspace(0, 1, count), stops, levels)
    return (shades * 255).round().astype(np.uint8)


def _classes(scene: Scene) -> np.ndarray:
    return scene.class_map.rgba()


def _heatmap(heatmap: Heatmap) -> np.ndarray:
    sheet = coloured(heatmap.cells.values, heatmap.ramp, heatmap.first_limits)
    if heatmap.result.header.is_unfamiliar:  # In full colour it would read as a finding.
        sheet[..., 3] = sheet[..., 3] * FAINT
    return sheet


def _caption(heatmap: Heatmap) -> Caption:
    low, high = heatmap.first_limits
    least, _ = heatmap.span
    note = f"Clear up to {format_value(low)}" if low > least else ""
    return Caption(heatmap.legend_name, format_value(max(low, least)), format_value(high), note)
