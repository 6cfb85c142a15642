"""Start from clusters of tiles that look alike, which the user only has to name."""

from functools import partial
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QEvent, QSignalBlocker
from qtpy.QtWidgets import QLineEdit, QSpinBox, QWidget

from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.panels.wording import format_share
from wsikit_napari.qt.gallery import Gallery, Thumbnail
from wsikit_napari.qt.job_bar import JobBar
from wsikit_napari.qt.widgets import button, choice, guarded, row, stack, swatch, text
from wsikit_napari.scene.class_map import ClassMap

if TYPE_CHECKING:
    from wsikit.teaching.slide import Tile

_ABOUT = "Tiles that look alike are grouped for you to name. A cluster is not a diagnosis."


class Clusters(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self._clusters: Any = None
        self._slides: list[Any] = []
        self._typical: list[Tile] = []
        self.count = QSpinBox()
        self.count.setRange(2, 12)
        self.count.setValue(6)
        self.count.setSuffix(" clusters")
        self.find_button = button("Find clusters", self.find_clusters)
        self.cluster, self.gallery, self.name = choice(), Gallery(), QLineEdit()
        self.name.setPlaceholderText("Its class")
        self.about, self.job, self._found = text(_ABOUT), JobBar(), QWidget()
        naming = row(self.cluster, self.name, button("Name it", self.name_cluster))
        naming.layout().setStretchFactor(self.cluster, 3)
        naming.layout().setStretchFactor(self.name, 2)
        stack(self._found, naming, self.gallery, margin=0)
        finding = row(self.count, self.find_button)
        stack(self, finding, self.about, self._found, self.job).addStretch(1)

        self.job.busy.connect(self.find_button.setDisabled)
        self.cluster.currentIndexChanged.connect(self._show_cluster)
        self.name.returnPressed.connect(lambda: guarded(self, self.name_cluster))
        self.gallery.chosen.connect(lambda at: state.go_to(self._typical[at]))
        state.changed.connect(self._follow)
        self._follow()

    def find_clusters(self) -> None:
        session, _ = self._state.require()
        find = partial(session.find_clusters, self.count.value())
        slides = list(session.slides)
        self.job.run(lambda _: find(), partial(self._list, slides), "Grouping the tiles…")

    def name_cluster(self) -> None:
        at, name = self.cluster.currentIndex(), self.name.text().strip()
        self._clusters.name(at, name)
        self.cluster.setItemText(at, f"{self._clusters.names[at]}: {name}")
        self.name.clear()
        self._state.edited()
        self.cluster.setCurrentIndex(min(at + 1, self.cluster.count() - 1))

    def showEvent(self, event: QEvent) -> None:
        self._draw()

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self._state.show_instead(None)

    def _list(self, slides: list[Any], clusters: Any) -> None:
        self._clusters, self._slides = clusters, slides
        with QSignalBlocker(self.cluster):
            self.cluster.clear()
            for name, colour, share in zip(
                clusters.names, clusters.colours, clusters.shares, strict=True
            ):
                self.cluster.addItem(swatch(colour), f"{name}, {format_share(share)}")
        self._follow()
        self._show_cluster()

    def _follow(self) -> None:
        session = self._state.session
        if session is None or list(session.slides) != self._slides:
            self._clusters = None
        self._found.setVisible(self._clusters is not None)
        self.about.setVisible(self._clusters is None)
        self._draw()

    def _show_cluster(self) -> None:
        if self._clusters is not None:
            typical = self._clusters.typical(self.cluster.currentIndex(), len(self.gallery.tiles))
            self._typical = typical
            self.gallery.fill([Thumbnail(it.slide.tile_pixels(it.index)) for it in typical])
            self._draw()

    def _draw(self) -> None:
        clusters, slide = self._clusters, self._state.slide
        if not self.isVisible():
            return
        shown = None
        if clusters is not None and slide is not None:
            cells = clusters.map(slide)
            colours = dict(zip(clusters.names, clusters.colours, strict=True))
            others = cells.values != self.cluster.currentIndex()
            shown = ClassMap(cells, colours, others, "Faint: the other clusters")
        self._state.show_instead(shown)
