"""Regions that the user draws, to classify or to correct."""

import numpy as np
from napari.layers import Shapes

from wsikit.errors import UsageError
from wsikit_napari.scene.layers import metadata
from wsikit_napari.scene.session import Session


def start_drawing(session: Session) -> None:
    viewer, scene = session.viewer, session.scene
    if scene is None:
        raise UsageError("Open a slide first.")
    if not session.layers("drawing"):
        viewer.add_shapes(
            name="drawn region",
            edge_color="#000000",
            face_color="#56B4E955",
            edge_width=3 / viewer.scene.camera.zoom,
            units=scene.units,
            metadata=metadata(scene, "drawing"),
        )
    layer = session.layers("drawing")[0]
    viewer.layers.selection.active = layer
    layer.mode = "add_polygon_lasso"


def drawn_outlines(session: Session) -> list[np.ndarray]:
    """Closed shapes (vertices, 2) in level-0 pixels, from the selected shapes layer or ours."""
    active = session.viewer.layers.selection.active
    layer = active if isinstance(active, Shapes) else next(iter(session.layers("drawing")), None)
    outlines = []
    if layer is not None and session.scene is not None:
        for points, kind in zip(layer.data, layer.shape_type, strict=True):
            if kind == "ellipse":  # napari keeps the corners of the box around it.
                turn = np.linspace(0, 2 * np.pi, 64, endpoint=False)[:, None]
                across, down = (points[1] - points[0]) / 2, (points[3] - points[0]) / 2
                points = points.mean(axis=0) + np.cos(turn) * across + np.sin(turn) * down
            if kind not in ("line", "path") and len(points) > 2:
                outlines.append(session.scene.to_level0([layer.data_to_world(p) for p in points]))
    if not outlines:
        raise UsageError("Draw a region first: press Draw, then trace it on the slide.")
    return outlines


def finish_drawing(session: Session) -> None:
    for layer in session.layers("drawing"):
        session.viewer.layers.remove(layer)
    session.viewer.layers.selection.active = next(iter(session.layers("slide")), None)
