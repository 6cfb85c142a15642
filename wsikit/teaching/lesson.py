"""What has been taught so far: the classes, the marked slides, and the head that they give."""

import threading
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from wsikit.errors import UsageError
from wsikit.models.card import ModelCard
from wsikit.models.head import Head
from wsikit.results.colours import Colour, as_hex, class_colours
from wsikit.teaching.card import taught_card
from wsikit.teaching.classes import ClassList
from wsikit.teaching.encoders import LessonEncoder
from wsikit.teaching.examples import MarkedSlide
from wsikit.teaching.fitting import fit_slides, sampled_tiles

_SAMPLE_TILES = 4096

SlideT = TypeVar("SlideT", bound=MarkedSlide)


class Lesson(Generic[SlideT]):
    """The part of a `Session` that its slides share. It opens no file and runs no network.

    Any thread may call it. Whoever changes a class or an example holds `lock`, and adds 1 to
    `edits`, so that the head is fitted again.
    """

    def __init__(self, encoder: LessonEncoder) -> None:
        self.encoder = encoder
        self.slides: list[SlideT] = []
        self.class_list = ClassList(class_colours(encoder.base.card) if encoder.base else {})
        self.lock = threading.RLock()
        self.edits = 0
        self._head: Head | None = None
        self._fitted_on: tuple[int, list[int]] | None = None

    @property
    def colours(self) -> dict[str, Colour]:
        """Each class's RGB, in the order of `classes`."""
        return self.class_list.colours

    @property
    def classes(self) -> list[str]:
        return list(self.colours)

    def counts(self) -> dict[str, int]:
        """Return how many tiles are examples of each class."""
        with self.lock:
            counts = np.zeros(len(self.colours), int)
            for slide in self.slides:
                labels = slide.labels()
                counts += np.bincount(labels[labels >= 0], minlength=len(counts))
            return dict(zip(self.colours, counts.tolist(), strict=True))

    def add_class(self, name: str, colour: Sequence[int] | None = None) -> str:
        """Add a class unless it exists, and return its name as the session spells it."""
        with self.lock:
            self.edits += 1
            return self.class_list.add(name, colour)

    def set_colour(self, name: str, colour: Sequence[int]) -> None:
        """Give a class an RGB colour, which is kept with each slide's examples."""
        with self.lock:
            name = self.class_list.find(name)
            self.class_list.set_colour(name, colour)
            for slide in self.slides:
                slide.history.keep({name: as_hex(self.colours[name])})
            self.edits += 1

    def rename_class(self, old: str, new: str) -> None:
        """Rename a class. With the name of another class, the two become one."""
        with self.lock:
            old = self.class_list.find(old)
            self._replace_class(old, self.class_list.spell(new, renaming=old))

    def remove_class(self, name: str) -> None:
        """Remove a class. Its examples are undone, so each slide's `redo` brings them back."""
        with self.lock:
            self._replace_class(self.class_list.find(name), None)

    def missing(self) -> str | None:
        """Return why there is no map yet, or `None` if there is one."""
        if not self.slides:
            return "Open a slide."
        if self.head() is not None:
            return None
        if any(slide.base_map is not None for slide in self.slides):
            return None
        painted = [name for name, count in self.counts().items() if count]
        if len(painted) > 1 or self.encoder.base:
            return "The map comes as soon as the examples' features are ready."
        if painted:
            return "Paint examples of a second class."
        return "Paint examples of two classes."

    def head(self) -> Head | None:
        """Return the head, which is fitted again only if the examples or their features changed."""
        with self.lock:
            fitted_on = self.edits, [self._count_usable(slide) for slide in self.slides]
            if fitted_on != self._fitted_on:
                self._head = fit_slides(self.slides, len(self.colours), self.encoder)
                self._fitted_on = fitted_on
            return self._head

    def card(self) -> ModelCard:
        """Return the card of the model as it stands, which nothing has tested."""
        return taught_card(self.encoder, self.colours)

    def sample(self) -> np.ndarray:
        """Return the features of a fixed, even sample of the tiles that are ready."""
        parts = sampled_tiles(self.slides, _SAMPLE_TILES)
        if not parts:
            raise UsageError("No tile's features are ready yet. Try again in a moment.")
        return np.concatenate([part.looks for part in parts])

    def _count_usable(self, slide: MarkedSlide) -> int:
        """Count the tiles that a fit can use. A correction also learns from unmarked ones."""
        usable = slide.features.known
        if self.encoder.base is None:
            usable = usable & slide.features.marked
        return int(np.count_nonzero(usable))

    def _replace_class(self, old: str, new: str | None) -> None:
        self.class_list.require_changeable(old)
        for slide in self.slides:
            slide.history.rename(old, new)
        self.class_list.replace(old, new)
        for slide in self.slides:
            slide.reload()
        self.edits += 1
