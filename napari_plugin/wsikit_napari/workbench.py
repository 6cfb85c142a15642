"""The plugin's dock: the panels over one stage, and what is drawn on the canvas for them."""

from pathlib import Path

import napari
from qtpy.QtCore import QSize, Qt
from qtpy.QtWidgets import QFrame, QScrollArea, QSizePolicy, QTabWidget, QWidget

from wsikit.slides.discovery import RUN_MARKER
from wsikit_napari.canvas.marks import Marks
from wsikit_napari.canvas.overview import Overview
from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import canvas_of
from wsikit_napari.panels.classify import ClassifyPanel
from wsikit_napari.panels.cohort import CohortPanel
from wsikit_napari.panels.result import ResultPanel
from wsikit_napari.panels.slide_bar import SlideBar
from wsikit_napari.panels.teach.panel import TeachPanel
from wsikit_napari.panels.view_bar import ViewBar
from wsikit_napari.qt.notice import Notice
from wsikit_napari.qt.process import keep_triton_out
from wsikit_napari.qt.widgets import guarded, shortcut, stack

WIDTH_PX = 440
_HEIGHT_PX = 900


class Workbench(QWidget):
    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        keep_triton_out()
        # napari's proxy inspects the stack at each attribute, which makes the cursor lag.
        viewer = getattr(napari_viewer, "__wrapped__", napari_viewer)
        stage = Stage(viewer, self)
        self.stage = stage
        self.pointer = Pointer(stage)
        self.marks = Marks(stage, self.pointer)
        self.overview = Overview(stage)
        self.notice = Notice(canvas_of(viewer))
        for on_canvas in (self.marks, self.overview, self.notice):
            self.destroyed.connect(on_canvas.deleteLater)

        self.slide_bar = SlideBar(stage)
        self.view_bar = ViewBar(stage)
        self.classify = ClassifyPanel(stage, self.pointer)
        self.result = ResultPanel(stage, self.pointer)
        self.teach = TeachPanel(stage, self.pointer)
        self.cohort = CohortPanel(stage)
        self.tabs = QTabWidget()
        self._pages = [self.classify, self.result, self.teach, self.cohort]
        self.tabs.addTab(_scrolling(self.classify), "Classify")
        self.tabs.addTab(_scrolling(self.result), "Result")
        self.tabs.addTab(_scrolling(self.teach), "Teach")
        self.tabs.addTab(self.cohort, "Folder")
        layout = stack(self, self.slide_bar, self.tabs, self.view_bar, margin=2)
        layout.setStretchFactor(self.tabs, 1)
        self.setMinimumWidth(WIDTH_PX)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)

        shortcut(self, "PgDown", lambda: self.cohort.step(1))
        shortcut(self, "PgUp", lambda: self.cohort.step(-1))
        stage.scene_changed.connect(self._follow_scene)
        self.slide_bar.asked.connect(self.open)
        self.classify.classified_slide.connect(lambda: self.show_panel(self.result))
        self.classify.classified_folder.connect(self.open)
        self.result.correcting.connect(self._correct)
        self.result.teaching.connect(lambda: self.show_panel(self.teach))
        self.teach.model.saved.connect(self.classify.use_model)
        stage.adopt_layers()

    def sizeHint(self) -> QSize:
        return QSize(WIDTH_PX, _HEIGHT_PX)

    def open(self, path: Path) -> None:
        """Show a slide or a result, or list a folder of results, even one with none to show."""
        if (path / RUN_MARKER).exists():
            self.stage.show(None)
            self.cohort.open_folder(path.absolute(), then_first=True)
            self.show_panel(self.cohort)
        else:
            self.stage.open(path)

    def show_panel(self, panel: QWidget) -> None:
        self.tabs.setCurrentIndex(self._pages.index(panel))

    def _follow_scene(self) -> None:
        """Turn to a new scene's tab, unless the user is teaching or going through a folder."""
        scene = self.stage.scene
        panel = self._pages[self.tabs.currentIndex()]
        if scene is None:
            return
        if scene.folder is not None:
            self.show_panel(self.cohort)
        elif scene.result is None and panel is not self.teach:
            self.show_panel(self.classify)
        elif scene.result is not None and panel is self.classify:
            self.show_panel(self.result)

    def _correct(self) -> None:
        self.show_panel(self.teach)
        guarded(self, self.teach.setup.correct)


def _scrolling(panel: QWidget) -> QScrollArea:
    area = QScrollArea()
    area.setWidget(panel)
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return area
