"""Tiles worth labelling next: the least sure, and those most like a chosen one."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QWidget

from wsikit.errors import UsageError
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.gallery import Gallery, Thumbnail
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import button, menu_button, row, shortcut, stack, text

if TYPE_CHECKING:
    from wsikit.teaching.slide import Tile

_LEAST_SURE = "The model is least sure of these. Click one, then press its class's key."
_MOST_LIKE = "These are the most like the tile that you chose."
_NONE_YET = "Once there is a map, the tiles that it is least sure of are offered here."


class Suggestions(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self._tiles: list[Tile] = []
        self._at: int | None = None
        """Where in the gallery the chosen tile is, if it came from there."""
        self._search: Job | None = None
        self.caption, self.gallery = text(_NONE_YET), Gallery()
        self.mark = menu_button("This tile is", self._classes)
        self.like = button("More like it", self.most_like)
        self.next = button("Next unsure (N)", self.next_unsure)
        stack(self, row(self.next, self.like, self.mark), self.caption, self.gallery).addStretch(1)
        self.gallery.chosen.connect(self._go_to)
        state.mapped.connect(self._offer)
        state.changed.connect(self._forget_closed)
        state.tile_changed.connect(self._follow_tile)
        self._follow_tile()

    def add_keys(self, panel: QWidget) -> None:
        shortcut(panel, "N", self.next_unsure)
        shortcut(panel, "A", self.accept)

    def next_unsure(self) -> None:
        session, _ = self._state.require()
        if self._state.map is None:
            raise UsageError(self._state.missing or "There is no map yet.")
        following = 0 if self._at is None else self._at + 1
        if self.caption.text() == _LEAST_SURE and following < len(self._tiles):
            self.gallery.choose(following)
        else:
            self._find(session.least_sure, _LEAST_SURE, then_go=True)

    def most_like(self) -> None:
        session, slide = self._state.require()
        self._find(partial(session.most_like, slide, self._chosen()), _MOST_LIKE)

    def accept(self) -> None:
        """Make the map's class for the chosen tile an example."""
        self._chosen()
        if (answer := self._state.answer()) is None:
            raise UsageError("This tile is not on the map yet. Press the key of its class.")
        self.label_tile(answer[0])

    def label_tile(self, label: str) -> None:
        """A tile from the gallery is followed by the next. A clicked one stays in view."""
        self._state.require()[1].label_tiles([self._chosen()], label)
        at = self._at
        self._state.edited()
        if at is not None and at + 1 < len(self._tiles):
            self.gallery.choose(at + 1)
        elif at is not None and self.caption.text() == _LEAST_SURE:
            self.next_unsure()
        else:
            self._state.choose_tile(None)

    def _chosen(self) -> int:
        if self._state.tile is None:
            raise UsageError("Choose a tile first: press N, or click one with the Move tool.")
        return self._state.tile

    def _classes(self) -> dict[str, Callable[[], object]]:
        return {name: partial(self.label_tile, name) for name in self._state.require()[0].classes}

    def _offer(self) -> None:
        """The gallery holds still while the user works through it."""
        state = self._state
        if state.session and state.map and state.tile is None and self._search is None:
            self._find(state.session.least_sure, _LEAST_SURE)

    def _find(
        self, search: "Callable[..., list[Tile]]", caption: str, then_go: bool = False
    ) -> None:
        count, session = len(self.gallery.tiles), self._state.session

        def work(_: object) -> "tuple[list[Tile], list[Thumbnail]]":
            tiles = search(count=count)
            return tiles, [
                Thumbnail(it.slide.tile_pixels(it.index), "", it.slide.name) for it in tiles
            ]

        def show(found: Any) -> None:
            if session is self._state.session:
                self._show(found[0], found[1], caption)
                if then_go and self._tiles:
                    self.gallery.choose(0)

        def end() -> None:
            self._search = None if self._search is job else self._search

        if self._search is not None:
            self._search.cancel()
        job = self._search = Job(work)
        job.returned.connect(show)
        job.failed.connect(partial(tell, self))
        job.ended.connect(end)
        self.destroyed.connect(job.cancel)
        job.start()

    def _show(self, tiles: "list[Tile]", thumbnails: list[Thumbnail], caption: str) -> None:
        self._tiles, self._at = tiles, None
        self.gallery.fill(thumbnails)
        self.caption.setText(caption)

    def _forget_closed(self) -> None:
        slides = self._state.session.slides if self._state.session else []
        if any(it.slide not in slides for it in self._tiles):
            self._show([], [], _NONE_YET)

    def _go_to(self, at: int) -> None:
        self._state.go_to(self._tiles[at])
        self._at = at

    def _follow_tile(self) -> None:
        self._at = None
        self.gallery.mark(None)
        for control in (self.mark, self.like):
            control.setEnabled(self._state.tile is not None)
