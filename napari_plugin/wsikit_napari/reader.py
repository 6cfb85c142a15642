"""What napari calls for a dropped path. It asks about every folder, so declining loads nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from wsikit.errors import WsikitError
from wsikit.slides.discovery import RUN_MARKER, is_zarr
from wsikit.slides.suffixes import IMAGE_SUFFIXES, SLIDE_SUFFIXES

Layers = list[tuple[Any, ...]]
_NOTHING: Layers = [(None,)]  # napari's way to say that there is no layer to add


def get_reader(path: str | list[str]) -> Callable[[Any], Layers] | None:
    if not isinstance(path, str):
        return None
    file = Path(path)
    if file.is_dir():
        ours = (file / RUN_MARKER).exists() or is_zarr(file) or any(file.glob("*.dcm"))
    else:
        ours = file.suffix.lower() in SLIDE_SUFFIXES | IMAGE_SUFFIXES
    return read if ours else None


def read(path: str | Path) -> Layers:
    """The layers of a slide, of a result, or of the first result in a folder of them."""
    import napari

    from wsikit_napari.scene.layers import scene_layers
    from wsikit_napari.scene.scene import open_scene
    from wsikit_napari.window import dock_soon, is_interactive

    try:
        scene = open_scene(Path(path))
        # napari would add every hidden layer before it drew any. A script needs them all at once.
        if scene.result is not None and is_interactive():
            dock_soon(scene)
            return _NOTHING
        layers = scene_layers(scene)
    except (WsikitError, OSError) as error:
        if napari.current_viewer() is None:
            raise
        from wsikit_napari.qt.notice import tell
        from wsikit_napari.scene.viewport import canvas_of

        tell(canvas_of(napari.current_viewer()), str(error))
        return _NOTHING
    dock_soon()
    return layers


def sample_slide() -> Layers:
    from wsikit.files.cache import cache_dir
    from wsikit.slides.synthetic import write_slide

    path = cache_dir("samples") / "synthetic-slide.svs"
    return read(path if path.exists() else write_slide(path))
