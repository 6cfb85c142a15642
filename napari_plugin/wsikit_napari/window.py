"""Put the panels into a napari window, or start one."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from wsikit.errors import UsageError, missing_extra
from wsikit.slides.discovery import RUN_MARKER
from wsikit.slides.remote.paths import as_path
from wsikit_napari.qt.process import no_collecting

if TYPE_CHECKING:
    import napari

    from wsikit.viewing.scene import Scene
    from wsikit_napari.workbench import Workbench

_WELCOME = "Press Open slide… or Ctrl+O,\nor drop a slide or a folder of results here."
_WINDOW_PX = 1600, 1000
_SCREEN_VARIABLES = "DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"
_OPEN_FILE_ACTION = "napari.window.file.open_files_dialog"
_OPEN_FOLDER_ACTION = "napari.window.file.open_folder_dialog"


def view(given: Path | str | None) -> None:
    """Open napari on a result, a folder of results or a slide, until its window is closed.

    With none of these, it opens where the user left off.
    """
    path = None if given is None else as_path(given)
    if path is not None and not path.exists():
        raise UsageError(f"{path} does not exist. Give a result, a folder of results or a slide.")
    if find_spec("napari") is None:
        raise missing_extra("napari", "wsikit view")
    # With no display, Qt would abort the process.
    has_screen = any(os.environ.get(name) for name in _SCREEN_VARIABLES)
    if sys.platform == "linux" and not has_screen:
        raise UsageError(
            "There is no display to open napari on. Add --web to see results in a browser, or "
            "connect with `ssh -X`."
        )
    import napari

    from wsikit.viewing.scene import open_scene

    is_folder = path is not None and (path / RUN_MARKER).exists()
    # Opened before the window, so that a file that cannot be read is an error in the terminal.
    scene = None if path is None or is_folder else open_scene(path)
    workbench = dock(napari.Viewer(title="wsikit", show_welcome_screen=False))
    take_over_window(workbench)
    workbench.marks.welcome = _WELCOME
    if path is not None and is_folder:
        workbench.open(path)
    else:
        if scene is not None:
            workbench.stage.show(scene)
        workbench.resume()
    napari.run()


def dock(viewer: "napari.Viewer") -> "Workbench":
    """Return the window's panels, which are added if they are not there yet."""
    with no_collecting():
        holder, workbench = viewer.window.add_plugin_dock_widget("wsikit", "Slides")
    holder.show()
    return workbench


def is_interactive() -> bool:
    """Whether a window's event loop is running, as when a file is dropped on it."""
    import napari

    if napari.current_viewer() is None:
        return False
    from qtpy.QtCore import QThread

    return QThread.currentThread().loopLevel() > 0


def dock_soon(scene: "Scene | None" = None) -> None:
    """Once a reader has returned, add the panels and show `scene`. With no window, do nothing."""
    import napari

    viewer = napari.current_viewer()
    if viewer is None:
        return
    from qtpy.QtCore import QTimer

    from wsikit_napari.qt.notice import plain_errors

    def arrive() -> None:
        if scene is not None:
            workbench = dock(viewer)
            with plain_errors(workbench):
                workbench.stage.show(scene)
        elif viewer.layers:
            dock(viewer)

    QTimer.singleShot(0, arrive)


def take_over_window(workbench: "Workbench") -> None:
    """Give the slide the room of napari's own docks, which its Window menu brings back."""
    from qtpy.QtCore import QSize
    from qtpy.QtWidgets import QApplication, QDockWidget

    window = workbench.window()
    for other in window.findChildren(QDockWidget):
        other.setVisible(other.isAncestorOf(workbench))
    window.statusBar().hide()  # It offers the keys of tools that our layers do not take.
    wanted = window.size().expandedTo(QSize(*_WINDOW_PX))
    window.resize(wanted.boundedTo(window.screen().availableSize()))
    # Each blink would repaint the window, which software OpenGL does at a job's expense.
    QApplication.setCursorFlashTime(0)
    _take_over_menus(workbench)
    QApplication.processEvents()


def _take_over_menus(workbench: "Workbench") -> None:
    """Have the File menu open slides with our reader, and free Ctrl+Y for redo."""
    from qtpy.QtGui import QKeySequence
    from qtpy.QtWidgets import QMenu

    viewer = workbench.stage.viewer
    # napari's own reader, which it preselects, loads all of a slide into memory.
    openers = {
        _OPEN_FILE_ACTION: lambda: dock(viewer).slide_bar.open_slide(),
        _OPEN_FOLDER_ACTION: lambda: dock(viewer).slide_bar.open_folder(),
    }
    for menu in workbench.window().findChildren(QMenu):
        for action in menu.actions():
            if action.objectName() in openers:
                action.triggered.disconnect()
                action.triggered.connect(openers[action.objectName()])
            elif action.shortcut() == QKeySequence("Ctrl+Y"):  # napari has it for the 3D view.
                action.setShortcut(QKeySequence())
