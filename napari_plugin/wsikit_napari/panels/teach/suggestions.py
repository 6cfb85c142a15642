"""Tiles worth labelling next: the least sure, and those most like a chosen one."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from qtpy.QtWidgets import QWidget

from wsikit.errors import UsageError
from wsikit_napari.panels.teach.state import TeachState
from wsikit_napari.qt.gallery import Gallery, Thumbnail
from wsikit_napari.qt.jobs import BackgroundJob
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import MenuEntries, button, menu_button, row, stack, text

if TYPE_CHECKING:
    from wsikit.teaching.slide import Tile

_LEAST_SURE = "The model is least sure of these. Click one, then press its class's key."
_MOST_LIKE = "These are the most like the spot that you chose."
_NONE_YET = "Once there is a map, the spots that it is least sure of are offered here."


class _Found(NamedTuple):
    tiles: "list[Tile]"
    thumbnails: list[Thumbnail]


class Suggestions(QWidget):
    def __init__(self, state: TeachState) -> None:
        super().__init__()
        self._state = state
        self._tiles: list[Tile] = []
        self._shows_least_sure = False
        self._place: int | None = None
        """Where in the gallery the chosen tile is, if it came from there."""
        self._search: BackgroundJob | None = None
        self.caption = text(_NONE_YET)
        self.gallery = Gallery()
        self.mark = menu_button("This spot is", self._labels)
        self.like = button("More like it", self.most_like)
        self.next = button("Next unsure (N)", self.next_unsure)
        stack(self, row(self.next, self.like, self.mark), self.caption, self.gallery).addStretch(1)
        self.gallery.chosen.connect(self._go_to)
        state.mapped.connect(self._offer_least_sure)
        state.changed.connect(self._forget_closed_slides)
        state.tile_changed.connect(self._follow_tile)
        self._follow_tile()

    def next_unsure(self) -> None:
        """Go to the next of the least sure tiles, and find more when those run out."""
        session = self._state.require_session()
        if self._state.map is None:
            raise UsageError(self._state.missing or "There is no map yet.")
        following = 0 if self._place is None else self._place + 1
        if self._shows_least_sure and following < len(self._tiles):
            self.gallery.choose(following)
        else:
            self._find(session.least_sure, are_least_sure=True, then_go=True)

    def most_like(self) -> None:
        session = self._state.require_session()
        slide = self._state.require_slide()
        search = partial(session.most_like, slide, self._require_tile())
        self._find(search, are_least_sure=False)

    def accept(self) -> None:
        """Make the map's class for the chosen tile an example."""
        self._require_tile()
        answer = self._state.answer()
        if answer is None:
            raise UsageError("This spot is not on the map yet. Press the key of its class.")
        self.label_tile(answer.label)

    def label_tile(self, label: str) -> None:
        """Make the chosen tile an example. If it came from the gallery, go on to the next."""
        self._state.require_slide().label_tiles([self._require_tile()], label)
        place = self._place
        self._state.edited()
        if place is not None and place + 1 < len(self._tiles):
            self.gallery.choose(place + 1)
        elif place is not None and self._shows_least_sure:
            self.next_unsure()
        else:
            self._state.choose_tile(None)

    def _require_tile(self) -> int:
        if self._state.tile is None:
            raise UsageError("Choose a spot first: press N, or click one with the Move tool.")
        return self._state.tile

    def _labels(self) -> MenuEntries:
        classes = self._state.require_session().classes
        return {name: partial(self.label_tile, name) for name in classes}

    def _offer_least_sure(self) -> None:
        """Refill the gallery for a new map, unless the user is working through it."""
        state = self._state
        if state.session and state.map and state.tile is None and self._search is None:
            self._find(state.session.least_sure, are_least_sure=True)

    def _find(
        self, search: "Callable[[int], list[Tile]]", *, are_least_sure: bool, then_go: bool = False
    ) -> None:
        """Fill the gallery from `search(count)`, and with `then_go` choose its first tile."""
        count = len(self.gallery.tiles)
        session = self._state.session

        def work(_: object) -> _Found:
            tiles = search(count)
            return _Found(tiles, [_thumbnail(tile) for tile in tiles])

        def show(found: _Found) -> None:
            if session is not self._state.session:
                return
            self._fill_gallery(found, _LEAST_SURE if are_least_sure else _MOST_LIKE)
            self._shows_least_sure = are_least_sure
            if then_go and self._tiles:
                self.gallery.choose(0)

        def end() -> None:
            if self._search is job:
                self._search = None

        if self._search is not None:
            self._search.cancel()
        job = BackgroundJob(work)
        self._search = job
        job.returned.connect(show)
        job.failed.connect(partial(tell, self))
        job.ended.connect(end)
        self.destroyed.connect(job.cancel)
        job.start()

    def _fill_gallery(self, found: _Found, caption: str) -> None:
        self._tiles = found.tiles
        self._place = None
        self.gallery.fill(found.thumbnails)
        self.caption.setText(caption)

    def _forget_closed_slides(self) -> None:
        slides = self._state.session.slides if self._state.session else []
        if any(tile.slide not in slides for tile in self._tiles):
            self._fill_gallery(_Found([], []), _NONE_YET)
            self._shows_least_sure = False

    def _go_to(self, place: int) -> None:
        self._state.go_to(self._tiles[place])
        self._place = place

    def _follow_tile(self) -> None:
        self._place = None
        self.gallery.mark(None)
        for control in (self.mark, self.like):
            control.setEnabled(self._state.tile is not None)


def _thumbnail(tile: "Tile") -> Thumbnail:
    return Thumbnail(tile.slide.tile_pixels(tile.index), tip=tile.slide.name)
