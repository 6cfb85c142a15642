"""A teaching session: some slides, the user's classes, and the head that their examples give."""

import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute
from wsikit.interface.keywords import public
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import ModelCard
from wsikit.models.head import Head
from wsikit.pipeline.predict import predict
from wsikit.planning.tiles import SlideLike
from wsikit.results.corrections.file import painted_slides
from wsikit.results.corrections.records import Review
from wsikit.results.pictures.colours import Colour, as_hex, class_colours
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.teaching import hints, saving
from wsikit.teaching.base_model import earlier_examples, map_on, reopen
from wsikit.teaching.classes import ClassList
from wsikit.teaching.encoders import Encoder
from wsikit.teaching.features import Features, FeatureWorker, Status
from wsikit.teaching.fitting import fit_slides, sampled
from wsikit.teaching.slide import TaughtSlide, Tile

_SAMPLE_TILES = 4096
_POLL_S = 0.05


class Session:
    """Slides that one model is being taught on. `teach` makes one, and explains its arguments.

    Any thread may call it. Close it, or use it in a `with` block, to free its network.

    Attributes
    ----------
    slides : list of TaughtSlide
    lost : list of str
        Why each slide of the corrected model's earlier rounds could not be added, if any.
    """

    def __init__(self, encoder: Encoder, device: str = "auto", stain: str | None = None) -> None:
        # Features that are kept must not depend on the device that computed them.
        self._compute = Compute(device, "fp32")
        self.encoder = encoder.with_stain(stain) if stain else encoder
        self.slides: list[TaughtSlide] = []
        self.lost: list[str] = []
        self.lock = threading.RLock()
        self._classes = ClassList(class_colours(encoder.base.card) if encoder.base else {})
        self._may_skip_stain = stain is None and encoder.base is None
        self._worker: FeatureWorker | None = None
        self._adding = threading.Lock()
        self._edits = 0
        self._fitted: tuple[object, Head | None] = None, None

    def __repr__(self) -> str:
        return f"<Session of {len(self.slides)} slides, with the examples {self.counts()}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop computing. The examples and the features so far are on disk."""
        if self._worker:
            self._worker.close()

    @public
    def add_slide(
        self,
        slide: SlideLike,
        patient: str | None = None,
        mpp: float | None = None,
        result: Result | None = None,
    ) -> TaughtSlide:
        """Find its tissue, and start on its features. Its earlier examples come with it.

        `mpp` is for a file that states none. `result` is the corrected model's map of this slide.
        """
        slide = slide if isinstance(slide, Slide) else open_slide(slide, mpp=mpp)
        with self._adding:
            taught = self._fingerprints().get(fingerprint(slide.path)) or self._add(slide, result)
        if patient is not None and patient != taught.patient:
            taught.patient = patient
        return taught

    def other_painted_slides(self) -> list[Review]:
        """The examples of slides that share a class with this session but are not in it."""
        own, classes = self._fingerprints(), {name.casefold() for name in self.classes}
        return [
            review
            for review in painted_slides()
            if review.source.fingerprint not in own
            and any((it.label or "").casefold() in classes for it in review.standing)
        ]

    def add_painted_slide(self, review: Review) -> None:
        """Add the slide of these examples, which may have been painted on another computer."""
        slide = self._fingerprints().get(review.source.fingerprint)
        slide = slide or self.add_slide(reopen(review.source))
        slide.history.merge(review)
        slide.reload()

    def add_earlier_slides(self) -> None:
        """Add those that the corrected model learnt from, so that a round builds on the last."""
        for review in earlier_examples(self.encoder.base):
            try:
                self.add_painted_slide(review)
            except WsikitError as error:
                self.lost.append(str(error))

    def remove_slide(self, slide: TaughtSlide) -> None:
        """Its examples stay with the slide, and no longer teach this model."""
        with self.lock:
            self.slides = [each for each in self.slides if each is not slide]
            self._edits += 1
        if self._worker:
            self._worker.remove(slide.features)

    def status(self) -> Status:
        return self._worker.status() if self._worker else Status(0, 0)

    @property
    def revision(self) -> int:
        """It rises whenever a map may have changed."""
        return self._edits + (self._worker.batches if self._worker else 0)

    def wait(self, progress: Progress = SILENT, examples_only: bool = False) -> None:
        """Return when every tile has its features, or with `examples_only` every example."""
        while True:
            status, every = self.status(), [each.features for each in self.slides]
            progress.advance("Features", status.done, status.total)
            left = (~(it.known | it.unreadable) & (it.marked | (not examples_only)) for it in every)
            if not any(each.any() for each in left):
                return
            if status.error:
                raise WsikitError(status.error)
            time.sleep(_POLL_S)

    @property
    def colours(self) -> dict[str, Colour]:
        """Each class's RGB, in the order of `classes`."""
        return self._classes.colours

    @property
    def classes(self) -> list[str]:
        return list(self.colours)

    def counts(self) -> dict[str, int]:
        """How many tiles are examples of each class."""
        with self.lock:
            labels = np.concatenate([[-1], *(each.labels() for each in self.slides)])
            counts = np.bincount(labels + 1, minlength=len(self.colours) + 1)[1:]
            return dict(zip(self.colours, counts.tolist(), strict=True))

    def add_class(self, name: str, colour: Sequence[int] | None = None) -> str:
        """Return its name as the session spells it. A class that exists is left as it is."""
        with self.lock:
            self._edits += 1
            return self._classes.add(name, colour)

    def set_colour(self, name: str, colour: Sequence[int]) -> None:
        with self.lock:
            self._classes.set_colour(name := self._classes.find(name), colour)
            for slide in self.slides:
                slide.history.keep({name: as_hex(self.colours[name])})
            self._edits += 1

    def rename_class(self, old: str, new: str) -> None:
        """With the name of another class, the two become one."""
        with self.lock:
            old = self._classes.find(old)
            self._replace_class(old, self._classes.spell(new, but=old))

    def remove_class(self, name: str) -> None:
        """Its examples are undone, so each slide's `redo` brings them back."""
        with self.lock:
            self._replace_class(self._classes.find(name), None)

    def missing(self) -> str | None:
        """Why there is no map yet, or `None` if there is one."""
        if not self.slides:
            return "Open a slide."
        if error := self.status().error:
            return error
        if self.head() is not None or any(it.base_map is not None for it in self.slides):
            return None
        painted = sum(map(bool, self.counts().values()))
        if painted > 1 or self.encoder.base:
            return "The map comes as soon as the examples' features are ready."
        return f"Paint examples of {'a second class' if painted else 'two classes'}."

    def least_sure(self, count: int = 12) -> list[Tile]:
        """Unpainted tiles that the map is torn over, and that are unlike each other."""
        return hints.least_sure(self, count)

    def most_like(self, slide: TaughtSlide, tile: int, count: int = 12) -> list[Tile]:
        """The tiles of all the slides that look most like this one, the closest first."""
        return hints.most_like(self, Tile(slide, tile), count)

    def find_clusters(self, count: int = 8) -> hints.TileClusters:
        """Group the tiles that are ready by their looks, so that the groups only need names."""
        return hints.TileClusters(self, count)

    @public
    def save(
        self,
        folder: Path,
        name: str | None = None,
        organ: str | None = None,
        overwrite: bool = False,
        progress: Progress = SILENT,
    ) -> saving.Saved:
        """Write a model folder with which `classify` gives the map that was taught.

        It is scored by patient if the slides are of several, and else marked as not validated.
        """
        self.wait(progress, examples_only=True)
        return saving.save(self, folder, name, organ, overwrite, progress)

    def head(self) -> Head | None:
        """It is fitted again only if the examples, or their features, have changed."""
        with self.lock:
            every = [each.features for each in self.slides]
            ready = (it.known if self.encoder.base else it.known & it.marked for it in every)
            state = self._edits, [np.count_nonzero(each) for each in ready]
            if self._fitted[0] != state:
                self._fitted = state, fit_slides(self.slides, len(self.colours), self.encoder)
            return self._fitted[1]

    def card(self) -> ModelCard:
        """Of the model as it stands, which nothing has tested."""
        return saving.taught_card(self.encoder, self.colours)

    def sample(self) -> np.ndarray:
        """The features of a fixed, even sample of the tiles that are ready."""
        parts = sampled(self.slides, _SAMPLE_TILES)
        if not parts:
            raise UsageError("No tile's features are ready yet. Try again in a moment.")
        return np.concatenate([slide.features.values[tiles] for slide, tiles in parts])

    def adopt(self, review: Review) -> None:
        """Take in the classes of a slide's examples, with the colours that they were given."""
        self._classes.add_from(review)
        self._edits += 1

    def _fingerprints(self) -> dict[str, TaughtSlide]:
        return {each.plan.source.fingerprint: each for each in self.slides}

    def _add(self, slide: Slide, result: Result | None) -> TaughtSlide:
        if result is not None and result.header.source.fingerprint != fingerprint(slide.path):
            raise UsageError(f"{result.path} is not a result of {slide.path}.")
        # The first slide tells whether it is H&E that is being taught.
        self.encoder, plan = self.encoder.plan(slide, self._may_skip_stain and not self._worker)
        model, base = self.encoder.model, self.encoder.base
        table: TileTable | None = result
        if base and table is None and self.encoder.base_head is None and base.digest:
            stain = None if base.voters else self.encoder.preprocessing.stain
            table = predict(slide, base, device=self._compute.device, stain=stain)
        taught = TaughtSlide(self, slide, Features(plan, model), result.path if result else None)
        if result and taught.review.standing:
            taught.history.keep({})  # They may have come with the result, which can be deleted.
        if base and table is not None and table.classes == list(base.card.classes):
            taught.base_map = map_on(plan, table)
        if self._worker is None:
            self._worker = FeatureWorker(model, self._compute)
            weakref.finalize(self, self._worker.stop)
        with self.lock:
            self.slides = [*self.slides, taught]
            self._edits += 1
        self._worker.add(taught.features)
        return taught

    def _replace_class(self, old: str, new: str | None) -> None:
        self._classes.require_own(old)
        for slide in self.slides:
            slide.history.rename(old, new)
        self._classes.replace(old, new)
        for slide in self.slides:
            slide.reload()
        self._edits += 1
