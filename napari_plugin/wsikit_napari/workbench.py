"""The plugin's dock: the panels over one session."""

import napari
from qtpy.QtCore import QSize, Qt
from qtpy.QtWidgets import QFrame, QScrollArea, QSizePolicy, QTabWidget, QWidget

from wsikit_napari.panels.classify import ClassifyPanel
from wsikit_napari.panels.cohort import CohortPanel
from wsikit_napari.panels.result import ResultPanel
from wsikit_napari.panels.review import ReviewPanel
from wsikit_napari.panels.tile import TileView
from wsikit_napari.panels.train import TrainPanel
from wsikit_napari.qt.process import keep_triton_out
from wsikit_napari.qt.widgets import shortcut, stack, text
from wsikit_napari.scene.session import Session


class Workbench(QWidget):
    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        keep_triton_out()
        # napari's proxy inspects the stack at each attribute, which makes the cursor lag.
        self.session = Session(getattr(napari_viewer, "__wrapped__", napari_viewer), self)
        self.result = ResultPanel(self.session)
        self.review = ReviewPanel(self.session)
        self.cohort = CohortPanel(self.session)
        self.classify = ClassifyPanel(self.session)
        self.train = TrainPanel(self.session)
        self.tile = TileView(self.session)
        self.title = text()
        self.tabs = QTabWidget()
        self._pages = {
            self.result: "Result",
            self.review: "Review",
            self.cohort: "Cohort",
            self.classify: "Classify",
            self.train: "Retrain",
        }
        for panel, name in self._pages.items():
            self.tabs.addTab(_scrolling(panel), name)
        stack(self, self.title, self.tabs, self.tile, margin=2).setStretchFactor(self.tabs, 1)
        self.setMinimumWidth(370)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)

        shortcut(self, "PgDown", lambda: self.cohort.step(1))
        shortcut(self, "PgUp", lambda: self.cohort.step(-1))
        shortcut(self, "H", self.session.toggle_map)
        self.tabs.currentChanged.connect(self._place_tile)
        self.session.tile_changed.connect(self._place_tile)
        self.session.scene_changed.connect(self._follow_scene)
        self.classify.finished.connect(lambda: self.show_panel(self.result))
        self.train.trained.connect(self._offer_model)
        self.session.adopt_layers()
        self._place_tile()

    def sizeHint(self) -> QSize:
        return QSize(430, 900)

    def show_panel(self, panel: QWidget) -> None:
        self.tabs.setCurrentIndex(list(self._pages).index(panel))

    def _place_tile(self) -> None:
        panel = list(self._pages)[self.tabs.currentIndex()]
        self.tile.setVisible(self.session.tile is not None and panel in (self.result, self.review))

    def _follow_scene(self) -> None:
        scene = self.session.scene
        self.title.setText(scene.name if scene else "")
        if scene is not None and scene.result is None:
            self.show_panel(self.classify)
        elif scene is not None and scene.folder is not None:
            self.show_panel(self.cohort)

    def _offer_model(self, folder: str) -> None:
        self.classify.use_model(folder)
        self.show_panel(self.classify)


def _scrolling(panel: QWidget) -> QScrollArea:
    area = QScrollArea()
    area.setWidget(panel)
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return area
