"""One real napari window for all of these tests, since opening one takes seconds."""

import gc
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

WINDOW_PX = 1040, 600  # Software OpenGL pays for every pixel.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Parallel test processes take turns, since a new window takes the keyboard from the others."""
    if not item.path.is_relative_to(Path(__file__).parent):
        return (yield)
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID", os.getpid())
    with FileLock(Path(tempfile.gettempdir(), f"wsikit-display-{run}.lock")):
        return (yield)


@pytest.fixture(scope="session")
def _napari(tmp_path_factory):
    no_display = sys.platform == "linux" and not os.environ.get("DISPLAY")
    if find_spec("napari") is None or no_display:
        stop = pytest.fail if "WSIKIT_REQUIRE_NAPARI" in os.environ else pytest.skip
        stop("These tests need the napari extra and a display, such as xvfb-run's.")
    os.environ["NAPARI_CONFIG"] = str(tmp_path_factory.mktemp("napari") / "settings.yaml")
    import napari

    from wsikit_napari.qt.process import keep_triton_out
    from wsikit_napari.window import dock, take_over_window

    viewer = napari.Viewer()
    keep_triton_out()
    take_over_window(dock(viewer))
    viewer.window.resize(*WINDOW_PX)
    gc.freeze()  # napari makes garbage fast, and each collection would walk all of torch.
    yield viewer
    gc.unfreeze()
    viewer.close()


@dataclass
class Desk:
    """The window, as a user works it."""

    viewer: object
    panels: object
    notices: list

    @property
    def canvas(self):
        return self.viewer.window._qt_viewer.canvas.native

    def layers(self):
        return [layer.name for layer in self.viewer.layers]

    def visible_layers(self):
        return [layer.name for layer in self.viewer.layers if layer.visible]

    def settle(self):
        """Let every job finish."""
        from qtpy.QtTest import QTest

        from wsikit_napari.qt.jobs import _running

        deadline = time.monotonic() + 120
        QTest.qWait(20)
        while _running:
            assert time.monotonic() < deadline
            time.sleep(0.02)
            QTest.qWait(1)

    def drop(self, path):
        self.viewer.open(path, plugin="wsikit")
        self.settle()

    def press(self, key):
        from qtpy.QtGui import QKeySequence
        from qtpy.QtTest import QTest

        self.canvas.window().activateWindow()
        assert QTest.qWaitForWindowActive(self.canvas.window())
        self.canvas.setFocus()
        QTest.keySequence(self.canvas, QKeySequence(key))
        self.settle()

    def on_screen(self, x, y):
        """The canvas pixel of a level-0 point, from the camera and the resolution alone."""
        camera, (across, down) = self.viewer.scene.camera, self.panels.stage.scene.mpp or (1, 1)
        column = ((x - 0.5) * across - camera.center[-1]) * camera.zoom + self.canvas.width() / 2
        row = ((y - 0.5) * down - camera.center[-2]) * camera.zoom + self.canvas.height() / 2
        return round(column), round(row)

    def trace(self, *points):
        """Press the mouse at the first level-0 point, drag through the rest and let go."""
        from qtpy.QtCore import QPoint, Qt
        from qtpy.QtTest import QTest

        places = [QPoint(*self.on_screen(*point)) for point in points]
        QTest.mousePress(self.canvas, Qt.MouseButton.LeftButton, pos=places[0])
        for place in places[1:]:
            QTest.mouseMove(self.canvas, place)
        QTest.mouseRelease(self.canvas, Qt.MouseButton.LeftButton, pos=places[-1])
        self.settle()

    def click(self, target, words=None):
        """Click a widget, or the button in it with these words. It must be on show."""
        from qtpy.QtCore import Qt
        from qtpy.QtTest import QTest
        from qtpy.QtWidgets import QPushButton

        if target in self.panels._pages:
            self.panels.show_panel(target)
        if words is not None:
            buttons = target.findChildren(QPushButton)
            (target,) = (found for found in buttons if found.text() == words and found.isVisible())
        assert target.isVisible()
        assert target.isEnabled()
        QTest.mouseClick(target, Qt.MouseButton.LeftButton)
        self.settle()

    def click_row(self, table, words):
        from qtpy.QtCore import Qt
        from qtpy.QtTest import QTest

        assert table.isVisible()
        item = table.topLevelItem(self.column(table, 0).index(words))
        middle = table.visualItemRect(item).center()
        QTest.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=middle)
        self.settle()

    def type(self, field, words):
        """Replace a field's text, and press Enter."""
        from qtpy.QtCore import Qt
        from qtpy.QtTest import QTest

        assert field.isVisible()
        field.setFocus()
        field.selectAll()
        QTest.keyClicks(field, words)
        QTest.keyClick(field, Qt.Key.Key_Return)
        self.settle()

    @staticmethod
    def column(table, index):
        return [table.topLevelItem(row).text(index) for row in range(table.topLevelItemCount())]

    def notice(self):
        """Read the message over the slide, and close it."""
        words = self.panels.notice.text()
        if words:
            self.click(self.panels.notice)
        return words

    def screenshot(self):
        """The slide and its maps, without the marks that are drawn over them."""
        self.settle()
        return self.viewer.screenshot(canvas_only=True, flash=False)[..., :3].astype(int)

    def marks(self):
        """RGBA of the lines and the legend that are drawn over the canvas."""
        from qtpy.QtGui import QImage
        from qtpy.QtWidgets import QWidget

        self.settle()
        image = QImage(self.canvas.size(), QImage.Format.Format_RGBA8888)
        image.fill(0)
        self.panels.marks.render(image, flags=QWidget.RenderFlag.DrawChildren)
        pixels = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8)
        return pixels.reshape(image.height(), image.width(), 4)

    def colour_at(self, x, y, picture=None):
        across, down = self.on_screen(x, y)
        return (self.screenshot() if picture is None else picture)[down, across]


@pytest.fixture
def desk(_napari, tmp_path, monkeypatch):
    from napari.utils.notifications import notification_manager

    from wsikit_napari.window import dock

    crashes, notices = [], []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: crashes.append(error))
    monkeypatch.setattr(notification_manager, "dispatch", notices.append)
    desk = Desk(_napari, dock(_napari), notices)
    desk.panels.teach.model.out.line.setText(str(tmp_path / "models"))
    desk.panels.classify.out.line.setText(str(tmp_path / "results"))
    desk.canvas.window().resize(*WINDOW_PX)
    desk.canvas.window().activateWindow()
    desk.settle()
    yield desk
    desk.settle()
    unread = desk.notice()
    desk.panels.teach.state.begin(None)
    desk.panels.stage.show(None)
    desk.panels.stage.restyle(outlines=False, opacity=0.4)
    desk.panels.show_panel(desk.panels.classify)
    if crashes:
        raise crashes[0]
    messages = [notice.message for notice in notices]
    assert (messages, unread) == ([], ""), "A test must take the notices it expects."
