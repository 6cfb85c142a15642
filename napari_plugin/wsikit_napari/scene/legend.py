"""What the colours on the slide mean, in the canvas's corner."""

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QPainter

from wsikit.results.pictures.captions import channel_title
from wsikit.results.pictures.colours import RAMP, SIGNED_RAMP, Colour
from wsikit.results.table import Placed
from wsikit_napari.scene.class_map import ClassMap
from wsikit_napari.scene.layers import BOX, ROLE, threshold_of
from wsikit_napari.scene.stage import Stage

_MOST_CLASSES = 16
_MARGIN_PX, _SWATCH_PX, _LONGEST_PX = 8, 12, 260


def shown_map(stage: Stage) -> ClassMap | None:
    """The map on show, as classes. A heatmap is one class: what is over its threshold."""
    layer, result, channel = stage.map_layer(), stage.result, stage.look.channel
    if layer is None or stage.look.hidden or layer.metadata[ROLE] == "explanation":
        return None
    if stage.live is not None:
        return stage.live.map
    assert stage.scene is not None
    assert result is not None
    if channel is None:
        return stage.scene.class_map
    if result.header.kind == "evidence":
        sides = np.select([layer.data > 0, layer.data < 0], [0, 1], -1)
        colours = {channel_title(result, channel): SIGNED_RAMP[-1], "against it": SIGNED_RAMP[0]}
        return ClassMap(Placed(sides, layer.metadata[BOX]), colours)
    if result.header.kind == "attention":
        name, colour = f"{channel_title(result, channel)} (not a probability)", RAMP[-1]
    elif result.header.kind == "values":
        name, colour = "{}, from {:.3g} to {:.3g}".format(channel, *layer.contrast_limits), RAMP[-1]
    else:
        name = f"{channel}, probability over {threshold_of(layer):.2f}"
        colour = result.colours[channel]
    over = np.where(layer.data > layer.contrast_limits[0], 0, -1)
    faint = over == 0 if stage.is_unfamiliar else None
    return ClassMap(Placed(over, layer.metadata[BOX]), {name: colour}, faint)


def draw_legend(painter: QPainter, stage: Stage, shown: ClassMap | None, is_part: bool) -> None:
    lines: list[tuple[str, Colour | None]] = list(shown.colours.items()) if shown else []
    if len(lines) > _MOST_CLASSES:
        lines[_MOST_CLASSES - 1 :] = [(f"and {len(lines) - _MOST_CLASSES + 1} more", None)]
    if shown and stage.is_unfamiliar:
        lines.append(("Unfamiliar tissue: do not rely on this", None))
    elif shown and shown.faint is not None and shown.faint.any() and not stage.look.outlines:
        lines.append((shown.faint_means, None))
    if stage.look.hidden:
        lines.append(("The map is hidden (H)", None))
    if is_part:
        lines.append(("Darkened: not examined", None))
    if stage.scene and stage.scene.slide is None:
        lines.append(("Thumbnail only: the slide has moved", None))
    if not lines:
        return
    metrics, indent = painter.fontMetrics(), _SWATCH_PX + 6
    lines = [
        (metrics.elidedText(it, Qt.TextElideMode.ElideMiddle, _LONGEST_PX), c) for it, c in lines
    ]
    width = max(metrics.horizontalAdvance(words) + indent * bool(c) for words, c in lines)
    step, left = metrics.height() + 2, 2 * _MARGIN_PX
    box = _MARGIN_PX, _MARGIN_PX, width + 2 * _MARGIN_PX, step * len(lines) + _MARGIN_PX
    painter.fillRect(*box, QColor(30, 32, 38, 215))
    painter.setPen(QColor("white"))
    for index, (words, colour) in enumerate(lines):
        top = _MARGIN_PX + 5 + index * step
        if colour:
            painter.fillRect(left, top + 1, _SWATCH_PX, _SWATCH_PX, QColor(*colour))
        painter.drawText(left + indent * bool(colour), top + metrics.ascent(), words)
