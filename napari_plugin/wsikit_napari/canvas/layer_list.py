"""Put a scene's layers in the viewer, in place of the last scene's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

from wsikit.viewing.maps import heatmaps_of
from wsikit.viewing.scene import Scene
from wsikit_napari.canvas.layers import (
    HEATMAP,
    ROLE,
    SCENE,
    LayerData,
    channel_of,
    plan_layers,
    remade_layer,
    set_threshold,
    threshold_of,
)
from wsikit_napari.canvas.world import world_units

# In the metadata of a map's layer whose pixels are from before the last mark.
_OUTDATED = "wsikit_outdated"


def place_scene(viewer: ViewerModel, scene: Scene | None) -> list[Callable[[], None]]:
    """Put in the visible layers, and return a step for each hidden one, to be taken in order.

    napari takes a quarter of a second to add a layer. So hidden ones wait until the slide is
    drawn, and the next slide of a cohort refills the last one's layers.
    """
    planned = plan_layers(scene) if scene else []
    reusable = {layer.name: layer for layer in viewer.layers if _can_refill(layer, scene)}
    # All is read before a layer changes, so that a damaged result leaves the last one whole.
    ready = {}
    for index, lazy in enumerate(planned):
        if lazy.visible or lazy.name in reusable:
            ready[index] = lazy.make()

    placed: dict[int, Layer] = {}
    for index, lazy in enumerate(planned):
        if lazy.name in reusable:
            placed[index] = reusable[lazy.name]
            _refill(placed[index], ready.pop(index))
    remove_other_scenes(viewer, scene)

    def add(index: int) -> None:
        layer_data = ready.pop(index) if index in ready else planned[index].make()
        position = _position_for(viewer, placed, index)
        placed[index] = Layer.create(*layer_data)
        viewer.layers.insert(position, placed[index])

    later: list[Callable[[], None]] = []
    for index, lazy in enumerate(planned):
        if index in placed:
            continue
        if lazy.visible:
            add(index)
        else:
            later.append(partial(add, index))
    return later


def pass_to_edited(viewer: ViewerModel, scene: Scene, ready: LayerData | None) -> None:
    """Hand the layers to the same scene after an edit. Only the map that is `ready` is redrawn."""
    assert scene.result is not None
    heatmaps = {heatmap.channel: heatmap for heatmap in heatmaps_of(scene.result)}
    for layer in viewer.layers:
        metadata = layer.metadata
        if SCENE not in metadata:
            continue
        metadata[SCENE] = scene
        if metadata[ROLE] not in ("heatmap", "classes"):
            continue
        channel = channel_of(metadata)
        if ready is not None and channel == channel_of(ready[1]["metadata"]):
            _refill(layer, ready)
            continue
        metadata[_OUTDATED] = True
        if channel is not None:
            metadata[HEATMAP] = heatmaps[channel]


def bring_up_to_date(layer: Layer) -> None:
    """Redraw a map's layer if there has been an edit since it was drawn."""
    if _OUTDATED in layer.metadata:
        _refill(layer, remade_layer(layer.metadata[SCENE], channel_of(layer.metadata)))


def remove_other_scenes(viewer: ViewerModel, scene: Scene | None) -> None:
    """Remove the layers of any scene but this one. Other plugins' layers stay."""
    ours = [layer for layer in viewer.layers if SCENE in layer.metadata]
    stale = [layer for layer in ours if layer.metadata[SCENE] is not scene]
    if stale:
        viewer.layers.selection.clear()
    for layer in reversed(stale):
        viewer.layers.remove(layer)


def _position_for(viewer: ViewerModel, placed: dict[int, Layer], index: int) -> int:
    """Return the place just above the nearest planned layer under `index` that is in the viewer."""
    for below in reversed(range(index)):
        if below in placed and placed[below] in viewer.layers:
            return viewer.layers.index(placed[below]) + 1
    return 0


def _refill(layer: Any, layer_data: LayerData) -> None:
    """Give a layer new values. A heatmap keeps its threshold."""
    data, arguments, _ = layer_data
    threshold = threshold_of(layer) if HEATMAP in layer.metadata else None
    # Marks may bring classes of their own.
    if "features" in arguments and list(layer.features["class"]) != arguments["features"]["class"]:
        layer.features = arguments["features"]
        layer.colormap = arguments["colormap"]
    layer.data = data
    layer.metadata = arguments["metadata"]
    layer.scale = arguments["scale"]
    layer.translate = arguments["translate"]
    if "contrast_limits" in arguments:
        layer.contrast_limits = arguments["contrast_limits"]
    if threshold is not None:
        set_threshold(layer, threshold)


def _can_refill(layer: Layer, scene: Scene | None) -> bool:
    """Whether a layer has the colours and units that the new scene would give it."""
    old: Scene | None = layer.metadata.get(SCENE)
    if old is None or scene is None or old.card is None:
        return False
    if layer.metadata[ROLE] in ("slide", "taught"):
        return False
    return world_units(old) == world_units(scene) and old.card == scene.card
