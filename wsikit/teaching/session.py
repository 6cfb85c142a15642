"""A teaching session: an open project, with its slides and the features that it computes."""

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
from wsikit.projects.actions import (
    Action,
    Configure,
    IncludeSlide,
    LocateSlide,
    NamePatient,
    ProjectSettings,
)
from wsikit.projects.earlier import all_earlier_strokes, earlier_strokes_of
from wsikit.projects.memory import note_slide
from wsikit.projects.project import Project, Step
from wsikit.results.corrections.file import read_corrections
from wsikit.results.header import Source
from wsikit.results.marks.records import Review
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.teaching import hints, saving
from wsikit.teaching.base_model import earlier_examples, map_on, reopen, result_by
from wsikit.teaching.encoders import LessonEncoder
from wsikit.teaching.examples import MarkedSlide
from wsikit.teaching.features import FeatureStatus, FeatureWorker
from wsikit.teaching.lesson import Lesson
from wsikit.teaching.slide import TaughtSlide, Tile

_POLL_S = 0.05


class Session(Lesson[TaughtSlide]):
    """A project that is open for teaching. `teach` makes one, and explains its arguments.

    Any thread may call it. Close it, or use it in a `with` block, to free its network.

    Attributes
    ----------
    project : Project
        Its name, and the models and results that belong to it.
    slides : list of TaughtSlide
    lost : list of str
        Why each slide of the project, or of the corrected model's earlier rounds, could not be
        opened. Its strokes are kept, and teach nothing until it is added again.
    """

    def __init__(
        self,
        encoder: LessonEncoder,
        project: Project,
        settings: ProjectSettings,
        device: str = "auto",
        earlier_strokes: bool = False,
    ) -> None:
        # Features that are kept must not depend on the device that computed them.
        self._compute = Compute(device, "fp32")
        super().__init__(encoder.with_stain(settings.stain) if settings.stain else encoder, project)
        self._settings = settings
        self._takes_earlier_strokes = earlier_strokes
        last_round = earlier_examples(encoder.base)
        self._inherited = {review.source.fingerprint: review for review in last_round}
        self._opened: dict[str, TaughtSlide] = {}
        """Also the slides that have been left out, so that undoing that is quick."""
        self._faults: dict[str, str] = {}
        self._worker: FeatureWorker | None = None
        self._adding = threading.Lock()

    def __repr__(self) -> str:
        return f"<Session {self.project.name!r} of {len(self.slides)} slides, with {self.counts()}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def lost(self) -> list[str]:
        return list(self._faults.values())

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
        """Add a slide to the project, find its tissue, and start on its features.

        `mpp` is for a file that states none. `result` is the corrected model's map of this slide,
        and the marks that were made on that map become examples.
        """
        if not isinstance(slide, Slide):
            slide = open_slide(slide, mpp=mpp)
            known = self.project.contents.sources.get(fingerprint(slide.path))
            if known is not None and mpp is None:
                slide = reopen(known, slide)
        taught = self._open(slide, result)
        with self.lock:
            self._include(taught, result)
            if self._takes_earlier_strokes:
                earlier = earlier_strokes_of(taught.fingerprint)
                if earlier is not None:
                    self._copy_review(taught, earlier)
            if result is not None:
                marks = Review(source=taught.plan.source, corrections=read_corrections(result))
                self.copy_strokes(taught, marks)
            if patient is not None:
                taught.patient = patient
        return taught

    def open_remaining_slides(self) -> None:
        """Open the project's other slides, and those that the corrected model learnt from."""
        for source in self.project.slides:
            self._reopen(source)
        for key, review in self._inherited.items():
            if key not in self.project.contents.sources:
                self._reopen(review.source)
                if key in self._opened:
                    self._include(self._opened[key], None, can_undo=False)
        with self.lock:
            self._keep_settings()
            self._follow_project()
        for slide in self.slides:
            note_slide(slide.fingerprint, project=self.project.name)

    def other_painted_slides(self) -> list[Review]:
        """Return the strokes from before there were projects that share a class with this one."""
        classes = {name.casefold() for name in self.classes}
        others = []
        for review in all_earlier_strokes():
            labels = {mark.label.casefold() for mark in review.standing if mark.label}
            if labels & classes and self.project.unseen(review):
                others.append(review)
        return others

    def add_painted_slide(self, review: Review) -> None:
        """Copy these strokes into the project, and add their slide if it lacks that."""
        opened = self._opened.get(review.source.fingerprint)
        place = opened.path if opened else reopen(review.source)
        self._copy_review(self.add_slide(place), review)

    def remove_slide(self, slide: TaughtSlide) -> None:
        """Leave a slide out. The project keeps its strokes, for when it is added again."""
        leaving = IncludeSlide(slide=slide.fingerprint, included=False)
        self.do(Step(f"leave out {slide.name}", [leaving]))
        note_slide(slide.fingerprint, project=None)

    def undo(self, slide: MarkedSlide | None = None) -> Step | None:
        return self._with_its_slides(super().undo(slide))

    def redo(self, slide: MarkedSlide | None = None) -> Step | None:
        return self._with_its_slides(super().redo(slide))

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

        It is marked as not validated, unless every class scores well on several patients.
        """
        self.wait(progress, examples_only=True)
        return saving.save_lesson(self, folder, name, organ, overwrite, progress)

    def _follow_project(self) -> None:
        keys = [source.fingerprint for source in self.project.slides]
        slides = [self._opened[key] for key in keys if key in self._opened]
        if self._worker is not None:
            for slide in set(self.slides) - set(slides):
                self._worker.remove(slide.features)
            for slide in slides:
                if slide not in self.slides:
                    self._worker.add(slide.features)
        self.slides = slides
        super()._follow_project()

    def _with_its_slides(self, step: Step | None) -> Step | None:
        """Open a slide that a step has brought back, if it was left out before a restart."""
        for source in self.project.slides:
            if step and source.fingerprint in step.slides:
                self._reopen(source)
        return step

    def _reopen(self, source: Source) -> None:
        """Open a slide where it was last seen, unless it is open. A failure goes to `lost`."""
        if source.fingerprint in self._opened:
            return
        try:
            self._open(reopen(source), None)
        except WsikitError as error:
            self._faults[source.fingerprint] = str(error)
        with self.lock:
            self._follow_project()

    def _open(self, slide: Slide, result: Result | None) -> TaughtSlide:
        """Find a slide's tissue, unless that has been done at this resolution."""
        key = fingerprint(slide.path)
        if result is not None and result.header.source.fingerprint != key:
            raise UsageError(f"{result.path} is not a result of {slide.path}.")
        with self._adding:
            opened = self._opened.get(key)
            if opened is None or opened.plan.source.mpp != slide.mpp:
                stored = self.project.contents.base_results.get(key)
                result = result or result_by(self._settings.base, stored)
                self._opened[key] = self._plan(slide, result)
            self._faults.pop(key, None)
            return self._opened[key]

    def _plan(self, slide: Slide, result: Result | None) -> TaughtSlide:
        # The project's first slide tells whether it is H&E that is being taught.
        is_first = self._worker is None and not self.project.contents.sources
        is_stain_open = self._settings.stain is None and self.encoder.base is None
        stain = self.encoder.preprocessing.stain
        self.encoder, plan = self.encoder.plan(slide, is_first and is_stain_open)
        if self.encoder.preprocessing.stain != stain:
            self._settings = self._settings.model_copy(update={"stain": "none"})
        model = self.encoder.model
        base_scores = self._base_scores(slide, result)
        taught = TaughtSlide(self, slide, self.encoder.features(plan))
        if base_scores is not None:
            taught.base_map = map_on(taught.plan, base_scores)
        if self._worker is None:
            self._worker = FeatureWorker(model, self._compute)
            weakref.finalize(self, self._worker.stop)
        return taught

    def _include(self, slide: TaughtSlide, result: Result | None, can_undo: bool = True) -> None:
        """Record where an opened slide is, and make it one of the project's."""
        key = slide.fingerprint
        source = slide.plan.source
        with self.lock:
            self._keep_settings()
            contents = self.project.contents
            result_path = str(result.path.absolute()) if result else contents.base_results.get(key)
            facts: list[Action] = []
            if (contents.sources.get(key), contents.base_results.get(key)) != (source, result_path):
                facts.append(LocateSlide(source=source, result=result_path))
            if key not in contents.patients and result and result.header.source.patient:
                facts.append(NamePatient(slide=key, patient=result.header.source.patient))
            is_new = key not in contents.members
            # Undoing the first slide would leave nothing to look at.
            is_step = is_new and can_undo and bool(contents.members)
            if is_new and not is_step:
                facts.append(IncludeSlide(slide=key))
            if facts:
                self.project.note(facts)
            if is_step:
                self.project.do(Step(f"add {slide.name}", [IncludeSlide(slide=key)]))
            self._follow_project()
            if key in self._inherited:
                self._copy_review(slide, self._inherited[key], inherited=True)
        note_slide(key, mpp=source.mpp[0] if source.mpp else None, project=self.project.name)

    def _copy_review(self, slide: TaughtSlide, review: Review, inherited: bool = False) -> None:
        """Copy in a slide's strokes from another record, and its patient if none is named."""
        patient = review.source.patient
        with self.lock:
            if patient and slide.fingerprint not in self.project.contents.patients:
                self.project.note([NamePatient(slide=slide.fingerprint, patient=patient)])
                self._follow_project()
            self.copy_strokes(slide, review, inherited)

    def _keep_settings(self) -> None:
        """Store the settings. It is done late, so that those which a slide refuses are not kept."""
        if self._settings != self.project.contents.settings or not self.project.path.exists():
            self.project.note([Configure(settings=self._settings)])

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
