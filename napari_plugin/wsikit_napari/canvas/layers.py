"""A scene as napari's layers. Each carries the scene and its own role in its metadata."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image
from napari.utils.colormaps import Colormap, DirectLabelColormap

from wsikit.results.colours import Colour, as_hex
from wsikit.results.maps.raster import Placed
from wsikit.results.store import Result
from wsikit.results.table import Explanation
from wsikit.viewing.maps import (
    EXPLANATION_RAMP,
    FAINT,
    OPACITY,
    ClassMap,
    Heatmap,
    Ramp,
    colour_limits,
    first_channel,
    heatmaps_of,
)
from wsikit.viewing.scene import Scene
from wsikit_napari.canvas.world import placement

# The keys of a layer's metadata. Only a heatmap's layer has the last.
SCENE = "wsikit_scene"
ROLE = "wsikit_role"
HEATMAP = "wsikit_heatmap"
MAP_ROLES = "heatmap", "classes", "explanation", "taught"

_TISSUE_COLOUR = 0, 158, 115
_MASK_OPACITY = 0.7

LayerData = tuple[Any, dict[str, Any], str]
"""What a reader gives napari: a layer's data, its arguments and its type."""


class LazyLayer(NamedTuple):
    """A layer whose values are not read until it is made."""

    name: str
    visible: bool
    maker: Callable[[], LayerData]

    def make(self) -> LayerData:
        data, arguments, layer_type = self.maker()
        return data, arguments | {"name": self.name, "visible": self.visible}, layer_type


def scene_layers(scene: Scene) -> list[LayerData]:
    """Return all of a scene's layers, with their values read."""
    return [layer.make() for layer in plan_layers(scene)]


def plan_layers(scene: Scene) -> list[LazyLayer]:
    """Return a scene's layers from the bottom up. Only the map that matters most is visible."""
    name = scene.slide.path.name if scene.slide else f"{scene.name} (thumbnail)"
    layers = [LazyLayer(name, True, partial(_slide_layer, scene))]
    if scene.result is not None:
        layers += _result_layers(scene, scene.result)
    return layers


def remade_layer(scene: Scene, channel: str | None) -> LayerData:
    """Return a result's heatmap of a channel, or with none its map of all the classes."""
    assert scene.result is not None
    for heatmap in heatmaps_of(scene.result):
        if heatmap.channel == channel:
            return _heatmap_layer(scene, heatmap)
    return _classes_layer(scene)


def channel_of(metadata: dict[str, Any]) -> str | None:
    """Return the channel that a layer shows, if it is a heatmap."""
    return metadata[HEATMAP].channel if HEATMAP in metadata else None


def layers_with(viewer: ViewerModel, role: str) -> list[Any]:
    return [layer for layer in viewer.layers if layer.metadata.get(ROLE) == role]


def draw_taught_map(viewer: ViewerModel, scene: Scene, classes: ClassMap) -> None:
    """Show the map that follows each stroke. Its layer is kept, since a new one is slow to add."""
    picture = Placed(classes.rgba(), classes.cells.box)
    arguments = _common_arguments(scene, "taught", picture)
    existing = layers_with(viewer, "taught")
    if not existing:
        viewer.layers.append(Image(picture.values, rgb=True, name="taught map", **arguments))
        return
    layer = existing[0]
    if layer.scale.tolist() != arguments["scale"]:
        layer.scale = arguments["scale"]
    if layer.translate.tolist() != arguments["translate"]:
        layer.translate = arguments["translate"]
    layer.data = picture.values


def threshold_of(layer: Image) -> float:
    """Return the share of a heatmap's range under which nothing is drawn."""
    least, _ = layer.metadata[HEATMAP].span
    low, most = layer.contrast_limits
    return max(0.0, (low - least) / (most - least))


def set_threshold(layer: Image, threshold: float) -> None:
    least, _ = layer.metadata[HEATMAP].span
    _, most = layer.contrast_limits
    layer.contrast_limits = colour_limits(least, most, threshold)


def _result_layers(scene: Scene, result: Result) -> list[LazyLayer]:
    layers = []
    if result.tissue is not None:
        make = partial(_mask_layer, scene, "tissue mask", result.tissue, _TISSUE_COLOUR)
        layers.append(LazyLayer("tissue mask", False, make))
    first = first_channel(result)
    heatmaps = heatmaps_of(result)
    # The one that is shown first goes on top of the others.
    for heatmap in sorted(heatmaps, key=lambda heatmap: heatmap.channel == first):
        make = partial(_heatmap_layer, scene, heatmap)
        layers.append(LazyLayer(heatmap.title, heatmap.channel == first, make))
    if result.kind.has_classes:
        is_first = first is None and result.explanation is None
        layers.append(
            LazyLayer(result.kind.class_map_title, is_first, partial(_classes_layer, scene))
        )
    if result.explanation is not None:
        make = partial(_explanation_layer, scene, result.explanation)
        layers.append(LazyLayer(result.explanation.method, True, make))
    return layers


def _slide_layer(scene: Scene) -> LayerData:
    arguments = {"rgb": True, "interpolation2d": "linear", "contrast_limits": (0, 255)}
    if scene.pyramid is None:
        thumbnail = scene.thumbnail()
        return thumbnail.values, arguments | _common_arguments(scene, "slide", thumbnail), "image"
    levels = scene.pyramid.levels
    arguments |= placement(scene, scene.bounds, levels[0].shape)
    arguments["metadata"] = {SCENE: scene, ROLE: "slide"}
    if len(levels) == 1:
        return levels[0][:], arguments, "image"
    return levels, arguments | {"multiscale": True}, "image"


def _heatmap_layer(scene: Scene, heatmap: Heatmap) -> LayerData:
    arguments = _common_arguments(scene, "heatmap", heatmap.cells)
    arguments |= _ramp_arguments(heatmap.ramp, heatmap.first_limits)
    arguments["metadata"][HEATMAP] = heatmap
    return heatmap.cells.values, arguments, "image"


def _explanation_layer(scene: Scene, explanation: Explanation) -> LayerData:
    cells = Placed(explanation.values, explanation.box)
    arguments = _common_arguments(scene, "explanation", cells)
    arguments |= _ramp_arguments(EXPLANATION_RAMP, colour_limits(0.0, 1.0, threshold=0))
    arguments["interpolation2d"] = "linear"
    return cells.values, arguments, "image"


def _classes_layer(scene: Scene) -> LayerData:
    """Return labels in which classes count from 1, and then once more for their unsure cells."""
    cells, colours, faint, _ = scene.class_map
    labels = cells.values + 1
    if faint is not None:
        labels = np.where(faint, labels + len(colours), labels)
    unsure_names = [f"{name} (unsure)" for name in colours]
    arguments = _common_arguments(scene, "classes", cells) | {
        "colormap": _label_colormap(list(colours.values())),
        "features": {"class": ["", *colours, *unsure_names]},
        "opacity": OPACITY,
    }
    return labels, arguments, "labels"


def _mask_layer(scene: Scene, role: str, mask: Placed, colour: Colour) -> LayerData:
    arguments = _common_arguments(scene, role, mask)
    arguments |= {"colormap": _label_colormap([colour]), "opacity": _MASK_OPACITY}
    return mask.values.astype(np.uint8), arguments, "labels"


def _common_arguments(scene: Scene, role: str, cells: Placed) -> dict[str, Any]:
    metadata = {SCENE: scene, ROLE: role}
    return placement(scene, cells.box, cells.values.shape) | {"metadata": metadata}


def _ramp_arguments(ramp: Ramp, limits: tuple[float, float]) -> dict[str, Any]:
    low_colour = "transparent" if ramp.hides_low else None
    colormap = Colormap(ramp.colours, name=f"wsikit {ramp.name}", low_color=low_colour)
    return {"rgb": False, "colormap": colormap, "contrast_limits": limits, "opacity": OPACITY}


def _label_colormap(colours: list[Colour]) -> DirectLabelColormap:
    """Return the colours for labels from 1, followed by the same colours made faint."""
    solid = [f"#{as_hex(colour)}FF" for colour in colours]
    faint = [f"#{as_hex(colour)}{round(255 * FAINT):02X}" for colour in colours]
    by_label = dict(enumerate(solid + faint, start=1))
    return DirectLabelColormap(color_dict={None: "transparent", 0: "transparent"} | by_label)
