"""A teaching session: a lesson, with the slides that it opens and the features that it computes."""

import threading
import time
import weakref
from pathlib import Path
from typing import Self

from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute
from wsikit.interface.keywords import public
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.predict import predict
from wsikit.planning.tiles import SlideLike
from wsikit.results.corrections.file import painted_slides
from wsikit.results.corrections.records import Review
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.teaching import hints, saving
from wsikit.teaching.base_model import earlier_examples, map_on, reopen
from wsikit.teaching.encoders import LessonEncoder
from wsikit.teaching.features import FeatureStatus, FeatureWorker, SlideFeatures
from wsikit.teaching.lesson import Lesson
from wsikit.teaching.slide import TaughtSlide, Tile

_POLL_S = 0.05


class Session(Lesson[TaughtSlide]):
    """Slides that one model is being taught on. `teach` makes one, and explains its arguments.

    Any thread may call it. Close it, or use it in a `with` block, to free its network.

    Attributes
    ----------
    slides : list of TaughtSlide
    lost : list of str
        Why each slide of the corrected model's earlier rounds could not be added, if any.
    """

    def __init__(
        self, encoder: LessonEncoder, device: str = "auto", stain: str | None = None
    ) -> None:
        # Features that are kept must not depend on the device that computed them.
        self._compute = Compute(device, "fp32")
        super().__init__(encoder.with_stain(stain) if stain else encoder)
        self.lost: list[str] = []
        self._may_skip_stain = stain is None and encoder.base is None
        self._worker: FeatureWorker | None = None
        self._adding = threading.Lock()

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
        """Add a slide with its earlier examples, find its tissue, and start on its features.

        `mpp` is for a file that states none. `result` is the corrected model's map of this slide.
        """
        if not isinstance(slide, Slide):
            slide = open_slide(slide, mpp=mpp)
        with self._adding:
            taught = self._slides_by_fingerprint().get(fingerprint(slide.path))
            if taught is None:
                taught = self._add_new(slide, result)
        if patient is not None and patient != taught.patient:
            taught.patient = patient
        return taught

    def other_painted_slides(self) -> list[Review]:
        """Return the examples of slides that share a class with this session but are not in it."""
        present = self._slides_by_fingerprint()
        classes = {name.casefold() for name in self.classes}
        others = []
        for review in painted_slides():
            labels = {mark.label.casefold() for mark in review.standing if mark.label}
            if review.source.fingerprint not in present and labels & classes:
                others.append(review)
        return others

    def add_painted_slide(self, review: Review) -> None:
        """Add the slide of these examples, which may have been painted on another computer."""
        slide = self._slides_by_fingerprint().get(review.source.fingerprint)
        if slide is None:
            slide = self.add_slide(reopen(review.source))
        slide.history.merge(review)
        slide.reload()

    def add_earlier_slides(self) -> None:
        """Add the slides that the corrected model learnt from, so that no round loses the last."""
        for review in earlier_examples(self.encoder.base):
            try:
                self.add_painted_slide(review)
            except WsikitError as error:
                self.lost.append(str(error))

    def remove_slide(self, slide: TaughtSlide) -> None:
        """Leave a slide out. Its examples stay with it, and no longer teach this model."""
        with self.lock:
            self.slides = [other for other in self.slides if other is not slide]
            self.edits += 1
        if self._worker:
            self._worker.remove(slide.features)

    def status(self) -> FeatureStatus:
        """Return how many of all the slides' tiles have their features."""
        return self._worker.status() if self._worker else FeatureStatus(0, 0)

    @property
    def revision(self) -> int:
        """A number that rises whenever a map may have changed."""
        return self.edits + (self._worker.batches if self._worker else 0)

    def wait(self, progress: Progress = SILENT, examples_only: bool = False) -> None:
        """Return when every tile has its features, or with `examples_only` every example."""
        while True:
            status = self.status()
            progress.advance("Features", status.done, status.total)
            if not any(_lacks_features(slide, examples_only) for slide in self.slides):
                return
            if status.error:
                raise WsikitError(status.error)
            time.sleep(_POLL_S)

    def missing(self) -> str | None:
        """Return why there is no map yet, or `None` if there is one."""
        error = self.status().error
        if error and self.slides:
            return error
        return super().missing()

    def least_sure(self, count: int = 12) -> list[Tile]:
        """Return unpainted tiles that the map is least sure of, and that are unlike each other."""
        return hints.least_sure(self, count)

    def most_like(self, slide: TaughtSlide, tile: int, count: int = 12) -> list[Tile]:
        """Return the tiles of all the slides that look most like this one, the closest first."""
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
        return saving.save_lesson(self, folder, name, organ, overwrite, progress)

    def _slides_by_fingerprint(self) -> dict[str, TaughtSlide]:
        return {slide.plan.source.fingerprint: slide for slide in self.slides}

    def _add_new(self, slide: Slide, result: Result | None) -> TaughtSlide:
        if result is not None and result.header.source.fingerprint != fingerprint(slide.path):
            raise UsageError(f"{result.path} is not a result of {slide.path}.")
        # The first slide tells whether it is H&E that is being taught.
        is_first = self._worker is None
        self.encoder, plan = self.encoder.plan(slide, self._may_skip_stain and is_first)
        model = self.encoder.model
        base_scores = self._base_scores(slide, result)
        taught = TaughtSlide(
            self, slide, SlideFeatures(plan, model), result.path if result else None
        )
        if result and taught.review.standing:
            taught.history.keep({})  # The examples may have come with the result, which can go.
        if base_scores is not None:
            taught.base_map = map_on(plan, base_scores)
        if self._worker is None:
            self._worker = FeatureWorker(model, self._compute)
            weakref.finalize(self, self._worker.stop)
        with self.lock:
            self.slides = [*self.slides, taught]
            self.edits += 1
        self._worker.add(taught.features)
        return taught

    def _base_scores(self, slide: Slide, result: Result | None) -> TileTable | None:
        """Return the corrected model's map of a slide, if there is one.

        With no result, the model is run only if its head cannot be applied to these features.
        """
        base = self.encoder.base
        if base is None:
            return None
        scores: TileTable
        if result is not None:
            scores = result
        elif self.encoder.base_head is None and base.digest:
            stain = None if base.voters else self.encoder.preprocessing.stain
            scores = predict(slide, base, device=self._compute.device, stain=stain)
        else:
            return None
        return scores if scores.classes == list(base.card.classes) else None


def _lacks_features(slide: TaughtSlide, examples_only: bool) -> bool:
    features = slide.features
    waiting = ~(features.known | features.unreadable)
    if examples_only:
        waiting &= features.marked
    return bool(waiting.any())
