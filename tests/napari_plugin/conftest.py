"""One real napari window for all of these tests, since opening one takes seconds."""

import gc
import os
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session")
def _napari(tmp_path_factory):
    no_display = sys.platform == "linux" and not os.environ.get("DISPLAY")
    if find_spec("napari") is None or no_display:
        stop = pytest.fail if "WSIKIT_REQUIRE_NAPARI" in os.environ else pytest.skip
        stop("These tests need the napari extra and a display, such as xvfb-run's.")
    os.environ["NAPARI_CONFIG"] = str(tmp_path_factory.mktemp("napari") / "settings.yaml")
    import napari

    from wsikit_napari.qt.process import keep_triton_out

    viewer = napari.Viewer()
    keep_triton_out()
    viewer.window.resize(1250, 720)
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

    def settle(self):
        """Let every job finish."""
        from qtpy.QtTest import QTest

        from wsikit_napari.qt.jobs import _running

        deadline = time.monotonic() + 120
        QTest.qWait(20)
        while _running:
            assert time.monotonic() < deadline
            time.sleep(0.1)
            QTest.qWait(1)

    def drop(self, path):
        self.viewer.open(path, plugin="wsikit")
        self.settle()

    def press(self, key):
        from qtpy.QtGui import QKeySequence
        from qtpy.QtTest import QTest

        QTest.keySequence(self.canvas, QKeySequence(key))
        self.settle()

    def on_screen(self, x, y):
        """The canvas pixel of a level-0 point, from the camera and the resolution alone."""
        camera, (across, down) = self.viewer.scene.camera, self.panels.session.scene.mpp or (1, 1)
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
            QTest.qWait(40)  # napari drops moves that follow each other closely.
        QTest.mouseRelease(self.canvas, Qt.MouseButton.LeftButton, pos=places[-1])
        self.settle()

    def click(self, panel, words):
        from qtpy.QtWidgets import QPushButton

        self.panels.show_panel(panel)
        (button,) = (it for it in panel.findChildren(QPushButton) if it.text() == words)
        button.click()
        self.settle()

    def screenshot(self):
        self.settle()
        return self.viewer.screenshot(canvas_only=True, flash=False)[..., :3].astype(int)


@pytest.fixture
def desk(_napari, tmp_path, monkeypatch):
    from napari.utils.notifications import notification_manager

    from wsikit_napari.window import dock

    crashes, notices = [], []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: crashes.append(error))
    monkeypatch.setattr(notification_manager, "dispatch", notices.append)
    desk = Desk(_napari, dock(_napari), notices)
    desk.panels.classify.out.line.setText(str(tmp_path / "results"))
    desk.canvas.window().activateWindow()
    yield desk
    desk.settle()
    desk.panels.session.show(None)
    if crashes:
        raise crashes[0]
    assert [notice.message for notice in notices] == [], "A test must take the notices it expects."
