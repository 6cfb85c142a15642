"""What napari calls for a dropped path. It asks about every folder, so declining loads nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from wsikit.errors import WsikitError
from wsikit.slides.discovery import RUN_MARKER, is_zarr
from wsikit.slides.formats.suffixes import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from wsikit.slides.formats.table import DICOM

Layers = list[tuple[Any, ...]]
_NOTHING: Layers = [(None,)]  # napari's way to say that there is no layer to add


def get_reader(path: str | list[str]) -> Callable[[Any], Layers] | None:
    """Return `read` if the path may be a slide or a result, and else `None`."""
    if not isinstance(path, str):
        return None
    file = Path(path)
    if file.is_dir():
        ours = (file / RUN_MARKER).exists() or is_zarr(file) or _holds_dicom(file)
    else:
        ours = file.suffix.lower() in SLIDE_SUFFIXES | IMAGE_SUFFIXES
    return read if ours else None


def read(path: str | Path) -> Layers:
    """Return the layers of a slide, of a result, or of the first result in a folder of them."""
    import napari

    from wsikit.viewing.scene import open_scene
    from wsikit_napari.canvas.layers import scene_layers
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
        from wsikit_napari.canvas.world import canvas_of
        from wsikit_napari.qt.notice import tell

        tell(canvas_of(napari.current_viewer()), str(error))
        return _NOTHING
    dock_soon()
    return layers


def sample_slide() -> Layers:
    """Return the layers of a synthetic slide, which is written to the cache the first time."""
    from wsikit.files.cache import cache_dir
    from wsikit.slides.synthetic import write_slide

    path = cache_dir("samples") / "synthetic-slide.svs"
    if not path.exists():
        write_slide(path)
    return read(path)


def _holds_dicom(folder: Path) -> bool:
    return any(any(folder.glob(f"*{suffix}")) for suffix in DICOM.suffixes)
