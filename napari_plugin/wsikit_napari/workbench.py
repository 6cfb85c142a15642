"""The plugin's dock: the panels over one stage, and what is drawn on the canvas for them."""

from contextlib import suppress
from pathlib import Path

import napari
from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtWidgets import QFrame, QScrollArea, QSizePolicy, QTabWidget, QWidget

from wsikit.cohorts.inputs import sample_of
from wsikit.errors import WsikitError
from wsikit.projects.memory import LastPlace, note_place, note_slide, recall_place
from wsikit.projects.project import has_project
from wsikit.results.header import read_header
from wsikit.slides.discovery import RUN_MARKER
from wsikit.slides.remote.paths import as_path
from wsikit_napari.canvas.gauges import Gauges
from wsikit_napari.canvas.marks import Marks
from wsikit_napari.canvas.overview import Overview
from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import canvas_of
from wsikit_napari.panels.classify import ClassifyPanel
from wsikit_napari.panels.cohort import CohortPanel
from wsikit_napari.panels.measure import MeasurePanel
from wsikit_napari.panels.nuclei.panel import NucleiPanel
from wsikit_napari.panels.result import ResultPanel
from wsikit_napari.panels.slide_bar import SlideBar
from wsikit_napari.panels.teach.panel import TeachPanel
from wsikit_napari.panels.view_bar import ViewBar
from wsikit_napari.qt.notice import Notice, plain_errors
from wsikit_napari.qt.process import keep_triton_out
from wsikit_napari.qt.widgets import guarded, shortcut, stack

WIDTH_PX = 440
_HEIGHT_PX = 900
_CAMERA_AT_REST_MS = 500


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
        self.gauges = Gauges(stage, self.pointer)
        self.overview = Overview(stage)
        self.notice = Notice(canvas_of(viewer))
        for on_canvas in (self.marks, self.gauges, self.overview, self.notice):
            self.destroyed.connect(on_canvas.deleteLater)

        self.slide_bar = SlideBar(stage)
        self.view_bar = ViewBar(stage)
        self.classify = ClassifyPanel(stage, self.pointer)
        self.result = ResultPanel(stage, self.pointer)
        self.measure = MeasurePanel(stage, self.pointer, self.gauges)
        self.teach = TeachPanel(stage, self.pointer)
        self.nuclei = NucleiPanel(stage, self.pointer, self.classify.out.require)
        self.cohort = CohortPanel(stage)
        self.tabs = QTabWidget()
        self._pages = [
            self.classify,
            self.result,
            self.measure,
            self.teach,
            self.nuclei,
            self.cohort,
        ]
        self.tabs.addTab(_scrolling(self.classify), "Classify")
        self.tabs.addTab(_scrolling(self.result), "Result")
        self.tabs.addTab(_scrolling(self.measure), "Measure")
        self.tabs.addTab(_scrolling(self.teach), "Teach")
        self.tabs.addTab(_scrolling(self.nuclei), "Nuclei")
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
        self.teach.state.began.connect(self._follow_project)
        self.classify.stored.connect(self._keep_results)
        self.nuclei.stored.connect(self._keep_results)
        self._resting = QTimer(self)
        self._resting.setSingleShot(True)
        self._resting.setInterval(_CAMERA_AT_REST_MS)
        self._resting.timeout.connect(self._note_place)
        stage.camera_moved.connect(self._resting.start)
        stage.scene_changed.connect(self._note_result)
        for signal in (stage.scene_changed, self.teach.state.began, self.tabs.currentChanged):
            signal.connect(self._note_place)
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

    def resume(self) -> None:
        """Go back to where the user left off: the slide, the view, the tab and the project.

        If a slide is open already, it stays, and only its project is opened.
        """
        place = recall_place()
        scene = self.stage.scene
        project = scene.project if scene else place.project
        is_elsewhere = scene is not None or not self._return_to(place)
        if project is not None and has_project(project):
            if is_elsewhere and self.stage.result is None:
                self.show_panel(self.teach)
            self.teach.setup.open_project(project, turn_to_it=self.stage.scene is None)

    def show_panel(self, panel: QWidget) -> None:
        self.tabs.setCurrentIndex(self._pages.index(panel))

    def _follow_scene(self) -> None:
        """Turn to a new scene's tab, unless the user is at work in another or in a folder."""
        scene = self.stage.scene
        panel = self._pages[self.tabs.currentIndex()]
        if scene is None:
            return
        if scene.folder is not None:
            self.show_panel(self.cohort)
        elif scene.result is None and panel not in (self.teach, self.measure, self.nuclei):
            self.show_panel(self.classify)
        elif scene.result is not None and panel is self.classify:
            self.show_panel(self.nuclei if scene.result.kind.has_nuclei else self.result)

    def _return_to(self, place: LastPlace) -> bool:
        """Show a place, and return whether that could be done."""
        if place.path is None:
            return False
        path = as_path(place.path)
        if not self.stage.open(path, place.mpp):
            return False
        tabs = [self.tabs.tabText(index) for index in range(self.tabs.count())]
        if place.tab == "Folder" and (path.parent / RUN_MARKER).exists():
            self.cohort.open_folder(path.parent)
        if place.tab in tabs:
            self.tabs.setCurrentIndex(tabs.index(place.tab))
        if place.centre_level0 is not None and place.zoom:
            self.stage.centre_on(place.centre_level0)
            self.stage.viewer.scene.camera.zoom = place.zoom
        return True

    def _note_place(self) -> None:
        scene = self.stage.scene
        # The layers go when the window closes, and that is not where the user left off.
        if scene is None:
            return
        if scene.result is not None:
            path = scene.result.path
            given_mpp = None
        else:
            assert scene.slide is not None
            path = scene.slide.path
            given_mpp = sample_of(scene.slide).mpp
        session = self.teach.state.session
        view = self.stage.viewport.box
        place = LastPlace(
            path=str(path.absolute()),
            mpp=given_mpp,
            project=session.project.name if session else None,
            tab=self.tabs.tabText(self.tabs.currentIndex()),
            centre_level0=(view.x + view.width / 2, view.y + view.height / 2),
            zoom=self.stage.viewer.scene.camera.zoom,
        )
        note_place(place)

    def _note_result(self) -> None:
        result = self.stage.result
        if result is not None:
            note_slide(result.header.source.fingerprint, result=str(result.path.absolute()))

    def _keep_results(self, stores: list[Path]) -> None:
        """Have each slide reopen with its new result, which joins the open project if it fits."""
        session = self.teach.state.session
        with plain_errors(self):
            for store in stores:
                slide = read_header(store).source.fingerprint
                note_slide(slide, result=str(store.absolute()))
                if session is not None and session.project.owns(store):
                    session.project.add_result(store)

    def _follow_project(self) -> None:
        """Choose the open project's newest model under Classify, if it is still there."""
        session = self.teach.state.session
        if session is not None and session.project.models:
            with suppress(WsikitError):
                self.classify.use_model(session.project.models[-1])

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
