"""The layers of a scene. Each carries the scene and its own role in its metadata."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image
from napari.utils.colormaps import Colormap, DirectLabelColormap

from wsikit.results.maps.ranking import leading_channel
from wsikit.results.pictures.blending import UNREADABLE
from wsikit.results.pictures.captions import (
    channel_title,
    evidence_reach,
    is_ranking,
    relative_evidence,
)
from wsikit.results.pictures.colours import RAMP, SIGNED_RAMP, Colour, as_hex
from wsikit.results.store import Result
from wsikit.results.table import Placed
from wsikit_napari.scene.class_map import FAINT, ClassMap
from wsikit_napari.scene.scene import Scene

LayerData = tuple[Any, ...]  # the data, the layer's arguments, and its kind
SCENE, ROLE, CHANNEL = "wsikit_scene", "wsikit_role", "wsikit_channel"
BOX, _LEAST = "wsikit_box", "wsikit_least"
_THRESHOLD = 0.5
_UNDER_ZERO = -1e-3  # What equals the lower limit is not drawn.
OPACITY = 0.4  # Nuclei can still be read under it.
MAP_ROLES = "heatmap", "classes", "explanation", "live"


class LazyLayer(NamedTuple):
    """A layer whose values are not read until it is made."""

    name: str
    visible: bool
    maker: Callable[[], LayerData]

    def make(self) -> LayerData:
        data, look, kind = self.maker()
        return data, look | {"name": self.name, "visible": self.visible}, kind


def scene_layers(scene: Scene) -> list[LayerData]:
    return [layer.make() for layer in plan_layers(scene)]


def plan_layers(scene: Scene) -> list[LazyLayer]:
    """From the bottom up. Over the slide, only the map that matters most starts visible."""
    name = scene.slide.path.name if scene.slide else f"{scene.name} (thumbnail)"
    layers = [LazyLayer(name, True, partial(_slide, scene))]
    result = scene.result
    if result is None:
        return layers
    if result.tissue is not None:
        tissue = partial(_mask, scene, "tissue mask", result.tissue, (0, 158, 115))
        layers.append(LazyLayer("tissue mask", False, tissue))
    kind, first = result.header.kind, first_channel(result)
    for name in sorted(result.channels, key=lambda name: name == first):
        if kind == "probabilities":
            heatmap = partial(_probability, scene, result, name)
            layers.append(LazyLayer(f"{name} probability", name == first, heatmap))
        elif kind != "clusters":
            measure = partial(_evidence if kind == "evidence" else _measure, scene, result, name)
            layers.append(LazyLayer(channel_title(result, name), name == first, measure))
    if result.colours:
        name = "clusters" if kind == "clusters" else "predicted classes"
        is_first = first is None and result.explanation is None
        layers.append(LazyLayer(name, is_first, partial(_classes, scene)))
    if result.explanation is not None:
        method, values, box = result.explanation
        look = {"interpolation2d": "linear"} | _ramp(0.0, 1.0)
        explanation = partial(_layer, scene, "explanation", Placed(values, box), "image", look)
        layers.append(LazyLayer(method, True, explanation))
    if result.header.unreadable_tiles:
        unreadable = partial(_mask, scene, "unreadable", result.unreadable_cells(), UNREADABLE)
        layers.append(LazyLayer("unreadable", True, unreadable))
    return layers


def metadata(scene: Scene, role: str) -> dict[str, Any]:
    return {SCENE: scene, ROLE: role}


def layers_with(viewer: ViewerModel, role: str) -> list[Any]:
    return [layer for layer in viewer.layers if layer.metadata.get(ROLE) == role]


def draw_live_map(viewer: ViewerModel, scene: Scene, classes: ClassMap) -> None:
    """The map that follows each stroke. Its layer is kept, since a new one is slow to add."""
    placed = Placed(classes.rgba(), classes.cells.box)
    data, look, _ = _layer(scene, "live", placed, "image", {"rgb": True, "name": "taught map"})
    layer = next(iter(layers_with(viewer, "live")), None)
    if layer is None:
        viewer.layers.append(Image(data, **look))
        return
    if [layer.scale.tolist(), layer.translate.tolist()] != [look["scale"], look["translate"]]:
        layer.scale, layer.translate = look["scale"], look["translate"]
    layer.data = data


def first_channel(result: Result) -> str | None:
    """The heatmap that is shown first, or None for all the classes or the explanation."""
    if result.explanation is not None or result.header.kind == "clusters":
        return None
    if result.header.is_unfamiliar:  # A lone heatmap of tumour would read as a finding.
        return None
    if result.header.rule == "largest-area" and result.colours and not result.card.positive_class:
        return None
    return result.channels[0] if result.header.kind == "values" else leading_channel(result)


def threshold_of(heatmap: Image) -> float:
    """The share of the map's range under which nothing is drawn."""
    least, (low, most) = heatmap.metadata[_LEAST], heatmap.contrast_limits
    return max(0.0, (low - least) / (most - least))


def set_threshold(heatmap: Image, share: float) -> None:
    least, most = heatmap.metadata[_LEAST], heatmap.contrast_limits[1]
    heatmap.contrast_limits = least + (share or _UNDER_ZERO) * (most - least), most


def _slide(scene: Scene) -> LayerData:
    look: dict[str, Any] = {"rgb": True, "interpolation2d": "linear", "contrast_limits": (0, 255)}
    if scene.pyramid is None:
        assert scene.result is not None
        return _layer(scene, "slide", scene.result.thumbnail, "image", look)
    slide, levels = scene.pyramid.slide, scene.pyramid.levels
    look |= {"metadata": metadata(scene, "slide")}
    look |= scene.placement(slide.bounds, levels[0].shape)
    if len(levels) == 1:
        return levels[0][:], look, "image"
    return levels, look | {"multiscale": True}, "image"


def _probability(scene: Scene, result: Result, name: str) -> LayerData:
    colour = result.colours[name]
    rgb = np.divide(colour, 255)
    fading = Colormap(
        [[*rgb, FAINT], [*rgb, 1]], name=f"wsikit {as_hex(colour)}", low_color="transparent"
    )
    look = {"colormap": fading, "contrast_limits": (_THRESHOLD, 1), "opacity": OPACITY}
    return _layer(scene, "heatmap", result.heatmap(name), "image", look, channel=name)


def _classes(scene: Scene) -> LayerData:
    """Classes count from 1, and then once more for their unsure cells."""
    (top, box), colours, faint, _ = scene.class_map
    look = {
        "colormap": _palette(list(colours.values())),
        "features": {"class": ["", *colours, *(f"{name} (unsure)" for name in colours)]},
        "opacity": OPACITY,
    }
    values = np.where(faint, top + 1 + len(colours), top + 1) if faint is not None else top + 1
    return _layer(scene, "classes", Placed(values, box), "labels", look)


def _measure(scene: Scene, result: Result, name: str) -> LayerData:
    """Attention, or values of the user's own, which have no fixed range."""
    heatmap = relative_evidence(result) if is_ranking(result) else result.heatmap(name)
    finite = heatmap.values[np.isfinite(heatmap.values)]
    # A model's own span gives its slides the same colours, unless one goes beyond it.
    outcome = scene.card.outcome if scene.card and name != "attention" else None
    low, high = outcome.span if outcome else (0, 1e-30)
    least, most = float(finite.min(initial=low)), float(finite.max(initial=high))
    data, look, kind = _layer(scene, "heatmap", heatmap, "image", _ramp(least, most), channel=name)
    look["metadata"][_LEAST] = least
    return data, look, kind


def _evidence(scene: Scene, result: Result, name: str) -> LayerData:
    """Evidence against is drawn too, so this map has no threshold."""
    reach = evidence_reach(result.card)
    colormap = Colormap(np.divide(SIGNED_RAMP, 255), name="wsikit evidence")
    look = {"colormap": colormap, "contrast_limits": (-reach, reach), "opacity": OPACITY}
    data, look, kind = _layer(scene, "heatmap", result.heatmap(name), "image", look, channel=name)
    look["metadata"][_LEAST] = -reach
    return data, look, kind


def _ramp(least: float, most: float) -> dict[str, Any]:
    colormap = Colormap(np.divide(RAMP, 255), name="wsikit attention", low_color="transparent")
    limits = least + _UNDER_ZERO * (most - least), most
    return {"colormap": colormap, "contrast_limits": limits, "opacity": OPACITY}


def _mask(scene: Scene, role: str, mask: Placed, colour: Colour) -> LayerData:
    look = {"colormap": _palette([colour]), "opacity": 0.7}
    return _layer(scene, role, Placed(mask.values.astype(np.uint8), mask.box), "labels", look)


def _palette(colours: list[Colour]) -> DirectLabelColormap:
    codes = [f"#{as_hex(it)}{round(255 * alpha):02X}" for alpha in (1, FAINT) for it in colours]
    by_value = dict(enumerate(codes, 1))
    return DirectLabelColormap(color_dict={None: "transparent", 0: "transparent"} | by_value)


def _layer(
    scene: Scene, role: str, placed: Placed, kind: str, look: dict[str, Any], channel: str = ""
) -> LayerData:
    look = look | scene.placement(placed.box, placed.values.shape)
    if kind == "image":
        look.setdefault("rgb", False)
    about = metadata(scene, role) | {CHANNEL: channel, BOX: placed.box, _LEAST: 0.0}
    return placed.values, look | {"metadata": about}, kind
