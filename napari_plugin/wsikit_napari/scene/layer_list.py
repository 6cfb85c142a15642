"""Put a scene's layers in the viewer, in place of the last scene's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from wsikit_napari.scene.layers import ROLE, SCENE, plan_layers, set_threshold, threshold_of
from wsikit_napari.scene.scene import Scene


def place_scene(viewer: ViewerModel, scene: Scene | None) -> list[Callable[[], None]]:
    """Put in the visible layers, and return a step for each hidden one, to be taken in order.

    napari takes a quarter of a second to add a layer. So hidden ones wait until the slide is
    drawn, and the next slide of a cohort refills the last one's layers.
    """
    wanted = plan_layers(scene) if scene else []
    kept = {it.name: it for it in viewer.layers if _suits(it, scene)}
    # All is read before a layer changes, so that a damaged result leaves the last one whole.
    made = {at: it.make() for at, it in enumerate(wanted) if it.visible or it.name in kept}
    placed = {}
    for index, (data, look, _) in made.items():
        if look["name"] in kept:
            placed[index] = _refill(kept[look["name"]], data, look)
    remove_other_scenes(viewer, scene)

    def add(index: int) -> None:
        below = [it for at, it in sorted(placed.items()) if at < index and it in viewer.layers]
        placed[index] = Layer.create(*made.pop(index, None) or wanted[index].make())
        viewer.layers.insert(viewer.layers.index(below[-1]) + 1 if below else 0, placed[index])

    later: list[Callable[[], None]] = []
    for index in sorted(set(range(len(wanted))) - placed.keys()):
        if wanted[index].visible:
            add(index)
        else:
            later.append(partial(add, index))
    return later


def remove_other_scenes(viewer: ViewerModel, scene: Scene | None) -> None:
    stale = [it for it in viewer.layers if it.metadata.get(SCENE, scene) is not scene]
    if stale:
        viewer.layers.selection.clear()
    for layer in reversed(stale):
        viewer.layers.remove(layer)


def _refill(layer: Any, data: np.ndarray, look: dict[str, Any]) -> Layer:
    threshold = threshold_of(layer) if "contrast_limits" in look else 0
    layer.data, layer.metadata = data, look["metadata"]
    layer.scale, layer.translate = look["scale"], look["translate"]
    if "contrast_limits" in look:
        layer.contrast_limits = look["contrast_limits"]
        set_threshold(layer, threshold)
    return layer


def _suits(layer: Layer, scene: Scene | None) -> bool:
    """Whether a layer has the colours and units that the new scene would give it."""
    old: Scene | None = layer.metadata.get(SCENE)
    if not (old and scene and old.card):
        return False
    is_refillable = layer.metadata[ROLE] not in ("slide", "live")
    return is_refillable and old.units == scene.units and old.card == scene.card
