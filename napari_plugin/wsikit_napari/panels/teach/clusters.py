"""Start from clusters of tiles that look alike, which the user only has to name."""

from functools import partial
from typing import TYPE_CHECKING

from qtpy.QtCore import QEvent, QSignalBlocker
from qtpy.QtWidgets import QLineEdit, QSpinBox, QWidget

from wsikit.viewing.maps import ClassMap
from wsikit.viewing.wording import format_share
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.gallery import Gallery, Thumbnail
from wsikit_napari.qt.jobs import JobBar
from wsikit_napari.qt.widgets import button, choice, guarded, row, stack, swatch, text

if TYPE_CHECKING:
    from wsikit.teaching.hints import TileClusters
    from wsikit.teaching.slide import TaughtSlide, Tile

_ABOUT = "Tissue that looks alike is grouped for you to name. A cluster is not a diagnosis."


class ClusterNaming(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self._clusters: TileClusters | None = None
        self._clustered_slides: list[TaughtSlide] = []
        self._typical: list[Tile] = []
        self.count = QSpinBox()
        self.count.setRange(2, 12)
        self.count.setValue(6)
        self.count.setSuffix(" clusters")
        self.find_button = button("Find clusters", self.find_clusters)
        self.cluster = choice()
        self.gallery = Gallery()
        self.name = QLineEdit()
        self.name.setPlaceholderText("Its class")
        self.about = text(_ABOUT)
        self.job_bar = JobBar()

        naming = row(self.cluster, self.name, button("Name it", self.name_cluster))
        naming.layout().setStretchFactor(self.cluster, 3)
        naming.layout().setStretchFactor(self.name, 2)
        self._found = QWidget()
        stack(self._found, naming, self.gallery, margin=0)
        finding = row(self.count, self.find_button)
        stack(self, finding, self.about, self._found, self.job_bar).addStretch(1)

        self.job_bar.busy.connect(self.find_button.setDisabled)
        self.cluster.currentIndexChanged.connect(self._show_cluster)
        self.name.returnPressed.connect(lambda: guarded(self, self.name_cluster))
        self.gallery.chosen.connect(lambda index: state.go_to(self._typical[index]))
        state.changed.connect(self._follow_state)
        self._follow_state()

    def find_clusters(self) -> None:
        session = self._state.require_session()
        count = self.count.value()
        show = partial(self._list_clusters, list(session.slides))
        self.job_bar.run(lambda _: session.find_clusters(count), show, "Grouping the tissue…")

    def name_cluster(self) -> None:
        """Make examples of the chosen cluster's tiles, and go on to the next cluster."""
        assert self._clusters is not None
        index = self.cluster.currentIndex()
        name = self.name.text().strip()
        self._clusters.name(index, name)
        self.cluster.setItemText(index, f"{self._clusters.names[index]}: {name}")
        self.name.clear()
        self._state.edited()
        self.cluster.setCurrentIndex(min(index + 1, self.cluster.count() - 1))

    def showEvent(self, event: QEvent) -> None:
        self._draw_map()

    def hideEvent(self, event: QEvent) -> None:
        if not event.spontaneous():
            self._state.show_clusters(None)

    def _list_clusters(self, slides: "list[TaughtSlide]", clusters: "TileClusters") -> None:
        self._clusters = clusters
        self._clustered_slides = slides
        with QSignalBlocker(self.cluster):
            self.cluster.clear()
            for index, name in enumerate(clusters.names):
                share = format_share(clusters.shares[index])
                self.cluster.addItem(swatch(clusters.colours[index]), f"{name}, {share}")
        self._follow_state()
        self._show_cluster()

    def _follow_state(self) -> None:
        """Forget the clusters once the session has other slides than they were found on."""
        session = self._state.session
        if session is None or session.slides != self._clustered_slides:
            self._clusters = None
        self._found.setVisible(self._clusters is not None)
        self.about.setVisible(self._clusters is None)
        self._draw_map()

    def _show_cluster(self) -> None:
        if self._clusters is None:
            return
        self._typical = self._clusters.typical(self.cluster.currentIndex(), len(self.gallery.tiles))
        self.gallery.fill([Thumbnail(tile.slide.tile_pixels(tile.index)) for tile in self._typical])
        self._draw_map()

    def _draw_map(self) -> None:
        if not self.isVisible():
            return
        clusters = self._clusters
        if clusters is None or self._state.slide is None:
            self._state.show_clusters(None)
            return
        cells = clusters.map(self._state.slide)
        colours = dict(zip(clusters.names, clusters.colours, strict=True))
        others = cells.values != self.cluster.currentIndex()
        self._state.show_clusters(ClassMap(cells, colours, others, "Faint: the other clusters"))
