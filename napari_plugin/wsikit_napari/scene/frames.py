"""Frames around tiles. They are vectors, since napari takes seconds over a thousand shapes."""

import numpy as np
from napari.components import ViewerModel

from wsikit_napari.scene.layers import layers_with, metadata
from wsikit_napari.scene.scene import Scene

FRAME_ROLES = "chosen tile", "corrections"


def frame_tiles(
    viewer: ViewerModel,
    scene: Scene,
    role: str,
    boxes: np.ndarray,
    colours: np.ndarray,
    width: float,
) -> None:
    """Frame level-0 boxes (N, 4) in RGB colours (N, 3), with lines `width` of a tile wide."""
    layer = next(iter(layers_with(viewer, role)), None)
    if not len(boxes):
        if layer is not None:
            layer.data = np.empty((0, 2, 2))
        return
    near, far = 1.5 * width, 1 - 1.5 * width
    # Each side runs half a line's width past the corner, to close it.
    start = np.array([[width, near], [width, far], [near, width], [far, width]])
    end = start + np.array([[1, 0], [1, 0], [0, 1], [0, 1]]) * (1 - 2 * width)
    starts, ends = (
        scene.to_world(boxes[:, None, :2] + it * boxes[:, None, 2:]) for it in (start, end)
    )
    sides = np.stack([starts, ends - starts], axis=2).reshape(-1, 2, 2)
    if layer is None:
        active = viewer.layers.selection.active
        layer = viewer.add_vectors(
            sides,
            name=role,
            vector_style="line",
            opacity=1,
            units=scene.units,
            metadata=metadata(scene, role),
        )
        viewer.layers.selection.active = active
    layer.data = sides
    layer.edge_color = np.repeat(colours / 255, 4, axis=0)
    layer.edge_width = width * float(np.abs(sides[0, 1]).max())
